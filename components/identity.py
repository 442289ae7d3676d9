"""What a lab's VMs know it by: a random owner id and an SSH key, both made once.

The state names `IdentityProvider` by its module and class, so neither may move.
"""

import secrets
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import pulumi
from pulumi import dynamic

from zerolab.components.remote.ssh import write_key
from zerolab.errors import ZerolabError

# prepare-vm.sh knows the stack's keys by these comments.
GENERATED = "zerolab-generated"
_GIVEN = "zerolab-given"

Properties = dict[str, Any]


def public_key_of(private_key: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        command = ["ssh-keygen", "-y", "-P", "", "-f", write_key(private_key, Path(folder))]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise ZerolabError(
            "zerolab:ssh_key is not a private key without a passphrase",
            "run `pulumi config set --secret zerolab:ssh_key < KEY_FILE`",
        )
    return " ".join([*result.stdout.split()[:2], _GIVEN])


class IdentityProvider(dynamic.ResourceProvider):
    serialize_as_secret_always = False  # it has no fields

    def create(self, props: Properties) -> dynamic.CreateResult:
        with tempfile.TemporaryDirectory() as folder:
            key = Path(folder, "key")
            command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", GENERATED, "-f"]
            subprocess.run([*command, key], check=True)
            outs = {
                "owner": secrets.token_hex(8),
                "private_key": key.read_text(),
                "public_key": key.with_suffix(".pub").read_text().strip(),
            }
        return dynamic.CreateResult(outs["owner"], outs)

    def diff(self, _id: str, _olds: Properties, _news: Properties) -> dynamic.DiffResult:
        return dynamic.DiffResult(changes=False)


class Identity(dynamic.Resource, module="zerolab", name="Identity"):
    owner: pulumi.Output[str]
    private_key: pulumi.Output[str]
    public_key: pulumi.Output[str]

    def __init__(self, name: str, opts: pulumi.ResourceOptions) -> None:
        props = dict.fromkeys(("owner", "private_key", "public_key"))
        secret = pulumi.ResourceOptions(additional_secret_outputs=["private_key"])
        super().__init__(IdentityProvider(), name, props, opts.merge(secret))
