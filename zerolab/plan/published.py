"""The names and contents of what the stack publishes, for those who write it and who read it."""

import json
from dataclasses import asdict
from importlib import metadata
from typing import Any

from zerolab.plan.cluster.runtime import training_code
from zerolab.plan.planner import Plan
from zerolab.plan.run.zero import PRESETS, preset_config
from zerolab.training.contract import trackers

NAMESPACE = "ai-training"
QUOTA = "ai-training-quota"
PRESETS_MAP = "deepspeed-config"
LIMITS_MAP = "lab-limits"
LIMITS_FILE = "limits.json"
MAINTENANCE_MAP = "lab-maintenance"
QUEUE_MAP = "lab-queue"
"""What members may know of each other's jobs. The queue's keeper writes it."""
QUEUE_FILE = "queue.json"
NODES_FILE = "nodes.json"
SHARED_CLAIM = "shared"
ENVIRONMENTS_CLAIM = "environments"
SCRATCH_CLAIM = "scratch"
LAB_SECRETS = {"hf_token": ("hf-token", "token")} | {n: ("trackers", n) for n in trackers.SECRETS}
"""For each of the stack's secrets, its Secret and its key there."""
OWN_SECRETS = "own-secrets"
"""A member's Secret, whose keys are named like the stack's secrets."""
FILES_POD = "zerolab-files"
SERVERS = "servers"
"""The Service through which each model server has a name."""

SYSTEM_NAMESPACE = "zerolab-system"
NODE_POD = "zerolab-node"
DEVICE_PLUGIN = "nvidia-device-plugin"
KEEPER = "queue-keeper"
MODEL_CACHE = "model-cache"
MODEL_CACHE_PORT = 8080
SCRAPER = "prometheus"
"""The service account with which a Prometheus reads the metrics."""
MEMBER_USERNAME = f"system:serviceaccount:{SYSTEM_NAMESPACE}:member-"
"""Followed by the member's name."""

APP_LABEL = "app.kubernetes.io/name"
GPU_NODE_LABEL = "zerolab.io/gpu"
RUN_LABEL = "zerolab.io/run"
SUBMISSION_LABEL = "zerolab.io/submission"
USER_LABEL = "zerolab.io/user"
SERVES_LABEL = "zerolab.io/serves"
ENDED_LABEL = "zerolab.io/ended"
"""The keeper puts it on a job and its Workload, so that listings can leave them out."""
SUBMITTER_LABEL = "ray.io/originated-from-crd"
"""KubeRay puts it on the Job that submits a RayJob's entrypoint."""
MAINTENANCE_PREFIX = "maintenance.zerolab.io/"
"""Of a Node's annotations, one for each reason for which it is in maintenance."""
HELD_ANNOTATION = "zerolab.io/held"
"""On a job that a drain has taken off its nodes, until it may start again."""
PAUSES_ANNOTATION = "zerolab.io/pauses"
"""On a RayJob that saves a checkpoint when it is asked to."""
NEVER_ANNOTATION = "zerolab.io/never-starts"
"""On a plain Job that the queue has given up, with the reason."""
FILLED_ANNOTATION = "zerolab.io/filled-by"
"""On a Secret whose content is not the stack's."""

# What a member's run is planned from.
_FOR_PLANNING: dict[str, Any] = {
    **dict.fromkeys(("sandbox", "kubeconfig", "nodes", "quota", "storage", "nvidia"), True),
    **dict.fromkeys(("queue", "users", "vllm_image"), True),
    "proxmox": {"endpoint"},
    "ssh": {"port"},
    "network": {"link_gbps"},
}


def run_map(run: str) -> str:
    return f"run-{run}"


def member_account(user: str) -> str:
    return f"{MEMBER_USERNAME.rpartition(':')[2]}{user}"


def config_maps(plan: Plan) -> dict[str, dict[str, str]]:
    """The files of every ConfigMap in the namespace, by the ConfigMap's name."""
    lab = plan.lab.model_dump(mode="json", by_alias=True, exclude_unset=True, include=_FOR_PLANNING)
    limits = {
        "format_version": 1,
        "quota": plan.quota and asdict(plan.quota),
        "nodes": {
            name: {**asdict(node.room), "card": node.card and node.card.name}
            for name, node in plan.nodes.items()
            if node.training
        },
        "release": metadata.version("zerolab"),
        "runtime": asdict(plan.runtime),
        "lab": {**lab, "queue": lab.get("queue", {}) if plan.lab.queue else False},
    }
    return {
        PRESETS_MAP: {
            f"{name}.json": _json(preset_config(zero, plan.precision))
            for name, zero in PRESETS.items()
        },
        LIMITS_MAP: {LIMITS_FILE: _json(limits)},
        plan.runtime.code: training_code(),
        **{run_map(name): run.contract.files() for name, run in plan.runs.items()},
    }


def _json(content: object) -> str:
    return json.dumps(content, indent=2) + "\n"
