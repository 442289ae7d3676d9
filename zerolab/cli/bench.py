"""zerolab bench"""

import shlex
import signal
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from zerolab.cli.output import (
    HereOption,
    JsonOption,
    RunArgument,
    TargetArgument,
    err,
    out,
    print_json,
    print_table,
    table,
    transfer_progress,
)
from zerolab.errors import UsageError
from zerolab.lab.units import GIB
from zerolab.plan.variants import BASELINE, VARIANTS, Variant, plan_variants, usual_variants
from zerolab.training.contract.folder import LOG_FILE

if TYPE_CHECKING:
    from zerolab.jobs.submissions import State
    from zerolab.jobs.trials import Outcome

Row = dict[str, Any]

_CTRL_C = 130
_LINE_EVERY_S = 5
_MEMORIES = {"gpu_allocated_bytes": "GPU", "host_bytes": "Host"}


def bench(
    stack: TargetArgument = None,
    run: RunArgument = None,
    here: HereOption = False,
    steps: Annotated[
        int, typer.Option(metavar="N", min=3, max=10_000, help="Of each trial, with 2 to warm up.")
    ] = 10,
    variants: Annotated[
        list[str] | None,
        typer.Option(
            metavar="A,B",
            help=f"Of {', '.join(VARIANTS)}. Default: the first five, and the run's own offload.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Time a few steps of a run without ZeRO, at each stage and with offload."""
    from zerolab.jobs import trials
    from zerolab.jobs.history import WARM_UP_STEPS
    from zerolab.jobs.planned import plan_target
    from zerolab.jobs.target import find_target

    asked = _names(variants or [])
    target = find_target(stack, run, here)
    planned = plan_target(target)[0]  # of a sweep, the first
    own, run = planned.run, target.run
    if not own.contract.run.has_steps:
        raise UsageError(f"{run} is a script, and `bench` times only zerolab's own loop")
    to_try = plan_variants(own, asked or usual_variants(own), steps, here)
    if file := own.request.run.deepspeed_config:
        err.print(f"Note: the trials use zerolab's own DeepSpeed settings, in place of {file}.")
    # A trial must not outlive this command.
    for ending in signal.SIGTERM, signal.SIGHUP:
        signal.signal(ending, signal.default_int_handler)
    with transfer_progress() as progress:
        runner = trials.Trials(planned, progress)
        outcomes = list(trials.run_trials(runner, to_try, _Lines().show))

    rows = list(map(_row, outcomes))
    baseline = next((row["tokens_per_s"] for row in rows if row["variant"] == BASELINE), None)
    for row in rows:
        row["ratio"] = row["tokens_per_s"] / baseline if baseline and row["tokens_per_s"] else None
    ok = {outcome.status for outcome in outcomes} - {"skipped"} == {"succeeded"}
    if as_json:
        batch = {"workers": own.batch.workers, "global_batch": own.batch.global_batch}
        timing = {"steps": steps, "warm_up_steps": WARM_UP_STEPS}
        print_json({"ok": ok, "run": run, **batch, **timing, "variants": rows})
    else:
        out.print(
            f"{run}: {own.batch.workers} worker(s), global batch {own.batch.global_batch}, "
            f"{own.precision}. Steps {WARM_UP_STEPS + 1} to {steps} are timed.\n"
        )
        _print(rows, shlex.quote(target.lab or ""), here)
    interrupted = any(outcome.message == trials.INTERRUPTED for outcome in outcomes)
    raise typer.Exit(_CTRL_C if interrupted else int(not ok))


def _names(written: list[str]) -> list[str]:
    names = [name for text in written for name in text.lower().replace(",", " ").split()]
    for name in names:
        if name not in VARIANTS:
            fix = f"use any of {', '.join(VARIANTS)}"
            raise UsageError(f"--variants: there is no {name}", fix)
    return list(dict.fromkeys(names))


class _Lines:
    """Progress, on standard error."""

    def __init__(self) -> None:
        self._shown, self._printed = "", -float("inf")

    def show(self, variant: Variant, state: "State") -> None:
        text = state.status if state.ended else state.message
        if state.last and not text:
            text = f"step {state.last['step']}/{state.last['total_steps']}"
        text = f"{variant.name} ({state.ref.id}): {text}"
        due = state.ended or time.monotonic() > self._printed + _LINE_EVERY_S
        if due and text != self._shown:
            err.print(text)
            self._shown, self._printed = text, time.monotonic()


def _row(outcome: "Outcome") -> Row:
    planned, history = outcome.variant.planned, outcome.history
    predicted = planned and planned.contract.run.predicted
    return {
        "variant": outcome.variant.name,
        "status": outcome.status,
        "message": outcome.message,
        "submission": outcome.ref and outcome.ref.id,
        "log_path": outcome.ref and f"{outcome.ref.folder}/{LOG_FILE}",
        "stage": planned and planned.zero.stage,
        "offload": planned and planned.zero.offload,
        "micro_batch": planned and planned.batch.micro_batch,
        "gradient_checkpointing": planned and planned.training.gradient_checkpointing,
        "tokens_per_s": history and history.tokens_per_s,
        "step_seconds": history and history.step_seconds,
        "loss": history.spans[-1].last.loss if history and history.spans else None,
        "peak": {key: history and history.peak_bytes(key) for key in _MEMORIES},
        "predicted": {key: getattr(predicted, key, None) for key in _MEMORIES},
    }


def _print(rows: list[Row], stack: str, here: bool) -> None:
    keys = [k for k in _MEMORIES if any(row["peak"][k] or row["predicted"][k] for row in rows)]
    memories = (f"{_MEMORIES[key]} GiB (predicted)" for key in keys)
    lines = table("Variant", "Tokens/s", "To no ZeRO", *memories, "Loss", "Setting")
    for row in rows:
        peaks = (f"{_gib(row['peak'][key])} ({_gib(row['predicted'][key])})" for key in keys)
        lines.add_row(
            row["variant"],
            _shown(row["tokens_per_s"], "{:,.0f}") if row["tokens_per_s"] else row["status"],
            _shown(row["ratio"], "{:.2f}x"),
            *peaks,
            _shown(row["loss"], "{:.4f}"),
            _setting(row),
        )
    print_table(lines)
    notes = []
    for row in (row for row in rows if row["status"] != "succeeded"):
        notes.append(f"{row['variant']}: {row['message'] or row['status']}")
        if row["status"] == "failed" and row["submission"]:
            log = row["log_path"] if here else f"zerolab logs {stack} {row['submission']}"
            notes.append(f"  Log: {log}")
    if notes:
        out.print("\n" + "\n".join(notes))


def _setting(row: Row) -> str:
    if row["stage"] is None:
        return "-"
    checkpointing = ", checkpointing" * row["gradient_checkpointing"]
    return f"stage {row['stage']}, micro_batch {row['micro_batch']}{checkpointing}"


def _shown(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)


def _gib(size_bytes: int | None) -> str:
    return _shown(size_bytes and size_bytes / GIB, "{:.2f}")
