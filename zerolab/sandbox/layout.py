"""A sandbox's folder: its machines' disks, addresses and ports."""

import contextlib
import random
import socket
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from zerolab.lab.sandbox_hosts import SandboxHost

GATEWAY = "10.200.0.1"
_FILE = "layout.json"


class Template(BaseModel):
    """The cached parts from which every machine boots."""

    root: Path
    additions: Path
    kubernetes: Path | None = None
    """Packages and images of a version other than the one that `additions` has installed."""
    environment: Path
    environment_path: str


class Layout(BaseModel):
    format_version: Literal[1] = 1
    hosts: dict[str, SandboxHost] = {}
    """Every machine that has a disk. Each keeps its address."""
    booted: list[str] = []
    template: Template | None = None
    cgroups: list[Path] = []

    @staticmethod
    def read(folder: Path) -> "Layout":
        file = folder / _FILE
        return Layout.model_validate_json(file.read_bytes()) if file.exists() else Layout()

    def write(self, folder: Path) -> None:
        draft = folder / f"{_FILE}.tmp"
        draft.write_text(self.model_dump_json(indent=2))
        draft.replace(folder / _FILE)

    def place(self, names: list[str]) -> None:
        """Gives each machine an address, and ports on loopback: the same as last time if free."""
        with contextlib.ExitStack() as held:

            def free_port(wanted: int | None) -> int:
                while True:
                    # Below the range from which Linux picks ports for outgoing connections.
                    port = wanted or random.randrange(20000, 32000)
                    with contextlib.suppress(OSError):
                        held.enter_context(socket.create_server(("127.0.0.1", port)))
                        return port
                    wanted = None

            for name in names:
                old = self.hosts.get(name)
                self.hosts[name] = SandboxHost(
                    address=old.address if old else f"{GATEWAY[:-1]}{10 + len(self.hosts)}",
                    ssh_port=free_port(old.ssh_port if old else None),
                    api_port=free_port(old.api_port if old else None),
                )
        self.booted = names
