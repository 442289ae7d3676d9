"""Times a preview without changes and a drift check of a sandbox lab, with no members and with 30.

With those and 1,000 runs, it also times `zerolab status` and the first page of `zerolab web`.
Needs root, and `tests` on PYTHONPATH.
"""

import json
import random
import shutil
import statistics
import sys
import time
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import httpx
from browser import serving
from drift_checks import drift
from lab_project import UP, new_sandbox_lab
from members import Member

from zerolab.components.addons.keeper.ledger import Ledger
from zerolab.plan.spaces import RECORDS

MEMBERS = 30
REPEATS = 3
MOST_RATIO = 3
RUNS = 1000
MOST_ANSWER_S = 2


def _measure(lab: Any) -> dict[str, float]:
    print(f"pulumi up took {timeit.timeit(lambda: lab.pulumi(*UP), number=1):.0f} s", flush=True)
    work = {
        "preview": lambda: lab.pulumi("preview", "--expect-no-changes"),
        "drift": lambda: drift(lab, "clean"),
    }
    return {name: _median(action) for name, action in work.items()}


def add_runs(lab: Any) -> None:
    """Copies of one real run, over the last four weeks, each with made-up accounts."""
    shared = lab.folder / ".zerolab/sandbox/local/exports/10.200.0.10/zerolab/shared"
    real = shared / "runs/demo" / lab.report("train", "local", "demo")["submission"]
    chance, now, held = random.Random(0), time.time(), []
    for number in range(RUNS):
        user, began = f"member-{chance.randrange(MEMBERS)}", now - chance.uniform(1, 28) * 86400
        which = time.strftime(f"%Y%m%d-%H%M%S-{number:04x}", time.gmtime(began))
        folder = shared / f"members/{user}/runs/trial-{number % 40}/{which}"
        shutil.copytree(
            real, folder, ignore=shutil.ignore_patterns("model", "checkpoints", "events.*")
        )
        end = began + chance.uniform(600, 20_000)
        (folder / "result.json").write_text(json.dumps({"status": "succeeded", "time": end}))
        (folder / "events.jsonl").write_text(json.dumps({"time": began + 90, "phase": "training"}))
        times = {"start": began, "end": end}
        for pod, gpus in enumerate((0, 0, chance.choice((1, 2, 4)))):
            size = {"gpus": gpus, "cpu": 4 * gpus}
            held.append(
                (user, {"metadata": {"uid": f"{which}-{pod}"}, "job": which, **size, **times})
            )
    Ledger(shared / RECORDS, now).note(held, now)


def time_answers(lab: Any) -> dict[str, float]:
    found = {}
    for name, user, words in (
        ("administrator", lab, ["local"]),
        ("member", Member(lab, "member-0"), []),
    ):
        found[f"status, {name}"] = _median(partial(user.zerolab, "status", *words))
        with serving(user, "web", *words) as (report, _), httpx.Client(trust_env=False) as client:
            client.get(report["url"]).raise_for_status()
            found[f"the page, {name}"] = _median(partial(client.get, report["url"]))
    return found


def _median(action: Callable[[], object]) -> float:
    return statistics.median(timeit.repeat(action, number=1, repeat=REPEATS))


def main() -> int:
    with new_sandbox_lab() as lab:
        without = _measure(lab)
        users = ", ".join(f"member-{number}" for number in range(MEMBERS))
        with lab.edited("    sandbox:", f"    users: [{users}]\n    sandbox:"):
            crowded = _measure(lab)
            add_runs(lab)
            answers = time_answers(lab)
    print(f"Median of {REPEATS}, in seconds:\n{'':10}{'none':>8}{MEMBERS:>8}{'ratio':>8}")
    for key, seconds in without.items():
        print(f"{key:10}{seconds:8.1f}{crowded[key]:8.1f}{crowded[key] / seconds:8.1f}")
    for key, seconds in answers.items():
        print(f"{key}, with {RUNS} runs: {seconds:.2f}")
    is_slow = max(answers.values()) > MOST_ANSWER_S
    return is_slow or any(crowded[key] > MOST_RATIO * without[key] for key in without)


if __name__ == "__main__":
    sys.exit(main())
