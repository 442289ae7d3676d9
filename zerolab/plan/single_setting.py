"""The memory of one setting, with all that it leaves open chosen as a plan would choose it."""

from dataclasses import replace

from zerolab.lab.cards import CARDS, Card
from zerolab.lab.run_schema import Run
from zerolab.lab.schema import Lab
from zerolab.models.model import Model
from zerolab.plan.cluster.computer import Computer, computer_hardware
from zerolab.plan.fit.case import Case, choose_setting
from zerolab.plan.fit.room import room_on_computer
from zerolab.plan.memory import Setting
from zerolab.plan.run.batch import Batch
from zerolab.plan.run.zero import Zero
from zerolab.training.contract.jobs import NO_MODEL, Train
from zerolab.training.contract.settings import Lora

_ENDLESS_BYTES = 2**80
_ANY_CARD = replace(CARDS["rtx-3090"], memory_bytes=_ENDLESS_BYTES)


def as_planned(model: Model, asked: Setting, bucket_size: int | None, card: Card | None) -> Setting:
    """For zerolab's loop, on one computer with RAM enough."""
    run = Run.model_construct(
        micro_batch=asked.micro_batch,
        precision=asked.precision,
        gradient_checkpointing=asked.checkpointing,
        quantization=asked.quantization,
        method=asked.method,
        lora=Lora.model_construct(rank=asked.lora_rank) if asked.lora_rank else None,
    )
    spec = Train.model_construct(
        model=NO_MODEL, accelerator="gpu", sequence_length=asked.sequence_length
    )
    computer = Computer(1, _ENDLESS_BYTES, (card or _ANY_CARD,))
    choice = choose_setting(
        Case(run, model, None, spec),
        [Zero(asked.stage, asked.offload, bucket_size)],
        Batch(asked.ranks, asked.micro_batch, asked.accumulation),
        room_on_computer(asked.ranks, computer_hardware(computer, Lab())),
    )
    assert choice
    return replace(choice.best.setting, card_bytes=asked.card_bytes)
