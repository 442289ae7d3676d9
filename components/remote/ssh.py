"""Runs a node script through OpenSSH, as root, with its values passed as data."""

import io
import shlex
import subprocess
import tarfile
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from zerolab.errors import UnreachableError, ZerolabError

SCRIPTS = Path(__file__).parent.parent / "scripts"

_COMMON = ("run-step.sh", "functions.sh", "findings.sh", "packages.sh", "kubernetes.sh")
_ALIAS = "zerolab-node"
_SSH_FAILED = 255
_REBOOTING = 75
"""What `reboot_and_run_again` in functions.sh exits with."""
_FAILED = "== failed\n"
"""What `fail` in functions.sh puts before its message."""
_UNPACK = 'cd "$(mktemp -d /run/zerolab.XXXXXX)" && tar -xm && exec bash run-step.sh "$0"'
_REMOTE = 'if [ "$(id -u)" = 0 ]; then exec "$@"; else exec sudo -n "$@"; fi'
_TIMEOUT_S = {"apply": 3600, "remove": 600, "check": 40}


class ScriptError(ZerolabError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class GoneError(UnreachableError):
    """The machine does not answer, or another one answers in its place."""


@dataclass(frozen=True)
class Target:
    host: str
    port: int | None = None
    user: str | None = None
    key_file: str | None = None
    jump_host: str | None = None
    private_key: str | None = None
    host_key: str | None = None
    """None only at first contact, when whatever key the host shows is accepted."""


def run_script(
    target: Target, script: str, action: str, values: Mapping[str, str], patience_s: float = 0
) -> tuple[str, str]:
    """Returns the script's standard output and the host's key.

    For `patience_s`, a host that does not answer is taken to be booting, and is tried again.
    """
    assignments = "".join(f"export {key}={shlex.quote(value)}\n" for key, value in values.items())
    common = {name: (SCRIPTS / name).read_text("utf-8") for name in _COMMON}
    bundle = _tar({**common, "step.sh": script, "values": assignments})
    remote = shlex.join(["sh", "-c", _REMOTE, "sh", "sh", "-c", _UNPACK, action])
    deadline = time.monotonic() + patience_s
    rebooted = False
    with tempfile.TemporaryDirectory() as name:
        command = [*_ssh_command(target, Path(name)), remote]
        while True:
            try:
                result = subprocess.run(
                    command,
                    input=bundle,
                    capture_output=True,
                    timeout=_TIMEOUT_S[action],
                    check=False,
                )
            except subprocess.TimeoutExpired:
                message = f"{target.host} did not finish a step in {_TIMEOUT_S[action]} s"
                raise UnreachableError(message, "run the same command again") from None
            errors = result.stderr.decode(errors="replace").strip()
            if result.returncode not in (_SSH_FAILED, _REBOOTING):
                break
            if result.returncode == _REBOOTING and not rebooted:
                rebooted, deadline = True, time.monotonic() + patience_s
            _give_up_if_hopeless(target, errors, late=time.monotonic() > deadline)
            time.sleep(2)
        host_key = Path(name, "known_hosts").read_text().split()[1:3]
    # Standard output may be a secret, so no message has it.
    if result.returncode:
        log, _, message = errors.partition(_FAILED)
        tail = "\n".join(log.splitlines()[-(10 if message else 30) :])
        text = f"{message}\nIts last output before that:\n{tail}" if message and tail else ""
        where = values.get("NODE", target.host)
        raise ScriptError(f"on {where}: {text or message or tail}", result.returncode)
    return result.stdout.decode(errors="replace"), " ".join(host_key)


def _give_up_if_hopeless(target: Target, errors: str, late: bool) -> None:
    if f"ost key for {_ALIAS} has changed" in errors or f"known for {_ALIAS} and" in errors:
        raise GoneError(
            f"{target.host} shows another host key than it did at first contact",
            "if the machine was rebuilt, see 'Changing machines' in docs/administrator/day-two.md",
        )
    message = f"could not reach {target.host} over SSH: {errors}"
    if "Host key verification failed" in errors:
        raise UnreachableError(message, f"log in to {target.jump_host} once, to accept its key")
    if "Permission denied" in errors:
        raise UnreachableError(message, "check the user and the key")
    if late:
        raise GoneError(message, "check that it is running, and the route to it")


def write_key(private_key: str, folder: Path) -> str:
    (key := folder / "key").touch(mode=0o600)
    key.write_text("\n".join(private_key.strip().splitlines()) + "\n")
    return str(key)


def _ssh_command(target: Target, private: Path) -> list[str]:
    known_hosts = private / "known_hosts"
    known_hosts.write_text(f"{_ALIAS} {target.host_key}\n" if target.host_key else "")
    options = {
        "BatchMode": "yes",
        "ConnectTimeout": "10",
        "ServerAliveInterval": "10",
        "LogLevel": "ERROR",
        "ControlPath": "none",  # a shared connection would skip the check of the key
        "HostKeyAlias": _ALIAS,
        "CheckHostIP": "no",
        "UpdateHostKeys": "no",
        "UserKnownHostsFile": f'"{known_hosts}"',
        "GlobalKnownHostsFile": "/dev/null",
        "StrictHostKeyChecking": "yes" if target.host_key else "accept-new",
    }
    command = ["ssh", "-T", *(f"-o{key}={value}" for key, value in options.items())]
    key_file = write_key(target.private_key, private) if target.private_key else target.key_file
    if target.jump_host:
        # Not ProxyJump, whose own ssh would ignore BatchMode and ask questions on the terminal.
        jump = "ssh -oBatchMode=yes -oConnectTimeout=10 -W %h:%p -- "
        command.append(f"-oProxyCommand={jump}{shlex.quote(f'ssh://{target.jump_host}')}")
    if key_file:
        command += ["-oIdentitiesOnly=yes", "-i", key_file]
    if target.port:
        command += ["-p", str(int(target.port))]  # Pulumi passes every number as a float
    if target.user:
        command += ["-l", target.user]
    return [*command, "--", target.host]


def _tar(files: Mapping[str, str]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, text in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(text.encode())
            tar.addfile(info, io.BytesIO(text.encode()))
    return buffer.getvalue()
