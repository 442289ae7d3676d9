"""Pods for a job that trains nothing, such as a shell or a server."""

import math
from dataclasses import dataclass
from typing import Any

from zerolab.errors import ZerolabError
from zerolab.lab.problems import BadValueError, RunPath
from zerolab.lab.run_schema import Precision, Run
from zerolab.lab.units import parse_duration
from zerolab.plan.cluster.hardware import Hardware
from zerolab.plan.cluster.queue import time_limit_s
from zerolab.plan.findings import Findings
from zerolab.plan.fit.room import Room, gib, room_for
from zerolab.plan.run.pods import MEMORY, has_gpus_for, place_workers, plan_pods
from zerolab.training.contract.jobs import Priority
from zerolab.training.contract.records import Pods

_OPTIONS = {
    "workers": "--gpus",
    "gpus_per_pod": "--gpus",
    "nodes": "--node",
    "time_limit": "--time",
}


@dataclass(frozen=True)
class Wish:
    """What the command's options ask for. All workers share one pod."""

    workers: int = 1
    node: str | None = None
    time: str | None = None
    priority: Priority = "normal"


@dataclass(frozen=True)
class Reservation:
    envelope: dict[str, Any]
    """The fields of `Job`."""
    pods: Pods
    room: Room
    precision: Precision

    def with_memory(self, ram_bytes: int, what: str) -> dict[str, Any]:
        """The envelope, with a pod that has at least so much RAM."""
        workers = self.envelope["workers"]
        if ram_bytes > (most_bytes := self.room.ram_bytes * workers):
            raise ZerolabError(
                f"{what} needs {gib(ram_bytes)} of RAM, and its pod can have {gib(most_bytes)}",
                "raise quota.memory, or the nodes' memory",
            )
        rounded = math.ceil(ram_bytes / workers / MEMORY.step) * MEMORY.step
        size_bytes = max(self.pods.rank_memory_bytes, min(rounded, self.room.ram_bytes))
        return {
            **self.envelope,
            "pods": self.pods.model_copy(update={"rank_memory_bytes": size_bytes}),
        }


def reserve(name: str, wish: Wish, hardware: Hardware) -> Reservation:
    try:
        asked_s = parse_duration(wish.time) if wish.time else None
    except BadValueError as error:
        raise ZerolabError(f"--time: {error}", error.fix) from None
    findings, nodes = Findings(), [wish.node] if wish.node else []
    path = RunPath(name, in_lab_file=False)
    hardware = hardware.kept_to(path, nodes, findings)
    keys = Run.model_construct(
        gpus_per_pod=wish.workers if hardware.gpus else None, time_limit_s=asked_s
    )
    limit_s = time_limit_s(path, keys, hardware.lab, findings)
    placement = pods = None
    if has_gpus_for(path, wish.workers, hardware, findings):
        placement = place_workers(path, keys, wish.workers, hardware, findings)
        pods = placement and plan_pods(path, keys, placement, hardware, findings)
    if findings.problems:
        first = findings.problems[0]
        key = first.path
        fix = "ask for fewer" if key == "gpus_per_pod" else first.fix.partition(";")[0]
        raise ZerolabError(f"{_OPTIONS.get(key, name)}: {first.message}", fix)
    assert placement and pods
    envelope = {
        "name": name,
        "workers": wish.workers,
        "accelerator": "gpu" if hardware.gpus else "cpu",
        "pods": pods,
        "priority": wish.priority,
        "time_limit_s": limit_s,
    }
    return Reservation(envelope, pods, room_for(keys, placement, hardware), hardware.precision[0])
