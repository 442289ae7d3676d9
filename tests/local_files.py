"""The real file agent, in a local process."""

import contextlib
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
def local_files():
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [sys.executable, "-c", AGENT.read_text()], stdin=pipe, stdout=pipe
    ) as process:
        yield PodFiles(Pipes(process))
