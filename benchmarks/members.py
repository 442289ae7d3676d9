"""Times a preview without changes and a drift check of a sandbox lab, with no members and with 30.

Needs root, and `tests` on PYTHONPATH.
"""

import shutil
import statistics
import sys
import tempfile
import timeit
from pathlib import Path
from typing import Any

from drift_checks import drift
from lab_project import UP, Project

MEMBERS = 30
REPEATS = 3
MOST_RATIO = 3


def _measure(lab: Any) -> dict[str, float]:
    print(f"pulumi up took {timeit.timeit(lambda: lab.pulumi(*UP), number=1):.0f} s", flush=True)
    work = {
        "preview": lambda: lab.pulumi("preview", "--expect-no-changes"),
        "drift": lambda: drift(lab, "clean"),
    }
    return {
        name: statistics.median(timeit.repeat(action, number=1, repeat=REPEATS))
        for name, action in work.items()
    }


def main() -> int:
    work = Path(tempfile.mkdtemp(prefix="zerolab-benchmark-"))
    lab = Project(work / "lab", Path(sys.executable).parent)
    lab.zerolab("init", ".")
    try:
        lab.zerolab("sandbox", "up")
        lab.pulumi("stack", "init")
        without = _measure(lab)
        users = ", ".join(f"member-{number}" for number in range(MEMBERS))
        with lab.edited("    sandbox:", f"    users: [{users}]\n    sandbox:"):
            crowded = _measure(lab)
    finally:
        lab.zerolab("sandbox", "down", "--delete")
        shutil.rmtree(work)
    print(f"Median of {REPEATS}, in seconds:\n{'':10}{'none':>8}{MEMBERS:>8}{'ratio':>8}")
    for key, seconds in without.items():
        print(f"{key:10}{seconds:8.1f}{crowded[key]:8.1f}{crowded[key] / seconds:8.1f}")
    return any(crowded[key] > MOST_RATIO * without[key] for key in without)


if __name__ == "__main__":
    sys.exit(main())
