"""Submits a planned run, once the cluster is known to be able to run it."""

import logging
import time
from collections.abc import Callable, Generator
from http import HTTPStatus
from typing import Any

from kubernetes.utils import parse_quantity

from zerolab.errors import UnreachableError, ZerolabError
from zerolab.jobs.backends.cluster import maintenance
from zerolab.jobs.backends.cluster.connect import open_files, whoami
from zerolab.jobs.backends.cluster.job_objects import (
    active_jobs,
    collection_of,
    delete_job,
    ref_of,
)
from zerolab.jobs.backends.cluster.job_pods import Setting, contract_map
from zerolab.jobs.backends.cluster.own_secrets import has_secret, own_names
from zerolab.jobs.backends.cluster.plain_job import plain_job
from zerolab.jobs.backends.cluster.rayjob import ray_job
from zerolab.jobs.backends.cluster.states import look, remove_old_jobs
from zerolab.jobs.backends.ray_settings import NO_METADATA_FILE
from zerolab.jobs.storage import inputs
from zerolab.jobs.storage.files import Files
from zerolab.jobs.storage.transfer import Progress, require_room
from zerolab.jobs.submissions import Ref, State, new_id, submitted_job
from zerolab.kube import ApiError, Kube, Object, is_ready, path_of
from zerolab.lab.stack import Stack
from zerolab.plan import published
from zerolab.plan.cluster.queue import QUEUE_LABEL, queue_of, require_priority
from zerolab.plan.cluster.resources import GPU, Resources
from zerolab.plan.cluster.runtime import code_name, training_code
from zerolab.plan.planner import Plan
from zerolab.plan.published import NAMESPACE
from zerolab.plan.run.pods import job_total
from zerolab.plan.run_file import Limits
from zerolab.plan.spaces import LASTING_HOME
from zerolab.training.contract.folder import CONTRACT_FOLDER
from zerolab.training.contract.records import Submission
from zerolab.training.contract.spec import Contract

log = logging.getLogger(__name__)

POLL_S = 2
_RECONNECT_S = 120
_RELEASE_S = 90


def check_deployed(kube: Kube, stack: Stack, plan: Plan, name: str) -> None:
    """Raises unless the cluster has a run of the lab file as it is planned, and its GPUs."""
    _check_published(kube, stack, plan, name)
    total = plan.runs[name].total
    assert total
    require_gpus(kube, total.gpus)


def read_limits(kube: Kube) -> Limits:
    if not (live := kube.find(path_of("configmaps", NAMESPACE, published.LIMITS_MAP))):
        raise UnreachableError("the lab is not deployed", "its administrator runs `pulumi up`")
    return Limits.parse(live["data"][published.LIMITS_FILE])


def submit_run(
    kube: Kube,
    stack: Stack,
    contract: Contract,
    limits: Limits,
    progress: Progress,
    resumes: Ref | None = None,
    trial_of: str = "",
    writes_bytes: int = 0,
) -> Ref:
    """`trial_of` names the run of which this is only a timed variant.

    `writes_bytes` is the most that it is expected to have on /shared.
    """

    def place(files: Files) -> dict[str, Any]:
        named = contract.run.inputs_as_written(trial_of, bool(resumes))
        if resumes and (before := submitted_job(files, resumes)):
            named = inputs.as_resumed(files, named, before)
        own = {"trial": bool(trial_of), "resumes": resumes.folder if resumes else None}
        what = f"{contract.run.name}, with its checkpoints and its export,"
        require_room(files, writes_bytes, what)  # before any upload, and again with what is left
        paths = inputs.place(
            files, stack, named, progress, has_secret(kube, files.user, "hf_token")
        )
        require_room(files, writes_bytes, what)
        return paths | own

    return submit_job(kube, stack.name, contract, limits, place)


def submit_job(
    kube: Kube,
    lab_name: str,
    contract: Contract,
    limits: Limits,
    place: Callable[[Files], dict[str, Any]],
) -> Ref:
    """`place` puts its inputs on the lab, and returns those fields of its `Submission`."""
    user, lab = whoami(kube), limits.lab
    require_priority(lab, user, contract.run.priority)
    if away := maintenance.in_maintenance(kube):
        state = maintenance.describe(away)
        if not lab.queue:  # only the queue can let it wait for longer than a start may take
            raise ZerolabError(state, "submit it after `zerolab node resume`")
        log.warning(
            "Note: %s. A job that does not fit the other nodes waits until that ends.", state
        )
    # Kueue does not count a job that is older than the queue.
    outside = active_jobs(kube, f"!{QUEUE_LABEL}")
    if not lab.queue or outside:
        run = contract.run
        assert run.pods
        _wait_for_quota(
            kube, lab_name, job_total(run.pods, run.accelerator == "gpu", run.needs_ray)
        )
    with open_files(kube) as files:
        paths, ref = place(files), Ref(contract.run.name, new_id(), user=user)
        submission = Submission(id=ref.id, folder=ref.folder, user=user, **paths)
        contract = contract.with_run(submission=submission)
        manifest = job_for(kube, contract, limits)
        # So that a refusal leaves no folder.
        kube.call("POST", collection_of(manifest), manifest, dryRun="All")
        remove_old_jobs(kube, files, user)
        if contract.run.keeps_home and not files.stat(path := f"{LASTING_HOME}/{NO_METADATA_FILE}"):
            files.write(path, "{}")
        for file, text in contract.files().items():
            files.write(f"{ref.folder}/{CONTRACT_FOLDER}/{file}", text)
    create_job(kube, manifest, contract)
    return ref


