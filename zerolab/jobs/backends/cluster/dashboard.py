"""Brings a running submission's Ray dashboard and Jobs API to a port on loopback."""

import socket
from dataclasses import dataclass

from zerolab.errors import ZerolabError
from zerolab.jobs.backends.cluster.job_objects import find_job
from zerolab.jobs.submissions import Ref
from zerolab.kube import Kube, is_ready, path_of
from zerolab.relay import relay

_PORT = 8265


@dataclass(frozen=True)
class Dashboard:
    url: str
    token: str
    listener: socket.socket
    """Closing it ends the forwarding."""


def _head_pod(kube: Kube, ref: Ref) -> str:
    cluster = (find_job(kube, ref) or {}).get("status", {}).get("rayClusterName", "")
    selector = f"ray.io/cluster={cluster},ray.io/node-type=head"
    heads = list(filter(is_ready, kube.items(path_of("pods", ref.namespace), selector)))
    if not heads:
        raise ZerolabError(
            f"{ref.run} {ref.id} has no Ray head running",
            "a dashboard exists only while a run trains; `zerolab logs` works at any time",
        )
    return str(heads[0]["metadata"]["name"])


def open_dashboard(kube: Kube, ref: Ref, port: int) -> Dashboard:
    head = _head_pod(kube, ref)
    with kube.execute(ref.namespace, head, ["printenv", "RAY_AUTH_TOKEN"], stdin=False) as process:
        token = process.receive().decode().strip()
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise ZerolabError(
            f"cannot listen on port {port}: {error.strerror}", "use --port"
        ) from None
    relay(listener, lambda: kube.forward(ref.namespace, head, _PORT))
    return Dashboard(f"http://127.0.0.1:{listener.getsockname()[1]}", token, listener)
