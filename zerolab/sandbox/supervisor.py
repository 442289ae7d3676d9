"""The process that is a running sandbox: it boots the machines and relays ports to them.

    python -m zerolab.sandbox.supervisor FOLDER NAME

It opens its ports on the host's loopback, then starts again as process 1 of new namespaces.
When it ends, the kernel takes away every process, mount and interface inside.
"""

import contextlib
import functools
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

from zerolab.lab.sandbox_hosts import KEY_FILE
from zerolab.relay import relay
from zerolab.sandbox import cgroups
from zerolab.sandbox.layout import GATEWAY, Layout

_SCRIPTS = Path(__file__).parent
_THAW_EVERY_S = 10
_REBOOTED = (-signal.SIGHUP, 128 + signal.SIGHUP)


def _routes(layout: Layout) -> list[tuple[int, tuple[str, int]]]:
    hosts = [layout.hosts[name] for name in layout.booted]
    return [
        route
        for host in hosts
        for route in ((host.ssh_port, (host.address, 22)), (host.api_port, (host.address, 6443)))
    ]


def _enter(folder: Path, name: str) -> None:
    layout = Layout.read(folder)
    layout.cgroups = cgroups.claim(name)
    layout.write(folder)
    listeners = [socket.create_server(("127.0.0.1", port)) for port, _ in _routes(layout)]
    for listener in listeners:
        listener.set_inheritable(True)
    unshare = ["unshare", "--net", "--mount", "--pid", "--kill-child", "--mount-proc"]
    again = [sys.executable, "-m", __spec__.name, str(folder), name]
    os.execvp("unshare", [*unshare, *again, *(str(item.fileno()) for item in listeners)])


def _connect(target: tuple[str, int]) -> socket.socket:
    connection = socket.create_connection(target, timeout=10)
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _supervise(folder: Path, descriptors: list[int]) -> None:
    layout = Layout.read(folder)
    subprocess.run(["bash", _SCRIPTS / "network.sh", GATEWAY], check=True)
    for descriptor, (port, target) in zip(descriptors, _routes(layout), strict=True):
        # The same ports work inside, for `zerolab sandbox exec`.
        for listener in socket.socket(fileno=descriptor), socket.create_server(("127.0.0.1", port)):
            relay(listener, functools.partial(_connect, target))
    machines = [
        threading.Thread(target=run_machine, args=(folder, layout, n)) for n in layout.booted
    ]
    for machine in machines:
        machine.start()
    for machine in machines:
        machine.join()


def run_machine(folder: Path, layout: Layout, name: str) -> None:
    """From inside the sandbox's namespaces. Returns when the machine is off."""
    assert layout.template
    groups = [group / f"machine-{name}" for group in layout.cgroups]
    (disk := folder / "machines" / name).mkdir(parents=True, exist_ok=True)
    shutil.copyfile(folder / f"{KEY_FILE}.pub", disk / "authorized_keys")
    values = {
        "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
        "NAME": name,
        "ADDRESS": layout.hosts[name].address,
        "GATEWAY": GATEWAY,
        "DISK": str(disk),
        "EXPORTS": str(folder / "exports"),
        **{key.upper(): str(value) for key, value in layout.template if value},
    }
    unshare = ["unshare", "--net", "--mount", "--uts", "--ipc", "--pid", "--kill-child"]
    while True:
        cgroups.destroy(groups)
        for group in groups:
            cgroups.make(group)
        boot: list[str | Path] = [*unshare, "--mount-proc", "bash", _SCRIPTS / "boot.sh", *groups]
        machine = subprocess.Popen(boot, env=values)
        while (status := machine.returncode) is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                machine.wait(_THAW_EVERY_S)
            cgroups.thaw_killed([group for group in groups if (group / "freezer.state").exists()])
        print(f"{name} ended with status {status}", flush=True)
        if status not in _REBOOTED:
            return


if __name__ == "__main__":
    if sys.argv[3:]:
        _supervise(Path(sys.argv[1]), [int(descriptor) for descriptor in sys.argv[3:]])
    else:
        _enter(Path(sys.argv[1]), sys.argv[2])
