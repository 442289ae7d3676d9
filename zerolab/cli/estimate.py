"""zerolab estimate"""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any, Literal, get_args

import typer

from zerolab.cli.output import JsonOption, out, print_json
from zerolab.errors import UnreachableError, UsageError, ZerolabError
from zerolab.lab.cards import CARDS, Card, card_name, described_card, usable_bytes
from zerolab.lab.problems import BadValueError, InvalidLabError, Problem, suggest
from zerolab.lab.run_schema import Offload, Precision
from zerolab.lab.units import GIB, parse_size
from zerolab.models.lock import resolve_model
from zerolab.models.model import Model
from zerolab.models.shapes import Shape
from zerolab.plan import memory
from zerolab.plan.single_setting import as_planned
from zerolab.training.contract.settings import MethodName, Quantization

_BAR_CELLS = 40
_MOST = 10**12
_Loop = Literal["zerolab", "transformers"]


class _WrongOptionsError(InvalidLabError):
    exit_code = UsageError.exit_code


@dataclass(frozen=True)
class _Room:
    label: str
    size_bytes: int


def _option(text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=text, metavar=metavar, show_default=False)


def estimate(
    *,
    model: Annotated[str, _option("A hub name, a model's folder, or its config.json.", "M")],
    gpus: Annotated[int, _option("How many ranks share the work.", "N")],
    stage: Annotated[int, _option("The ZeRO stage, 0 to 3.", "S")],
    micro_batch: Annotated[int, _option("Rows in one pass on one GPU.", "B")],
    sequence_length: Annotated[int, _option("Tokens in a row.", "L")],
    offload: Annotated[str, _option("none, optimizer, all or nvme.", "WHAT")] = "none",
    accumulation: Annotated[int, _option("Passes in a step. Default: 1.", "N")] = 1,
    checkpointing: Annotated[
        bool, typer.Option("--checkpointing", help="Compute each layer's activations again.")
    ] = False,
    lora_rank: Annotated[int, _option("LoRA on every linear layer but the head.", "R")] = 0,
    quantization: Annotated[
        str | None, _option("nf4, for QLoRA. Needs --lora-rank.", "TYPE")
    ] = None,
    method: Annotated[
        str, _option("sft, dpo, kto or orpo. A row of dpo and orpo is a pair.", "NAME")
    ] = "sft",
    fused_loss: Annotated[
        bool, typer.Option("--fused-loss", help="Liger's kernels, with its fused cross-entropy.")
    ] = False,
    loop: Annotated[
        str, _option("zerolab, as a plan has it, or a plain loop of transformers.", "WHOSE")
    ] = "zerolab",
    bucket_size: Annotated[
        str | None, _option("reduce_bucket_size. Default: a plan's, or else 5e8.", "ELEMENTS")
    ] = None,
    precision: Annotated[
        str | None, _option("bf16, fp16 or fp32. Default: as a plan would choose.", "TYPE")
    ] = None,
    overlap_comm: Annotated[bool, _option("DeepSpeed's overlap_comm. Default: on.")] = True,
    pin_memory: Annotated[bool, _option("Pin what is offloaded. Default: on.")] = True,
    gpu: Annotated[str | None, _option("The card to check against: rtx-3090, ...", "MODEL")] = None,
    gpu_memory: Annotated[
        str | None, _option("The memory of a card that is not in the table: 24Gi.", "SIZE")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Print the memory that one setting takes, and whether it fits a card. Needs no GPU."""
    problems: list[Problem] = []

    def read(option: str, parse: Callable[[str], Any], written: str | None) -> Any:
        try:
            return None if written is None else parse(written)
        except BadValueError as error:
            problems.append(Problem(option, str(error), error.fix))
            return None

    card = read("--gpu", _card, gpu)
    given_bytes = read("--gpu-memory", parse_size, gpu_memory)
    if given_bytes:
        capability = card.capability if card else memory.Setting.capability
        card = described_card("the card", capability, usable_bytes(given_bytes))
    room = _Room(card.name, card.memory_bytes) if card else None
    bucket = read("--bucket-size", _elements, bucket_size)
    own_loop = read("--loop", _one_of(_Loop), loop) == "zerolab"
    setting = memory.Setting(
        ranks=gpus,
        stage=stage,
        micro_batch=micro_batch,
        sequence_length=sequence_length,
        offload=read("--offload", _one_of(Offload), offload) or "none",
        precision=read("--precision", _one_of(Precision), precision)
        or ("fp16" if card and not card.bf16 else "bf16"),
        accumulation=accumulation,
        checkpointing=checkpointing,
        lora_rank=lora_rank or None,
        quantization=read("--quantization", _one_of(Quantization), quantization),
        method=read("--method", _one_of(MethodName), method) or "sft",
        fused_loss=fused_loss,
        fused_layers=fused_loss,
        card_bytes=room.size_bytes if room else None,
        # On unless refused, as in the runs that the model was measured against.
        overlap_comm=overlap_comm,
        capability=card.capability if card else memory.Setting.capability,
        reduce_bucket_size=bucket or memory.Setting.reduce_bucket_size,
        pin_memory=pin_memory,
        pin_parameters=pin_memory,
    )
    if problems := problems + list(_problems(setting, card)):
        raise _WrongOptionsError("The command", problems)
    resolved = resolve_model(model, may_set_up=True)
    if refusal := resolved.refusal:
        message = f"the memory of {model} cannot be estimated: {refusal.reason}"
        raise (ZerolabError if refusal.is_certain else UnreachableError)(message, refusal.fix)
    shape = resolved.shape
    assert shape
    if resolved.in_4_bits:
        if not lora_rank:
            raise ZerolabError(f"{model} is in 4 bits, which only QLoRA trains", "add --lora-rank")
        setting = replace(setting, quantization="nf4")
    if not precision and setting.precision == "fp16" and resolved.overflows_fp16:
        setting = replace(setting, precision="fp32")
    if own_loop:
        planned = as_planned(resolved, setting, bucket, card)
        setting = replace(
            planned,
            fused_layers=fused_loss,
            overlap_comm=overlap_comm,
            pin_memory=pin_memory and planned.pin_memory,
            pin_parameters=pin_memory and planned.pin_parameters,
        )
    elif setting.offload == "nvme":  # DeepSpeed's own buffers are too small for most models
        buffers = memory.nvme_buffers(shape, setting)
        setting = replace(
            setting, nvme_buffer_size=buffers.buffer_size, nvme_buffer_count=buffers.buffer_count
        )
    result = memory.estimate(shape, setting)
    fits = result.gpu_required_bytes <= room.size_bytes if room else None
    notes = list(_notes(resolved, shape, setting, card))
    if as_json:
        print_json({**_as_json(shape, setting, result), "fits": fits, "notes": notes})
    else:
        out.print(f"{model}: {shape.parameters:,} parameters\n{_describe(setting)}")
        _print_gpu(result, room)
        _print_host(result)
        for note in notes:
            out.print(f"\nNote: {note}")
        if room:
            _print_verdict(result, room)
    raise typer.Exit(int(fits is False))


def _card(written: str) -> Card:
    try:
        return CARDS[card_name(written)]
    except BadValueError as error:
        fix = error.fix.partition(" (")[0]
        raise BadValueError(str(error), f"{fix} (or give --gpu-memory SIZE instead)") from None


def _one_of(literal: Any) -> Callable[[str], str]:
    def parse(written: str) -> str:
        if written not in get_args(literal):
            raise BadValueError(f"{written!r} is not a choice", suggest(written, get_args(literal)))
        return written

    return parse


def _elements(written: str) -> int:
    try:
        if 1 <= (number := Decimal(written)) <= _MOST and number == int(number):
            return int(number)
    except InvalidOperation:
        pass
    raise BadValueError(f"{written!r} is not a number of elements", "write it like 50000000 or 5e7")


def _problems(setting: memory.Setting, card: Card | None) -> Iterator[Problem]:
    for option, value, least in (
        ("--gpus", setting.ranks, 1),
        ("--micro-batch", setting.micro_batch, 1),
        ("--sequence-length", setting.sequence_length, 1),
        ("--accumulation", setting.accumulation, 1),
        ("--lora-rank", setting.lora_rank or 0, 0),
    ):
        if not least <= value <= _MOST:
            fix = f"use at least {least}" if value < least else f"use at most {_MOST:,}"
            yield Problem(option, f"{value} is out of range", fix)
    stage, offload = setting.stage, setting.offload
    if stage not in range(4):
        yield Problem("--stage", f"ZeRO has no stage {stage}", "use 0, 1, 2 or 3")
    elif offload in ("all", "nvme") and stage < 3:
        message = f"{offload} needs stage 3; DeepSpeed would ignore it at stage {stage}"
        yield Problem(
            "--offload", message, "use --stage 3" + ", or --offload optimizer" * (stage > 0)
        )
    elif offload == "optimizer" and stage == 0:
        yield Problem("--offload", "stage 0 offloads nothing", "use --stage 2")
    if setting.quantization and not setting.lora_rank:
        yield Problem("--quantization", "4-bit weights stay frozen", "add --lora-rank 16")
    if card and setting.precision == "bf16" and not card.bf16:
        yield Problem("--precision", f"{card.name} has no bf16", "use fp16")


def _notes(model: Model, shape: Shape, setting: memory.Setting, card: Card | None) -> Iterator[str]:
    if model.max_length and setting.sequence_length > model.max_length:
        yield f"The model takes at most {model.max_length} tokens, not {setting.sequence_length}."
    if setting.stage == 3 and setting.lora_rank and not setting.own_loop:
        yield (
            "This counts the whole base model on each GPU, as measured with transformers 5.17. "
            "zerolab's own loop releases each layer, so a plan needs less."
        )
    if setting.fused_layers:
        yield "A plan counts on a fused loss, but not on Liger's other kernels, which may not run."
    if card and not card.since_turing:
        yield f"A zerolab lab cannot train on a {card.name}: CUDA 13 dropped cards before Turing."


def _describe(setting: memory.Setting) -> str:
    parts = [
        f"{setting.ranks} GPU{'s' * (setting.ranks > 1)}",
        f"stage {setting.stage}",
        f"offload {setting.offload}",
        setting.precision,
        f"{setting.micro_batch} x {setting.sequence_length} tokens",
        f"accumulation {setting.accumulation}" * (setting.accumulation > 1),
        "checkpointing" * setting.checkpointing,
        f"LoRA rank {setting.lora_rank}" * bool(setting.lora_rank),
        setting.quantization,
        setting.method * (setting.method != "sft"),
        "fused loss" * setting.fused_layers,
        "a plain loop of transformers" * (not setting.own_loop),
    ]
    return ", ".join(filter(None, parts))


def _gib(size_bytes: int) -> float:
    return round(size_bytes / GIB, 2)


def _row(name: str, size_bytes: int, bar: str = "") -> None:
    out.print(f"  {name:18}{size_bytes / GIB:9.2f} GiB  {bar}".rstrip())


def _print_gpu(result: memory.Estimate, room: _Room | None) -> None:
    """Each term's bar starts where the last one ended, so that together they fill the card's."""
    required = result.gpu_required_bytes
    card_bytes = room.size_bytes if room else required
    full, over = ("█", "▒") if out.encoding.startswith("utf") else ("#", "!")

    def cell(size_bytes: int) -> int:
        return round(_BAR_CELLS * size_bytes / max(required, card_bytes))

    def bar(start_bytes: int, end_bytes: int) -> str:
        cells = range(cell(start_bytes), cell(end_bytes))
        return " " * cells.start + "".join(full if at < cell(card_bytes) else over for at in cells)

    out.print(f"\nEach GPU, at {result.gpu_peak_at}", style="bold")
    filled = 0
    parts = {"= PyTorch's peak": result.gpu_terms, "= required": result.gpu_overhead_terms}
    for total, terms in parts.items():
        for name, size_bytes in terms.items():
            _row(name, size_bytes, bar(filled, filled + size_bytes))
            filled += size_bytes
        _row(total, filled, bar(0, filled))
    if room:
        _row(room.label, card_bytes, "-" * (cell(card_bytes) - 1) + "|")


def _print_host(result: memory.Estimate) -> None:
    out.print("\nHost RAM, for each rank", style="bold")
    for name, size_bytes in result.host_terms.items():
        _row(name, size_bytes)
    _row("= resident", result.host_bytes_per_rank)
    worst = max(result.host_peaks, key=result.host_peaks.__getitem__)
    _row("= required", result.host_required_bytes_per_rank, f"with a margin, while {worst}")
    out.print("\nDisk, for all ranks", style="bold")
    _row("a checkpoint", result.checkpoint_bytes)
    _row("the export", result.export_bytes)
    _row("/shared, at most", result.shared_bytes)
    if result.nvme_bytes:
        _row("NVMe scratch", result.nvme_bytes)


def _print_verdict(result: memory.Estimate, room: _Room) -> None:
    spare = (room.size_bytes - result.gpu_required_bytes) / GIB
    if spare >= 0:
        out.print(f"\nIt fits {room.label}, with {spare:.2f} GiB to spare.", style="green")
        return
    out.print(f"\nIt does not fit {room.label}: {-spare:.2f} GiB short.", style="red")
    largest = max(result.gpu_terms, key=result.gpu_terms.__getitem__)
    out.print(f"  The largest part is the {largest}: try {_WAYS_OUT.get(largest, _SHARD)}.")


_SHARD = "a higher --stage, more --gpus, --offload or --lora-rank"
_WAYS_OUT = {
    "weights": "--stage 3, more --gpus, --offload all or --quantization nf4",
    "activations": "--checkpointing, or a smaller --micro-batch or --sequence-length",
    "logits": "a smaller --micro-batch or --sequence-length",
    "buckets": "a smaller --bucket-size",
    "gathered layers": "a larger card",
}


def _as_json(shape: Shape, setting: memory.Setting, result: memory.Estimate) -> dict[str, Any]:
    def in_gib(terms: dict[str, int]) -> dict[str, float]:
        return {name: _gib(size) for name, size in terms.items()}

    return {
        "parameters": shape.parameters,
        "gpu_allocated_gib": _gib(result.gpu_allocated_bytes),
        "gpu_required_gib": _gib(result.gpu_required_bytes),
        "host_gib_per_rank": _gib(result.host_bytes_per_rank),
        "host_required_gib_per_rank": _gib(result.host_required_bytes_per_rank),
        "gpu_card_gib": setting.card_bytes and _gib(setting.card_bytes),
        "gpu_peak_at": result.gpu_peak_at,
        "gpu_terms_gib": in_gib(result.gpu_terms),
        "gpu_overhead_gib": in_gib(result.gpu_overhead_terms),
        "host_terms_gib": in_gib(result.host_terms),
        "host_peaks_gib": in_gib(result.host_peaks),
        "nvme_gib": _gib(result.nvme_bytes),
        "checkpoint_gib": _gib(result.checkpoint_bytes),
        "export_gib": _gib(result.export_bytes),
        "shared_gib": _gib(result.shared_bytes),
        "setting": asdict(setting),
    }
