"""A model server as a submission: found again, and brought to a port on this computer."""

import socket

from zerolab.errors import UsageError, ZerolabError
from zerolab.jobs.backends.base import Backend
from zerolab.jobs.backends.cluster.job_objects import job_name
from zerolab.jobs.backends.cluster.pod_states import only_pod
from zerolab.jobs.server_plans import server_name
from zerolab.jobs.submissions import Ref, submitted_job
from zerolab.kube import Kube
from zerolab.plan.published import SERVERS
from zerolab.relay import relay
from zerolab.training.contract.jobs import Serve
from zerolab.training.contract.serving import SERVE_PORT


def running(backend: Backend, which: str) -> Ref | None:
    """The server of the run `which`, or the one with that name or id. The user's own come first."""
    refs = [
        ref
        for ref in backend.submissions(None)
        if which in (ref.run, ref.id) or ref.run == server_name(which)
        if isinstance(submitted_job(backend.files, ref), Serve) and not backend.look(ref).ended
    ]
    own = list(filter(backend.is_own, refs))
    return (own or refs)[-1] if refs else None


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((host, port), family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(
            f"cannot listen on port {port} of {host}: {reason}",
            "use another --port, or for --host one of this computer's addresses",
        ) from None


def forward(kube: Kube, ref: Ref, listener: socket.socket) -> None:
    """The pod is looked for at each connection, since one that is lost is replaced."""

    def connect() -> socket.socket:
        try:
            if pod := only_pod(kube, ref):
                return kube.forward(ref.namespace, pod, SERVE_PORT)
        except ZerolabError as error:
            raise ConnectionError(error.message) from None
        raise ConnectionError(f"{ref.run} {ref.id} has no pod running")

    relay(listener, connect)


def cluster_url(ref: Ref) -> str:
    """Where the lab's other pods reach it."""
    return f"http://{job_name(ref.run, ref.id)}.{SERVERS}.{ref.namespace}.svc:{SERVE_PORT}/v1"


def served_names(backend: Backend, ref: Ref) -> list[str]:
    """What clients give as `model` to a server that `running` has found."""
    job = submitted_job(backend.files, ref)
    assert isinstance(job, Serve)
    return list(job.serving.adapters)
