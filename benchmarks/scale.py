"""Times the plan and a mocked preview of the four-GPU lab, and of one with ten times its nodes.

Both run inside this process, so that starting Python does not hide their growth. The preview
includes the doctor, against the tests' fake Proxmox. Needs `tests` on PYTHONPATH.
"""

import contextlib
import os
import statistics
import tempfile
import timeit
from pathlib import Path
from typing import Any

from fake_proxmox import TOKEN, Cluster, Host, serving
from labs import example_on, plan_of
from mocked_pulumi import Recorder

SIZES = (3, 30)
REPEATS = 7


def _lab(pve: Any, nodes: int) -> dict[str, Any]:
    lab: dict[str, Any] = example_on(pve)
    gpus = lab["nodes"]["gpu-1"]["gpus"]
    for number in range(1, nodes):
        pve.hosts[host := f"pve{number}"] = Host(f"192.0.2.{200 + number}")
        address = f"192.0.2.{10 + number}"
        lab["nodes"][f"gpu-{number}"] = {"host": host, "address": address, "gpus": dict(gpus)}
    lab["runs"]["optimization-run"]["global_batch"] = 32 * (nodes - 1)
    return lab


def _measure(pve: Any, folder: Path, nodes: int) -> dict[str, float]:
    lab = _lab(pve, nodes)
    work = {"plan": lambda: plan_of(folder, lab), "preview": lambda: Recorder().run(folder, lab)}
    return {
        name: statistics.median(timeit.repeat(action, number=1, repeat=REPEATS))
        for name, action in work.items()
    }


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as name,
        contextlib.chdir(folder := Path(name)),
        serving(Cluster(), folder) as pve,
    ):
        os.environ |= {"PROXMOX_VE_API_TOKEN": TOKEN, "SSL_CERT_FILE": str(pve.ca_file)}
        small, large = (_measure(pve, folder, nodes) for nodes in SIZES)
    print(f"Median of {REPEATS}, in seconds:")
    print(f"{'':10}{SIZES[0]:>4} nodes{SIZES[1]:>4} nodes{'ratio':>8}")
    for key in small:
        print(f"{key:10}{small[key]:10.3f}{large[key]:10.3f}{large[key] / small[key]:8.1f}")


if __name__ == "__main__":
    main()
