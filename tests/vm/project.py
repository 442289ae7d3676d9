"""A project whose commands run on the guests' network."""

import contextlib
import shutil
import tempfile
import time
from pathlib import Path

from installs import install_without_torch, portable_python
from lab_project import Project
from labs import ROOT
from vm.guests import SLOWER, network

# zerolab's time limits then pass as slowly as those inside the guests.
_SLOW_CLOCK = f"""
import time
time.monotonic = lambda real=time.monotonic: real() / {SLOWER}
"""


class GuestProject(Project):
    patience_s = 3600

    def __init__(self, network, programs):
        self.network = network
        super().__init__(network.folder / "lab", programs)
        (hooks := network.folder / "hooks").mkdir()
        (hooks / "sitecustomize.py").write_text(_SLOW_CLOCK)
        self.env["PYTHONPATH"] = str(hooks)
        # Pulumi's own clock stays, and the API server takes a minute to write its schema.
        self.env["PULUMI_K8S_CLIENT_TIMEOUT"] = "600"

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
