"""Expiring credentials: a member's kubeconfig, and a scrape configuration for Prometheus."""

import base64
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml

from zerolab.errors import ZerolabError
from zerolab.kube import ApiError, Kube, path_of
from zerolab.lab.access_file import CONTEXT_PREFIX
from zerolab.plan import published
from zerolab.plan.published import SYSTEM_NAMESPACE
from zerolab.plan.spaces import JOBS_LABEL, namespace_of

_TUNNEL = "open-tunnel"
_POD = "__meta_kubernetes_pod"


@dataclass(frozen=True)
class Grant:
    text: str
    expires: str
    server: str
    through: str | None = None
    """The jump host, to which its holder needs a login."""


def _token(kube: Kube, stack: str, account: str, seconds: int) -> tuple[str, str]:
    """It is void once the account is deleted, even if one of that name is made again."""
    path = f"{path_of('serviceaccounts', SYSTEM_NAMESPACE, account)}/token"
    try:
        status = kube.call("POST", path, {"spec": {"expirationSeconds": seconds}})["status"]
    except ApiError as error:
        if error.status != 404:
            raise
        raise ZerolabError(
            f"the lab has no account {account} yet", f"deploy the file first: pulumi up -s {stack}"
        ) from None
    return status["token"], status["expirationTimestamp"]


def _tunnel(kube: Kube) -> dict[str, Any] | None:
    """The administrator's credential command, if it is the one that opens a jump host's tunnel."""
    users = yaml.safe_load(kube.kubeconfig)["users"] if "\n" in kube.kubeconfig else []
    commands = (entry["user"].get("exec") or {} for entry in users)
    return next((command for command in commands if _TUNNEL in command.get("args", [])), None)


def _jump_host(kube: Kube) -> str | None:
    arguments: list[str] = (_tunnel(kube) or {}).get("args", [])
    return arguments[-3].rpartition("@")[2] if arguments else None


def member_kubeconfig(kube: Kube, stack: str, user: str, seconds: int) -> Grant:
    token, expires = _token(kube, stack, published.member_account(user), seconds)
    credential: dict[str, Any] = {"token": token}
    if tunnel := _tunnel(kube):
        answer = {"apiVersion": tunnel["apiVersion"], "kind": "ExecCredential"}
        value = json.dumps({**answer, "status": credential})
        # Without the administrator's own user name on the jump host.
        arguments = [*tunnel["args"][:-3], _jump_host(kube), *tunnel["args"][-2:]]
        environment = [{"name": "CREDENTIAL", "value": value}]
        credential = {"exec": {**tunnel, "args": arguments, "env": environment}}
    server = kube.server
    cluster = {
        "server": server.url,
        "certificate-authority-data": base64.b64encode(server.authority.encode()).decode(),
        "tls-server-name": server.name,
        "insecure-skip-tls-verify": server.insecure,
    }
    name = CONTEXT_PREFIX + stack
    context = {"cluster": name, "user": f"{name}-{user}", "namespace": namespace_of(user)}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": name, "cluster": {k: v for k, v in cluster.items() if v}}],
        "users": [{"name": context["user"], "user": credential}],
        "contexts": [{"name": name, "context": context}],
        "current-context": name,
    }
    return Grant(yaml.safe_dump(config, sort_keys=False), expires, server.url, _jump_host(kube))


def scrape_config(kube: Kube, stack: str, seconds: int, authority: Path) -> Grant:
    """Through the API server's proxy, so that Prometheus needs no route to pods.

    The cluster's certificate is to be in the file `authority`, which every version can read.
    """
    token, expires = _token(kube, stack, published.SCRAPER, seconds)
    server = kube.server

    def connection() -> dict[str, object]:
        trust = {"ca_file": server.authority and str(authority), "server_name": server.name}
        trust_or_not = {**trust, "insecure_skip_verify": server.insecure}
        return {
            "authorization": {"credentials": token},
            "tls_config": {key: value for key, value in trust_or_not.items() if value},
        }

    def label(target: str, *sources: str, **how: str) -> dict[str, object]:
        return {"source_labels": list(sources), "target_label": target, **how}

    namespaces = [
        each["metadata"]["name"] for each in kube.items(path_of("namespaces"), JOBS_LABEL)
    ]
    address, namespace = urlsplit(server.url), "__meta_kubernetes_namespace"
    job = {
        "job_name": f"zerolab-{stack}",
        "scheme": address.scheme,
        **connection(),
        "kubernetes_sd_configs": [
            {
                "role": "pod",
                "api_server": server.url,
                "namespaces": {"names": [*namespaces, SYSTEM_NAMESPACE]},
                **connection(),
            }
        ],
        "relabel_configs": [
            {
                "source_labels": [f"{_POD}_container_port_name", f"{_POD}_phase"],
                "regex": "(metrics|serve);Running",
                "action": "keep",
            },
            label(
                "__metrics_path__",
                namespace,
                f"{_POD}_name",
                f"{_POD}_container_port_number",
                regex="(.+);(.+);(.+)",
                replacement=f"{address.path}/api/v1/namespaces/$1/pods/$2:$3/proxy/metrics",
            ),
            {"target_label": "__address__", "replacement": address.netloc},
            label("instance", f"{_POD}_name"),
            label("port", f"{_POD}_container_port_name"),
            label("node", f"{_POD}_node_name"),
            label("run", f"{_POD}_label_zerolab_io_run"),
            label("user", f"{_POD}_label_zerolab_io_user"),
        ],
    }
    text = yaml.safe_dump({"scrape_configs": [job]}, sort_keys=False)
    return Grant(text, expires, server.url, _jump_host(kube))
