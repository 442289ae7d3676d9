"""Reaching the API server through an SSH jump host.

`pulumi destroy` and `refresh` do not run the program, so the program cannot hold the tunnel.
The kubeconfig opens it instead, as its credential command, for Pulumi, zerolab and kubectl alike.
"""

import base64
import json
import zlib
from urllib.parse import urlsplit

import yaml

from zerolab.components.remote.ssh import SCRIPTS
from zerolab.plan.cluster.network import API_NAME

_API_PORT = 6443
_CREDENTIAL = "client.authentication.k8s.io/v1"


def api_url(address: str, jump_host: str | None) -> str:
    if not jump_host:
        return f"https://{address}:{_API_PORT}"
    # Below the ranges from which systems pick ports, and the same each time.
    return f"https://127.0.0.1:{10000 + zlib.crc32(f'{jump_host} {address}'.encode()) % 10000}"


def through_jump_host(kubeconfig: str, jump_host: str, address: str) -> str:
    config = yaml.safe_load(kubeconfig)
    cluster, user = config["clusters"][0]["cluster"], config["users"][0]
    cluster["tls-server-name"] = API_NAME
    status = {
        f"client{part.title()}Data": base64.b64decode(user["user"][f"client-{part}-data"]).decode()
        for part in ("certificate", "key")
    }
    credential = {"apiVersion": _CREDENTIAL, "kind": "ExecCredential", "status": status}
    script = (SCRIPTS / "open-tunnel.sh").read_text("utf-8")
    port = str(urlsplit(cluster["server"]).port)
    user["user"] = {
        "exec": {
            "apiVersion": _CREDENTIAL,
            "interactiveMode": "Never",
            "command": "bash",
            "args": ["-c", script, "open-tunnel", jump_host, port, f"{address}:{_API_PORT}"],
            "env": [{"name": "CREDENTIAL", "value": json.dumps(credential)}],
        }
    }
    return yaml.safe_dump(config)
