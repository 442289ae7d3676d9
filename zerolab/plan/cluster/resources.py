"""Amounts of what the quota counts, and the sizes of the pods that are not workers."""

import operator
from dataclasses import dataclass

from zerolab.lab.units import GIB, MIB, format_cpu, format_size

GPU = "nvidia.com/gpu"


@dataclass(frozen=True)
class Resources:
    cpu_millis: int = 0
    memory_bytes: int = 0
    gpus: int = 0
    pods: int = 0

    def __add__(self, other: "Resources") -> "Resources":
        return Resources(*map(operator.add, vars(self).values(), vars(other).values()))

    def __sub__(self, other: "Resources") -> "Resources":
        return self + other * -1

    def __mul__(self, times: int) -> "Resources":
        return Resources(*(amount * times for amount in vars(self).values()))

    def __str__(self) -> str:
        parts = [f"{format_cpu(self.cpu_millis)} CPU", format_size(self.memory_bytes)]
        for count, noun in (self.gpus, "GPU"), (self.pods, "pod"):
            if count:
                parts.append(f"{count} {noun}{'s' * (count > 1)}")
        return ", ".join(parts)

    def as_quota(self) -> dict[str, str]:
        # Only the `requests.` form of the GPU key is enforced.
        return {
            "requests.cpu": format_cpu(self.cpu_millis),
            "requests.memory": format_size(self.memory_bytes),
            "limits.memory": format_size(self.memory_bytes),
            f"requests.{GPU}": str(self.gpus),
            "pods": str(self.pods),
        }

    def as_container(self) -> dict[str, dict[str, str]]:
        """CPU has no limit, so that a pod can use idle cores and is never throttled."""
        limits = {"memory": format_size(self.memory_bytes)}
        if self.gpus:
            limits[GPU] = str(self.gpus)
        return {"requests": {"cpu": format_cpu(self.cpu_millis), **limits}, "limits": limits}


HEAD = Resources(300, 4 * GIB, pods=1)
SUBMITTER = Resources(50, 512 * MIB, pods=1)
FILES = Resources(50, 256 * MIB, pods=1)
"""The standing pod through which `put`, `get` and `logs` reach /shared."""
BESIDE_WORKERS = HEAD + SUBMITTER + FILES

PER_GPU = Resources(4000, 16 * GIB)
"""A default node's room for pods, for each of its GPUs."""
SMALLEST_RANK = Resources(200, 2 * GIB)
"""Ray's own processes need 200m, and with torch they take most of 2Gi before any model."""
