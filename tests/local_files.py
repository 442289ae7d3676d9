"""The real file agent, in a local process."""

import contextlib
import os
import subprocess
import sys

from zerolab.jobs.storage.files import AGENT, PodFiles


class Pipes:
    def __init__(self, process):
        self.process = process

    def send(self, data):
        self.process.stdin.write(data)
        self.process.stdin.flush()

    def receive(self):
        data = self.process.stdout.read1()
        assert data
        return data


@contextlib.contextmanager
def local_files(shared=None, **variables):
    """`shared` takes the place of /shared."""
    source = AGENT.read_text().replace('Path("/shared")', f"Path({str(shared or '/shared')!r})")
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [sys.executable, "-c", source], stdin=pipe, stdout=pipe, env=os.environ | variables
    ) as process:
        yield PodFiles(Pipes(process))
