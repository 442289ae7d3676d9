"""The settings that a run leaves open, as candidates for the choice."""

from dataclasses import dataclass, replace
from typing import Any

from zerolab.lab.cards import Card
from zerolab.lab.run_schema import Run
from zerolab.models.model import Model
from zerolab.plan.fit.choosing import Choice, choose
from zerolab.plan.fit.room import Room
from zerolab.plan.memory import Setting
from zerolab.plan.run.batch import Batch, batch_options
from zerolab.plan.run.data import token_rows
from zerolab.plan.run.options import tunings
from zerolab.plan.run.own_file import OwnFile
from zerolab.plan.run.tuning import tuned
from zerolab.plan.run.zero import Zero, run_config
from zerolab.training.contract.jobs import Train


@dataclass(frozen=True)
class Case:
    """What is settled before a ZeRO setting is chosen."""

    run: Run
    model: Model
    file: OwnFile | None
    spec: Train

    def config(self, zero: Zero, batch: Batch) -> dict[str, Any]:
        if self.file:
            return self.file.resolved(self.run, batch, self.model.hidden_size).config
        return run_config(zero, self.run, batch, self.model)

    def setting(self, zero: Zero, batch: Batch, card: Card | None = None) -> Setting:
        setting = Setting.from_ds_config(
            self.config(zero, batch),
            ranks=batch.workers,
            sequence_length=self.spec.sequence_length,
            checkpointing=bool(self.run.gradient_checkpointing),
            lora_rank=self.run.lora.rank if self.run.lora else None,
            accelerator="gpu" if self.spec.accelerator == "gpu" else "cpu",
            card_bytes=card.memory_bytes if card else None,
        )
        merges = not self.run.lora or self.run.lora.merge
        return replace(
            tuned(setting, self.run, self.model),
            merges=merges,
            token_rows=token_rows(self.run),
            kept_checkpoints=self.run.keep_checkpoints + self.run.keep_best,
            lora_dropout=bool(self.run.lora and self.run.lora.dropout),
            capability=card.capability if card else setting.capability,
        )


def sees_memory(room: Room, spec: Train) -> bool:
    return bool(room.card) or spec.accelerator == "cpu"


def choose_setting(case: Case, zeros: list[Zero], batch: Batch, room: Room) -> Choice | None:
    if not (shape := case.model.shape):
        return None
    if not sees_memory(room, case.spec):
        return choose([(zeros[0], case.setting(zeros[0], batch))], [batch], shape, room)
    if not case.run.deepspeed_config:
        first, *others = room.placement.groups
        in_pod = first.ranks_per_pod if first.pods > 1 and not others else 1
        zeros = [each for zero in zeros for each in tunings(zero, bool(room.card), in_pod)]
    asked = case.run.gradient_checkpointing
    # Whether to checkpoint, and how many layers if not all.
    ways: list[tuple[bool, int | None]] = [(bool(asked), None)]
    if asked is None and shape.can_checkpoint:
        ways += [(True, shape.layers // 2)] * (shape.layers > 1) + [(True, None)]
    kinds = [
        (zero, replace(setting, checkpointing=checkpointing, checkpointed_layers=layers))
        for zero in zeros
        for setting in [case.setting(zero, batch, room.card)]
        for checkpointing, layers in ways
    ]
    batches = [batch] if case.run.micro_batch else batch_options(batch, bool(room.card))
    return choose(kinds, batches, shape, room)
