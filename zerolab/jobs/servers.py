"""A model server as a submission: found again, and brought to a port on this computer."""

import contextlib
import socket

from zerolab.errors import UsageError, ZerolabError
from zerolab.jobs.backends.base import Backend
from zerolab.jobs.backends.cluster.job_objects import job_name
from zerolab.jobs.backends.cluster.pod_states import only_pod
from zerolab.jobs.submissions import Ref, submitted_job
from zerolab.kube import Kube
from zerolab.lab.problems import either
from zerolab.plan.published import SERVERS
from zerolab.relay import relay
from zerolab.training.contract.jobs import Serve
from zerolab.training.contract.serving import SERVE_PORT


def running(backend: Backend, which: str) -> Ref | None:
    """The server of that run, folder or hub model, or the one with that name or id.

    The user's own come first.
    """
    is_a_run = any(ref.run == which for ref in backend.submissions(None))

    def is_meant(ref: Ref, job: Serve) -> bool:
        if "/" in which:
            return job.model.name in (which, backend.model_folder(which))
        # A folder's server has the folder's name, which may also be a run's.
        is_named = job.serving.name == which and not (is_a_run and job.model.name)
        return is_named or which in (ref.run, ref.id)

    found = {
        ref: job
        for ref in sorted(backend.active(), key=lambda ref: ref.id)
        if isinstance(job := submitted_job(backend.files, ref), Serve)
        if is_meant(ref, job) and not backend.look(ref).ended
    }
    meant = list(filter(backend.is_own, found)) or list(found)
    if len({found[ref].model.name for ref in meant}) > 1:
        ways = either(f"{ref.id} for {found[ref].model.name or 'the run'}" for ref in meant)
        raise UsageError(f"several models are served as {which}", f"use {ways}")
    return meant[-1] if meant else None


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


def listen_on_loopback(port: int | None, usual: int) -> socket.socket:
    """With no port asked for, on the usual one, or else on any that is free."""
    if port is None:
        with contextlib.suppress(UsageError):
            return listen("127.0.0.1", usual)
    try:
        return listen("127.0.0.1", port or 0)
    except UsageError as error:
        raise UsageError(error.message, "use another --port") from None


def forward(kube: Kube, ref: Ref, listener: socket.socket, port: int = SERVE_PORT) -> None:
    """The pod is looked for at each connection, since one that is lost is replaced."""

    def connect() -> socket.socket:
        try:
            if pod := only_pod(kube, ref):
                return kube.forward(ref.namespace, pod, port)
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
