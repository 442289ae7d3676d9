"""Programs from conda-forge. Needs no conda on the computer.

rattler runs in a process of its own, which ends without shutting Python down: rattler's threads
cannot be stopped, and can crash a Python that exits under them (pyo3-async-runtimes, issue 40).
"""

import asyncio
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from zerolab.cache import cached, fingerprint
from zerolab.tools.process import run


def conda_prefix(packages: Sequence[str]) -> Path:
    return cached(
        f"conda-{fingerprint(*packages)}",
        lambda prefix: run(sys.executable, "-P", "-m", __name__, prefix, *packages),
    )


async def _install(prefix: str, *packages: str) -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(_install(*sys.argv[1:]))
    os._exit(0)
