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
    environment: str = ""
    """The training environment that the machines have. They could install no other."""
    kubernetes: str = ""
    """The version whose packages and images they have."""


def running_hosts(
    stack: Stack, names: list[str], environment: str, kubernetes: str
) -> dict[str, SandboxHost]:
    file = stack.sandbox_dir / HOSTS_FILE
    found = SandboxHosts.model_validate_json(file.read_bytes()) if file.exists() else SandboxHosts()
    fix = f"run `zerolab sandbox up {stack.name}` as root"
    if missing := [name for name in names if name not in found.hosts]:
        raise UnreachableError(f"the sandbox is not running {', '.join(missing)}", fix)
    if found.environment != environment or not found.kubernetes:
        raise UnreachableError("the sandbox was booted by another release of zerolab", fix)
    if found.kubernetes != kubernetes:
        message = f"the sandbox was booted for Kubernetes {found.kubernetes}, not {kubernetes}"
        raise UnreachableError(message, fix)
    return found.hosts
