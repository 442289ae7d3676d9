"""Times the way from `zerolab train local demo` to its first step, beside a bare process.

That one imports transformers, loads the same model and takes one step on a batch of the same size.
Needs root, and `tests` on PYTHONPATH.
"""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from lab_project import UP, new_sandbox_lab, wait_until

REPEATS = 3
MOST_RATIO = 4
_BARE = """
import sys, time, torch
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1]).train()
optimizer = torch.optim.AdamW(model.parameters())
rows = torch.tensor(tokenizer(open(sys.argv[2]).read()[:4000]).input_ids[: 8 * 48]).view(8, 48)
model(rows, labels=rows).loss.backward()
optimizer.step()
print(time.time())
"""


def _lines(file: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, file.read_text("utf-8").splitlines()))


def _on_the_lab(lab: Any, shared: Path) -> dict[str, float]:
    """The seconds of each phase."""
    began = time.time()
    report = lab.report("train", "local", "demo")
    folder = shared / Path(report["metrics_path"]).parent.relative_to("/shared")
    stepped = _lines(folder / "metrics.jsonl")[0]["time"]
    marks = {
        "the command": began,
        "the queue, Ray's pods and the submitter": (folder / "contract").stat().st_mtime,
    }
    marks |= {e["phase"]: e["time"] for e in _lines(folder / "events.jsonl") if e["time"] < stepped}
    ends = [*marks.values(), stepped][1:]
    wait_until(lambda: not lab.objects("pods", "-l", "ray.io/cluster"), "its pods to go")
    return {name: end - start for (name, start), end in zip(marks.items(), ends, strict=True)}


def _bare(lab: Any, shared: Path) -> float:
    [model], began = shared.glob("models/*distilgpt2/*"), time.time()
    command = [sys.executable, "-c", _BARE, str(model), f"{lab.folder}/data/lab-notes.jsonl"]
    return (
        float(
            subprocess.check_output(command, env={"HF_HUB_OFFLINE": "1"}, stderr=subprocess.DEVNULL)
        )
        - began
    )


def measure(lab: Any) -> float:
    """Prints the medians, and returns their ratio."""
    shared = lab.folder / ".zerolab/sandbox/local/exports/10.200.0.10/zerolab/shared"
    _on_the_lab(lab, shared)  # which copies the model to the lab
    _bare(lab, shared)
    rounds = [(_on_the_lab(lab, shared), _bare(lab, shared)) for _ in range(REPEATS)]
    print(f"Medians of {REPEATS}, in seconds:")
    for phase in rounds[0][0]:
        print(f"{statistics.median(phases[phase] for phases, _ in rounds):6.1f}  {phase}")
    whole = statistics.median(sum(phases.values()) for phases, _ in rounds)
    bare = statistics.median(seconds for _, seconds in rounds)
    print(f"{whole:6.1f}  to step 1\n{bare:6.1f}  a bare process")
    print(f"The lab takes {whole / bare:.1f} times as long. The target is {MOST_RATIO}.")
    return whole / bare


def main() -> int:
    with new_sandbox_lab() as lab:
        lab.pulumi(*UP)
        return measure(lab) > MOST_RATIO


if __name__ == "__main__":
    sys.exit(main())
