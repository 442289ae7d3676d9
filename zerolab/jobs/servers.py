"""A model server as a submission: planned, found again, and brought to a port on this computer."""

import math
import socket

from zerolab.computer import inspect_computer
from zerolab.errors import UsageError, ZerolabError
from zerolab.jobs.backends.base import Backend
from zerolab.jobs.backends.cluster.dashboard import head_pod
from zerolab.jobs.backends.cluster.rayjob import job_path
from zerolab.jobs.exports import Export
from zerolab.jobs.submissions import Ref, submitted_job
from zerolab.kube import Kube
from zerolab.lab.fields import name_with
from zerolab.lab.schema import Precision
from zerolab.plan.cluster.computer import RAY_BYTES
from zerolab.plan.fit import serving
from zerolab.plan.fit.reservation import Wish, reserve
from zerolab.plan.fit.room import gib
from zerolab.plan.fit.serving import Device, ServerPlan
from zerolab.plan.published import NAMESPACE
from zerolab.plan.run.pods import MEMORY
from zerolab.plan.run_file import Limits, hardware_for
from zerolab.relay import relay
from zerolab.training.contract.jobs import Serve
from zerolab.training.contract.serving import SERVE_PORT, Serving
from zerolab.training.contract.spec import Contract


def server_name(run: str) -> str:
    return name_with(run, "server")


def _settings(export: Export, asked: Serving, precision: Precision) -> Serving:
    precision = "fp32" if precision == "fp16" and export.model.overflows_fp16 else precision
    paths = {"model_path": export.model_path, "adapter_path": export.adapter_path}
    return asked.model_copy(update={**paths, "name": export.name, "precision": precision})


def plan_on_lab(
    limits: Limits, user: str, export: Export, asked: Serving, context: int | None, wish: Wish
) -> tuple[Contract[Serve], ServerPlan]:
    """One worker, with one GPU if the lab has any."""
    hardware = hardware_for(user, limits.lab)
    reserved = reserve(server_name(export.name), wish, hardware)
    pods, room, gpu = reserved.pods, reserved.room, hardware.gpus > 0
    device = Device("for a worker", room.ram_bytes - serving.RAY_BYTES, gpu)
    if gpu:
        card = room.card
        device = (
            Device(f"on {card.name}", card.memory_bytes, gpu) if card else Device("", None, gpu)
        )
    inside = asked.model_copy(update={"host": "0.0.0.0", "port": SERVE_PORT})  # the pod's own
    plan = serving.plan_server(
        export.model, _settings(export, inside, reserved.precision), context, device
    )
    own_bytes = plan.needs.total_bytes if plan.needs and not gpu else serving.GPU_HOST_BYTES
    if gpu and (needed := own_bytes + serving.RAY_BYTES) > room.ram_bytes:
        raise ZerolabError(
            f"the server needs {gib(needed)} of RAM, and a worker can have {gib(room.ram_bytes)}",
            "raise quota.memory, or the nodes' memory",
        )
    needed = math.ceil((own_bytes + serving.RAY_BYTES) / MEMORY.step) * MEMORY.step
    size_bytes = max(pods.rank_memory_bytes, min(needed, room.ram_bytes))
    pods = pods.model_copy(update={"rank_memory_bytes": size_bytes})
    job = Serve(**reserved.envelope, serving=plan.settings)
    return Contract(job, {}).with_run(pods=pods), plan


def plan_here(export: Export, asked: Serving, context: int | None) -> tuple[Contract, ServerPlan]:
    device, precision = _device_here()
    plan = serving.plan_server(export.model, _settings(export, asked, precision), context, device)
    run = Serve(
        name=server_name(export.name),
        workers=1,
        accelerator="gpu" if device.gpu else "cpu",
        serving=plan.settings,
    )
    return Contract(run, {}), plan


def _device_here() -> tuple[Device, Precision]:
    import psutil  # comes with DeepSpeed

    if cards := inspect_computer().cards:
        device = Device("free on this computer's first GPU", cards[0].memory_bytes, gpu=True)
        return device, "bf16" if cards[0].bf16 else "fp16"
    free_bytes = max(1, psutil.virtual_memory().available - RAY_BYTES)
    return Device("free on this computer, beside Ray", free_bytes, gpu=False), "fp32"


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
    """The head is looked for at each connection, since KubeRay replaces one that is lost."""

    def connect() -> socket.socket:
        try:
            return kube.forward(NAMESPACE, head_pod(kube, ref), SERVE_PORT)
        except ZerolabError as error:
            raise ConnectionError(error.message) from None

    relay(listener, connect)


def cluster_url(ref: Ref) -> str:
    """Where the lab's other pods reach it."""
    return f"http://{job_path(ref).rpartition('/')[2]}-head-svc.{NAMESPACE}.svc:{SERVE_PORT}/v1"


def served_name(backend: Backend, ref: Ref) -> str:
    """What clients give as `model` to a server that `running` has found."""
    job = submitted_job(backend.files, ref)
    assert isinstance(job, Serve)
    return job.serving.name