def job_for(kube: Kube, contract: Contract, limits: Limits) -> Object:
    user, lab = contract.submission.user, limits.lab
    queue = queue_of(lab, user, contract.run.priority) if lab.queue else None
    manifest_of = ray_job if contract.run.needs_ray else plain_job
    return manifest_of(contract, Setting(limits.runtime, queue, own_names(kube, user)))


def create_job(kube: Kube, manifest: Object, contract: Contract) -> None:
    presets = kube.call("GET", path_of("configmaps", NAMESPACE, published.PRESETS_MAP))["data"]
    maps = path_of("configmaps", namespace := manifest["metadata"]["namespace"])
    # A pod mounts only what is in its namespace. `Limits` has checked that this is the lab's code.
    if namespace != NAMESPACE and not kube.find(f"{maps}/{code_name()}"):
        code = {"metadata": {"name": code_name()}, "immutable": True, "data": training_code()}
        _create_once(kube, maps, code)
    job = kube.call("POST", collection_of(manifest), manifest)
    try:
        kube.call("POST", maps, contract_map(contract, presets, job))
    except BaseException:
        delete_job(kube, job)
        raise


def _create_once(kube: Kube, collection: str, body: Object) -> None:
    try:
        kube.call("POST", collection, body)
    except ApiError as error:
        if error.status != HTTPStatus.CONFLICT:
            raise


def follow(kube: Kube, ref: Ref) -> Generator[State, None, None]:
    """The submission's state every few seconds, until it has ended. Rides out a lost connection."""
    heard, lost = time.monotonic(), False
    while True:
        try:
            with open_files(kube) as files:
                while True:
                    yield (state := look(kube, files, ref))
                    if state.ended:
                        return
                    heard, lost = time.monotonic(), False
                    time.sleep(POLL_S)
        except (UnreachableError, ApiError) as error:
            # An API server that is back refuses everyone until it has read its roles.
            lost = lost or isinstance(error, UnreachableError)
            if not lost or time.monotonic() > heard + _RECONNECT_S:
                raise
            time.sleep(POLL_S)


def _check_published(kube: Kube, stack: Stack, plan: Plan, name: str) -> None:
    """The job is made from the plan, so the plan must be what is deployed."""
    expected = published.config_maps(plan)
    for map_name in (
        published.run_map(name),
        published.LIMITS_MAP,
        published.PRESETS_MAP,
        plan.runtime.code,
    ):
        live = kube.find(path_of("configmaps", NAMESPACE, map_name))
        if not live or live.get("data") != expected[map_name]:
            raise ZerolabError(
                f"the ConfigMap {map_name} is not deployed as {stack.label} plans it",
                f"deploy the file first: pulumi up --refresh -s {stack.name}",
            )


def require_gpus(kube: Kube, needed: int) -> None:
    listed = kube.items(path_of("nodes")) if needed else ()
    nodes = (node for node in listed if is_ready(node) or maintenance.since(node))
    found = sum(int(node["status"]["allocatable"].get(GPU, 0)) for node in nodes)
    if found < needed:
        raise ZerolabError(
            f"{needed} GPUs are needed, and the cluster's Ready nodes offer {found}",
            "check the nodes, and NVIDIA's driver and device plugin on them",
        )


def _wait_for_quota(kube: Kube, lab_name: str, needed: Resources) -> None:
    """A job that got only some of its pods would hold them until its deadline."""
    deadline = time.monotonic() + _RELEASE_S
    while True:
        status = kube.call("GET", path_of("resourcequotas", NAMESPACE, published.QUOTA))["status"]
        short = [
            f"{key} (needs {amount}; {status['used'][key]} of {status['hard'][key]} is in use)"
            for key, amount in needed.as_quota().items()
            if key in status["hard"]
            and parse_quantity(amount) + parse_quantity(status["used"][key])
            > parse_quantity(status["hard"][key])
        ]
        if not short:
            return
        # The pods of a job that has just ended take some seconds to go.
        jobs = active_jobs(kube)
        with open_files(kube) as files:
            busy = [
                ref
                for job in jobs
                if (ref := ref_of(job, files.user)) and not look(kube, files, ref).ended
            ]
        if busy or time.monotonic() > deadline:
            holder = f"{busy[0].run} {busy[0].id}" if busy else f"the pods in {NAMESPACE}"
            raise ZerolabError(
                f"the quota has no room for this run now: {short[0]}",
                f"wait for {holder}, or see `zerolab status {lab_name}` and `zerolab stop`",
            )
        time.sleep(POLL_S)
