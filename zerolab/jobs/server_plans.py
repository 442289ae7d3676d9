"""Plans a model server as a job: its engine, its cards and its pod."""

import contextlib
import posixpath
import shutil
from dataclasses import dataclass, replace

from zerolab import versions
from zerolab.computer import inspect_computer
from zerolab.errors import UsageError, ZerolabError
from zerolab.jobs.exports import Export
from zerolab.lab.fields import name_like, name_with
from zerolab.lab.run_schema import Precision
from zerolab.plan.fit.reservation import Reservation, Wish, reserve
from zerolab.plan.fit.serving import Device, ServerPlan, plan_server
from zerolab.plan.memory.serving import GPU_HOST_BYTES, VLLM_HOST_BYTES, VLLM_SHARE, Weights
from zerolab.plan.run_file import Limits, hardware_for
from zerolab.training.contract.jobs import Serve
from zerolab.training.contract.serving import SERVE_PORT, EngineName, Serving
from zerolab.training.contract.spec import Contract

_MOST_CARDS = 8


@dataclass(frozen=True)
class Asked:
    """What the command's options ask for. None leaves the choice to the planner."""

    settings: Serving
    context: int | None = None
    engine: EngineName | None = None
    gpus: int | None = None


def server_name(served: str) -> str:
    return name_with(name_like(posixpath.basename(served)), "server")


def _engine(export: Export, asked: Asked, gpu: bool, has_vllm: bool) -> tuple[EngineName, str]:
    """Also returns a note, if a GPU goes without vLLM."""
    wants = {
        "--engine vllm": asked.engine == "vllm",
        "--gpus": (asked.gpus or 1) > 1,
        "--quantization": asked.settings.quantization,
        "--tool-parser": asked.settings.tool_parser,
        "--reasoning-parser": asked.settings.reasoning_parser,
        "a model that is quantised for inference": export.is_quantized_for_inference,
    }
    needs_vllm = next((what for what, wanted in wants.items() if wanted), None)
    if not gpu and (asked.gpus or asked.settings.quantization):
        raise UsageError(
            "--gpus and --quantization need a GPU, and there is none", "leave them out"
        )
    if asked.settings.quantization and export.stored_bits:
        raise UsageError(f"{export.name} is quantised already", "leave out --quantization")
    obstacle = export.not_for_vllm
    if not (obstacle or has_vllm):
        obstacle = "vLLM is not installed", f"install vllm=={versions.VLLM}, with `vllm` on PATH"
    if needs_vllm and asked.engine == "transformers":
        raise UsageError(f"{needs_vllm} needs vLLM", "leave out --engine")
    if needs_vllm and obstacle:
        raise ZerolabError(f"{needs_vllm} needs vLLM, and {obstacle[0]}", obstacle[1])
    if needs_vllm or asked.engine or not gpu:
        return "vllm" if needs_vllm else "transformers", ""
    if obstacle:
        lacks = "on one card, and without tools, JSON schemas or logprobs"
        return "transformers", f"{obstacle[0]}, so transformers serves it, {lacks}; {obstacle[1]}."
    return "vllm", ""


def _plan(
    export: Export, asked: Asked, device: Device, precision: Precision, has_vllm: bool = True
) -> ServerPlan:
    engine, note = _engine(export, asked, device.gpu, has_vllm)
    if asked.gpus and asked.gpus not in device.counts:
        most = device.counts[-1]
        message = f"--gpus {asked.gpus}: a server can have at most {most} cards of one node"
        raise ZerolabError(message, f"use at most {most}")
    if asked.gpus or engine == "transformers":
        device = replace(device, counts=(asked.gpus or 1,))
    precision = "fp32" if precision == "fp16" and export.model.overflows_fp16 else precision
    own = {key: getattr(export, key) for key in ("name", "model_path", "adapter_path", "others")}
    settings = asked.settings.model_copy(update={**own, "precision": precision, "engine": engine})
    weights = Weights(export.stored_bits, export.lora_rank)
    try:
        plan = plan_server(export.model, weights, settings, asked.context, device)
    except ZerolabError as error:
        raise type(error)(
            error.message, f"{error.fix}. Also, {note}" if note else error.fix
        ) from None
    return replace(plan, notes=[*filter(None, [note]), *plan.notes])


def plan_on_lab(
    limits: Limits, user: str, export: Export, asked: Asked, wish: Wish
) -> tuple[Contract[Serve], ServerPlan]:
    hardware, name = hardware_for(user, limits.lab), server_name(export.name)
    possible: dict[int, Reservation] = {1: reserve(name, wish, hardware)}
    for count in range(2, min(hardware.gpus, _MOST_CARDS) + 1):
        with contextlib.suppress(ZerolabError):
            possible[count] = reserve(name, replace(wish, workers=count), hardware)
    room, gpu = possible[1].room, hardware.gpus > 0
    device = Device("for a worker", room.ram_bytes, gpu)
    if gpu:
        card = room.card
        place, size_bytes = (f"on {card.name}", card.memory_bytes) if card else ("", None)
        device = Device(place, size_bytes, gpu, tuple(possible))
    inside = asked.settings.model_copy(update={"host": "0.0.0.0", "port": SERVE_PORT})  # the pod's
    plan = _plan(export, replace(asked, settings=inside), device, possible[1].precision)
    is_vllm = plan.settings.engine == "vllm"
    ram_bytes = GPU_HOST_BYTES * plan.cards + VLLM_HOST_BYTES * is_vllm
    if plan.needs and not gpu:
        ram_bytes = plan.needs.total_bytes
    official = versions.VLLM_IMAGE if gpu else versions.VLLM_CPU_IMAGE
    job = Serve(
        **possible[plan.cards].with_memory(ram_bytes, "the server"),
        serving=plan.settings,
        model=export.source,
        image=(limits.lab.vllm_image or official) if is_vllm else None,
    )
    return Contract(job, {}), plan


def plan_here(export: Export, asked: Asked) -> tuple[Contract[Serve], ServerPlan]:
    import psutil  # comes with DeepSpeed

    computer = inspect_computer()
    precision: Precision = "fp32"
    device = Device("free on this computer", psutil.virtual_memory().available, gpu=False)
    if cards := computer.cards:
        precision = "bf16" if all(card.bf16 for card in cards) else "fp16"
        free_bytes, counts = min(card.memory_bytes for card in cards), range(1, len(cards) + 1)
        device = Device("free on each of this computer's GPUs", free_bytes, True, tuple(counts))
        share = {"gpu_memory_share": round(VLLM_SHARE * computer.free_gpu_share, 3)}
        asked = replace(asked, settings=asked.settings.model_copy(update=share))
    plan = _plan(export, asked, device, precision, bool(shutil.which("vllm")))
    job = Serve(
        name=server_name(export.name),
        workers=plan.cards,
        accelerator="gpu" if device.gpu else "cpu",
        serving=plan.settings,
        model=export.source,
    )
    return Contract(job, {}), plan
