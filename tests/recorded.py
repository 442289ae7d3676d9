"""Submissions' folders with made-up figures, and a /shared that is a folder here."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

from zerolab.jobs.storage.files import AGENT, PodFiles
from zerolab.training.contract.results import Memory, RankMemory

GIB = 2**30


def step_line(step, total=10, seconds=(1.0, 1.0), tokens=(500, 500), **changes):
    return {
        "step": step,
        "total_steps": total,
        "loss": 1 + 4 / step,
        "tokens": sum(tokens),
        "seconds": max(seconds),
        "tokens_per_s": sum(tokens) / max(seconds),
        "rank_tokens": tokens,
        "rank_seconds": seconds,
        **changes,
    }


def write_lines(file, lines):
    with Path(file).open("w") as stream:
        stream.writelines(json.dumps(line) + "\n" for line in lines)


def write_memory(folder, contract, step, gpu_gib=(9, 10)):
    ranks = [
        RankMemory(rank=n, gpu_allocated_bytes=size * GIB, gpu_reserved_bytes=None, host_bytes=GIB)
        for n, size in enumerate(gpu_gib)
    ]
    memory = Memory(step=step, predicted=contract.run.predicted, ranks=ranks)
    Path(folder, "memory.json").write_text(memory.model_dump_json())


def write_result(folder, status, error=None):
    Path(folder, "result.json").write_text(json.dumps({"status": status, "error": error}))


@contextlib.contextmanager
def shared_at(folder):
    """The real file agent, for which /shared is `folder`."""
    command, pipe = [sys.executable, "-c", AGENT.read_text()], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0) as agent:

        def send(data):
            request, _, rest = data.partition(b"\n")
            agent.stdin.write(request.replace(b'"/shared', b'"' + bytes(folder)) + b"\n" + rest)

        yield PodFiles(SimpleNamespace(send=send, receive=lambda: agent.stdout.read(2**16)))
