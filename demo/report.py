"""Prints a finished run's losses, and a sample from its export as plain transformers loads it.

report.py RESULT_JSON [FOLDER]

FOLDER holds copies of the run's metrics and model, if the run was not on this computer.
"""

import json
import sys
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer, logging

PROMPT = "Lab note: ZeRO stage"
BAR_WIDTH = 40


def report(result: dict[str, Any], folder: Path) -> None:
    steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    highest = max(step["loss"] for step in steps)
    print("\nStep   Loss")
    for step in steps:
        bar = "#" * round(BAR_WIDTH * step["loss"] / highest)
        print(f"{step['step']:4} {step['loss']:6.3f}  {bar}")

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(folder / "model")
    model = AutoModelForCausalLM.from_pretrained(folder / "model")
    tokens = model.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=30)
    print(f"\nModel:  {result['model_path']}")
    if str(folder / "model") != result["model_path"]:
        print(f"        (copied to {folder / 'model'})")
    print(f"Prompt: {PROMPT}\nSample: {tokenizer.decode(tokens[0], skip_special_tokens=True)}")


if __name__ == "__main__":
    finished = json.loads(Path(sys.argv[1]).read_text())
    report(finished, Path(sys.argv[2]) if sys.argv[2:] else Path(finished["model_path"]).parent)
