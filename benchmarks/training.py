"""Times zerolab beside the Hugging Face Trainer and a bare DeepSpeed loop, on rows of mixed length.

All start from the same weights and train on the same rows, step for step. Padding is not counted.
"""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

from training_lab import CPU, GPU, MODELS, TINY, Job, notes_of, steps_of, train

DEFAULTS = "Trainer, defaults"
SAME_PATHS = "bare DeepSpeed, zerolab's fast paths"
# Rounding differs between them, but a contender that trained on something else would be further.
_LOSS_TOLERANCE = 0.01


@dataclass(frozen=True)
class Timing:
    tokens_per_s: float
    mean_loss: float


def compare(job: Job, folder: Path) -> bool:
    """Prints the figures. Returns whether all trained alike, and every target was met."""
    print(f"{hardware(job)}\n{job}", flush=True)
    submission = train(job, folder)
    print(*notes_of(submission), sep="\n")
    steps = steps_of(submission)
    tokens = sum(step["tokens"] for step in steps[job.untimed_steps :])
    seconds = sum(step["seconds"] for step in steps[job.untimed_steps :])
    ours = Timing(tokens / seconds, statistics.mean(step["loss"] for step in steps))
    print(f"\n{'':38}{'tokens/s':>10}{'mean loss':>11}{'zerolab is':>12}")
    print(f"{'zerolab, under Ray':38}{ours.tokens_per_s:10.0f}{ours.mean_loss:11.4f}", flush=True)
    tuned = ["Trainer, Liger", "Trainer, Liger and packing"] if job.gpu else ["Trainer, packing"]
    ratios, alike = {}, True
    for peer in SAME_PATHS, DEFAULTS, *tuned, "bare DeepSpeed, padded":
        if not (theirs := _time_peer(peer, job, submission, tokens)):
            alike = False
            continue
        ratios[peer] = ours.tokens_per_s / theirs.tokens_per_s
        is_like = abs(theirs.mean_loss / ours.mean_loss - 1) < _LOSS_TOLERANCE
        alike &= is_like
        row = f"{peer:38}{theirs.tokens_per_s:10.0f}{theirs.mean_loss:11.4f}{ratios[peer]:11.2f}x"
        print(row + ("" if is_like else "  its loss differs"), flush=True)
    targets = {DEFAULTS: 1.3}
    if job.gpu:
        targets = {DEFAULTS: 1.5, **dict.fromkeys(tuned, 1.1), SAME_PATHS: 0.98}
    missed = [peer for peer, least in targets.items() if ratios.get(peer, 0) < least]
    for peer, least in targets.items():
        print(f"Target, {least}x {peer}: {'missed' if peer in missed else 'met'}")
    return alike and not missed


def hardware(job: Job) -> str:
    if job.gpu:
        command = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader"]
        return subprocess.check_output(command, text=True).strip()
    from cpuinfo import get_cpu_info  # type: ignore[import-untyped]

    return f"{get_cpu_info().get('brand_raw', platform.machine())}, {os.cpu_count()} cores"


def _time_peer(peer: str, job: Job, submission: Path, tokens: int) -> Timing | None:
    result = Path(tempfile.mkdtemp(dir=submission), "result.json")
    script, log = Path(__file__).with_name("training_peers.py"), result.with_suffix(".log")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    variables = {
        "DS_ACCELERATOR": "cuda" if job.gpu else "cpu",
        "OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // job.workers)),  # as under Ray
        "WORLD_SIZE": str(job.workers),
        "LOCAL_WORLD_SIZE": str(job.workers),
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "HF_HUB_OFFLINE": "1",
    }
    with log.open("w") as stream:
        ranks = [
            subprocess.Popen(
                [sys.executable, script, peer, submission, result],
                env=os.environ | variables | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
                stdout=stream,
                stderr=stream,
            )
            for rank in range(job.workers)
        ]
    try:
        # Until all have ended, or one has failed, for which the others would wait.
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            time.sleep(0.5)
    finally:
        for rank in ranks:
            rank.kill()
    if not result.exists():
        print(f"{peer:38} failed:", *log.read_text().splitlines()[-12:], sep="\n    ")
        return None
    found = json.loads(result.read_bytes())
    return Timing(
        tokens / (found["ends"][-1] - found["ends"][job.untimed_steps - 1]), found["loss"]
    )


def job_from(parser: argparse.ArgumentParser) -> tuple[Job, argparse.Namespace]:
    """Adds the job's options to `parser`. Their defaults depend on whether there is a GPU."""
    import torch

    parser.add_argument("--tiny", action="store_true", help="only to see that it works")
    parser.add_argument("--model", choices=MODELS)
    parser.add_argument("--stage", type=int, choices=range(4))
    for name in "workers", "sequence-length", "global-batch", "micro-batch", "steps":
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--folder", type=Path, help="where to keep checkpoints while it runs")
    arguments, gpu = parser.parse_args(), torch.cuda.is_available()
    usual = replace(TINY, gpu=gpu) if arguments.tiny else GPU if gpu else CPU
    given = {key: getattr(arguments, key, None) for key in vars(usual)}
    job = replace(usual, **{key: value for key, value in given.items() if value is not None})
    if job.steps <= job.untimed_steps:
        parser.error(f"--steps must be more than the {job.untimed_steps} that are not timed")
    if gpu and job.workers > torch.cuda.device_count():
        parser.error(f"--workers is more than the {torch.cuda.device_count()} GPU(s) here")
    return job, arguments


def main() -> None:
    job, arguments = job_from(argparse.ArgumentParser(description=__doc__))
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        try:
            sys.exit(not compare(job, Path(folder).absolute()))
        except RuntimeError as error:
            sys.exit(f"zerolab failed: {error}")


if __name__ == "__main__":
    main()
