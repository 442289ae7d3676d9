"""Programs from conda-forge. Needs no conda on the computer."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from zerolab.cache import cached, fingerprint


def conda_prefix(packages: Sequence[str]) -> Path:
    async def install(prefix: Path) -> None:
        import rattler

        records = await rattler.solve(
            ["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect()
        )
        await rattler.install(records, prefix, show_progress=False)

    return cached(f"conda-{fingerprint(*packages)}", lambda prefix: asyncio.run(install(prefix)))
