"""A project whose commands run on the guests' network."""

import contextlib
import shutil
import tempfile
import time
from pathlib import Path

from installs import install_without_torch, portable_python
from lab_project import Project
from labs import ROOT
from vm.guests import network


class GuestProject(Project):
    patience_s = 3600

    def __init__(self, network, programs):
        self.network = network
        super().__init__(network.folder / "lab", programs)

    def start(self, *command, **options):
        return super().start(*self.network.inside, *command, **options)

    def on(self, machine, *command, **options):
        return self.run(*self.network.command(machine, *command), **options)


@contextlib.contextmanager
def guest_project(source=ROOT):
    work = Path(tempfile.mkdtemp(prefix="zerolab-test-"))
    try:
        with network(work) as lan:
            project = GuestProject(lan, install_without_torch(work, portable_python(), source))
            project.zerolab("init", ".")
            yield project
    finally:
        shutil.rmtree(work)


@contextlib.contextmanager
def timed(what):
    started = time.monotonic()
    yield
    print(f"\n{what}: {time.monotonic() - started:.0f} s", flush=True)
