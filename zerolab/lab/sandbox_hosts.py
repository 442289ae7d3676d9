"""What a running sandbox tells the stack: SSH hosts, reached through ports on loopback."""

from pydantic import BaseModel

from zerolab.errors import UnreachableError
from zerolab.lab.stack import Stack

HOSTS_FILE = "hosts.json"
KEY_FILE = "id_ed25519"
USER = "ops"


class SandboxHost(BaseModel):
    address: str
    """On the sandbox's own network."""
    ssh_port: int
    api_port: int


class SandboxHosts(BaseModel):
    hosts: dict[str, SandboxHost] = {}


def running_hosts(stack: Stack, names: list[str]) -> dict[str, SandboxHost]:
    file = stack.sandbox_dir / HOSTS_FILE
    hosts = SandboxHosts.model_validate_json(file.read_bytes()).hosts if file.exists() else {}
    if missing := [name for name in names if name not in hosts]:
        raise UnreachableError(
            f"the sandbox is not running {', '.join(missing)}",
            f"run `zerolab sandbox up {stack.name}` as root",
        )
    return hosts
