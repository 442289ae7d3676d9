"""Starting, entering and stopping a stack's sandbox."""

import logging
import shlex
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

from filelock import FileLock

from zerolab.cache import fingerprint
from zerolab.errors import UnreachableError, UsageError, ZerolabError
from zerolab.lab.problems import suggest
from zerolab.lab.sandbox_hosts import HOSTS_FILE, KEY_FILE, USER, SandboxHost, SandboxHosts
from zerolab.lab.stack import Stack
from zerolab.sandbox import cgroups, host
from zerolab.sandbox.layout import Layout
from zerolab.sandbox.template import build_template
from zerolab.tools.process import run

log = logging.getLogger(__name__)

BOOT_TIMEOUT_S = 600


def _lock(folder: Path) -> FileLock:
    return FileLock(folder.with_name(f"{folder.name}.lock"))


def _name(folder: Path) -> str:
    return f"zerolab-{fingerprint(folder)}"


def _groups(folder: Path, layout: Layout) -> list[Path]:
    # A copied project carries the layout of the sandbox from which it was copied.
    return [group for group in layout.cgroups if group.stem == _name(folder)]


def up(stack: Stack, names: list[str], kubernetes: str) -> dict[str, SandboxHost]:
    """Boots the machines, from their old disks if they have any. Leaves running ones alone."""
    template = build_template(kubernetes)
    folder = stack.sandbox_dir
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    with _lock(folder):
        layout = Layout.read(folder)
        unchanged = (layout.booted, layout.template) == (names, template)
        running = unchanged and cgroups.supervisor_process(_groups(folder, layout))
        if not (running and all(_answers(layout.hosts[name]) for name in names)):
            _stop(folder)
            layout.place(names)
            layout.template = template
            layout.write(folder)
            try:
                _boot(folder, layout)
            except BaseException:
                _stop(folder)
                raise
        hosts = {name: layout.hosts[name] for name in names}
        environment = Path(template.environment_path).name
        offered = SandboxHosts(hosts=hosts, environment=environment, kubernetes=kubernetes)
        (folder / HOSTS_FILE).write_text(offered.model_dump_json(indent=2))
    return hosts


def down(stack: Stack, delete: bool = False) -> None:
    """Cuts the machines' power. Their disks stay, unless `delete`."""
    host.require_root_on_linux()
    folder = stack.sandbox_dir
    if folder.exists():
        with _lock(folder):
            _stop(folder)
            if delete:
                shutil.rmtree(folder)


def exec_command(stack: Stack, command: list[str], machine: str | None) -> list[str]:
    """The command line that runs `command` on the sandbox's network, or as root on a machine."""
    host.require_root_on_linux()
    folder = stack.sandbox_dir
    layout = Layout.read(folder)
    if not (pid := cgroups.supervisor_process(_groups(folder, layout))):
        raise UnreachableError(
            "the sandbox is not running", f"run `zerolab sandbox up {stack.name}`"
        )
    if machine is None:
        return ["nsenter", f"--net=/proc/{pid}/ns/net", "--", *command]
    if machine not in layout.booted:
        raise UsageError(f"the sandbox has no machine {machine}", suggest(machine, layout.booted))
    options = ("StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null", "LogLevel=ERROR")
    return [
        *("ssh", "-F", "/dev/null", "-t" if sys.stdin.isatty() else "-T"),
        *(f"-o{option}" for option in options),
        *("-i", str(folder / KEY_FILE), "-p", str(layout.hosts[machine].ssh_port)),
        *(f"{USER}@127.0.0.1", shlex.join(["sudo", "--", *command])),
    ]


def _boot(folder: Path, layout: Layout) -> None:
    log.info("Booting %s", ", ".join(layout.booted))
    if not (folder / KEY_FILE).exists():
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "sandbox", "-f", folder / KEY_FILE)
    name = _name(folder)
    output = folder / "supervisor.log"
    with output.open("w") as stream:
        supervisor = subprocess.Popen(
            [
                *cgroups.launcher(name),
                sys.executable,
                "-m",
                "zerolab.sandbox.supervisor",
                folder,
                name,
            ],
            stdin=subprocess.DEVNULL,
            stdout=stream,
            stderr=stream,
            cwd="/",
            umask=0o022,
            start_new_session=True,
        )
    deadline = time.monotonic() + BOOT_TIMEOUT_S
    for machine in layout.booted:
        while not _answers(layout.hosts[machine]):
            ended = supervisor.poll() is not None or " ended with " in output.read_text()
            if ended or time.monotonic() > deadline:
                raise ZerolabError(
                    f"{machine} did not boot:\n{output.read_text()[-2000:]}",
                    f"see {folder / 'machines' / machine / 'console.log'}",
                )
            time.sleep(0.5)


def _answers(machine: SandboxHost) -> bool:
    try:
        with socket.create_connection(("127.0.0.1", machine.ssh_port), timeout=5) as connection:
            return connection.recv(4) == b"SSH-"
    except OSError:
        return False


def _stop(folder: Path) -> None:
    (folder / HOSTS_FILE).unlink(missing_ok=True)
    cgroups.destroy(_groups(folder, Layout.read(folder)))
