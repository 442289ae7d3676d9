"""A run whose `deepspeed_config` is a file: what the file sets counts as set by the run."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from zerolab.errors import ZerolabError
from zerolab.lab.deepspeed_file import read_deepspeed_file, with_lines
from zerolab.lab.problems import InvalidLabError, Problem, RunPath, suggest
from zerolab.lab.run_schema import Precision, Run
from zerolab.lab.schema import Lab
from zerolab.lab.stack import Stack
from zerolab.models.lock import is_shared
from zerolab.plan.deepspeed import Examined, Resolved, Values, examine, resolve
from zerolab.plan.deepspeed.support import with_own_logs
from zerolab.plan.findings import Findings
from zerolab.plan.run.batch import Batch
from zerolab.plan.run.zero import PRESETS, preset_named

_SETTINGS = (
    *("global_batch", "micro_batch", "precision"),
    *("learning_rate", "weight_decay", "gradient_clipping"),
)


@dataclass(frozen=True)
class OwnFile:
    name: str
    content: dict[str, Any]

    @cached_property
    def examined(self) -> Examined:
        return examine(self.content)

    def report(self, path: RunPath, problems: Iterable[Problem], findings: Findings) -> None:
        findings.problems += _in_file(path, self.name, with_lines(self.content, problems))

    def settled(
        self, path: RunPath, run: Run, workers: int, usual: Precision, findings: Findings
    ) -> Run:
        """The run, with what the file sets."""
        self.report(path, self.examined.problems, findings)
        values = {key: v for key in _SETTINGS if (v := getattr(self.examined, key)) is not None}
        for key, value in values.items():
            if key in run.model_fields_set and getattr(run, key) not in (None, value):
                message = f"is {getattr(run, key)}, and {self.name} sets {value}"
                findings.problem(path.key(key), message, 'remove it, or write "auto" there')
        allowed = self.examined.precisions
        precision = usual if usual in allowed and allowed[0] != "fp32" else allowed[0]
        run = run.model_copy(update={"precision": run.precision or precision, **values})
        if not (passes := self.examined.accumulation):
            return run
        micro_batch = run.micro_batch or max(1, (run.global_batch or 0) // (workers * passes))
        total = workers * micro_batch * passes
        if run.global_batch not in (None, total):
            findings.problem(
                path.key("global_batch"),
                f"{run.global_batch} is not {workers} worker(s) x micro_batch {micro_batch} x the "
                f"accumulation of {passes} in {self.name}",
                f'use {total}, or set gradient_accumulation_steps to "auto" there',
            )
        return run.model_copy(update={"micro_batch": micro_batch, "global_batch": total})

    def resolved(self, run: Run, batch: Batch, hidden_size: int | None) -> Resolved:
        values = Values(
            batch.workers,
            batch.micro_batch,
            batch.accumulation,
            precision=run.precision,
            hidden_size=hidden_size,
            learning_rate=run.learning_rate,
            weight_decay=run.weight_decay,
            gradient_clipping=run.gradient_clipping,
            total_steps=run.steps,
        )
        return with_own_logs(resolve(self.examined, values))


def _in_file(path: RunPath, name: str, problems: Iterable[Problem]) -> list[Problem]:
    return [
        Problem(
            path.key("deepspeed_config"),
            f"{name}{f', line {p.line}' if p.line else ''}: {p.path}: {p.message}",
            p.fix,
        )
        for p in problems
    ]


def read_own_files(lab: Lab, stack: Stack, findings: Findings) -> dict[str, OwnFile]:
    """By the run's name. One that cannot be read is left out."""
    files = {}
    for name, run in lab.runs.items():
        place = stack.run_path(lab.written_name(name))
        path, written = place.key("deepspeed_config"), run.deepspeed_config
        if not written:
            continue
        file = stack.local_path(written)
        if preset_named(written):
            if file.is_file():
                findings.notes.append(
                    f"{path}: this is the preset; for your file, write ./{written}"
                )
        elif is_shared(written):
            message = "a plan cannot read /shared"
            findings.problem(path, message, "keep the file in the project, and give its path there")
        elif not file.exists():
            fix = "check the path" if file.suffix else suggest(written, PRESETS)
            findings.problem(path, f"{written} is not a preset, and {file} does not exist", fix)
        else:
            try:
                files[name] = OwnFile(written, read_deepspeed_file(file))
            except InvalidLabError as error:
                findings.problems += _in_file(place, written, error.problems)
            except ZerolabError as error:
                findings.problem(path, error.message, error.fix)
    return files
