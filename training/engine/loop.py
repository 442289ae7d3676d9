"""The training loop of one rank. torch.distributed is set up already."""

import contextlib
import math
import socket
import time
import warnings
from collections.abc import Iterable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.config import DeepSpeedConfig

from zerolab.training.contract import checkpoint_files, events, scratch
from zerolab.training.contract.events import Phase
from zerolab.training.contract.folder import ADAPTER_FOLDER, MODEL_FOLDER
from zerolab.training.contract.spec import TrainContract
from zerolab.training.contract.vocabulary import Vocabulary
from zerolab.training.data.groups import Group
from zerolab.training.data.sampler import Sampler
from zerolab.training.engine import fast_paths, optimizers
from zerolab.training.engine.checkpoints import Checkpoints, Due
from zerolab.training.engine.ranks import from_first, is_first
from zerolab.training.engine.reference import WithReference
from zerolab.training.engine.selection import Selection
from zerolab.training.engine.stepping import RankBatch, Stepper, StepResult
from zerolab.training.errors import RunError
from zerolab.training.kernels.checks import note
from zerolab.training.methods import METHODS
from zerolab.training.methods.base import LOSS, Method
from zerolab.training.model.export import export_adapter, export_model
from zerolab.training.model.loading import load_model
from zerolab.training.model.vocabulary import ExportedVocabulary
from zerolab.training.patches import deepspeed_start, heap, swap_io
from zerolab.training.telemetry import peaks
from zerolab.training.telemetry.metrics import Metrics, Step
from zerolab.training.telemetry.peaks import GpuPeaks, Recorder

# Without these, DeepSpeed refuses an optimizer that it has not built itself.
_OUR_OPTIMIZER = {"zero_force_ds_cpu_optimizer": False, "zero_allow_untested_optimizer": True}
# It waits for the GPU before and after every pass.
_NO_TIMER = {"timers": {"throughput": {"enabled": False}}}
# How many steps in a row may have no finite loss.
_FP16_PATIENCE = 10
# How far apart ranks may be in reading a large model over NFS. Ray notices one that has died.
_LOADING_LIMIT = timedelta(hours=12)


def train(contract: TrainContract, source: Path, tokens: Path) -> None:
    """`source` is the model's folder or config.json, and `tokens` what `prepare` wrote."""
    deepspeed_start.skip_shared_memory_op()
    deepspeed_start.lengthen_timeouts()
    # Meant for DeepSpeed's authors, and repeated at every step of ZeRO-3.
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)
    deepspeed.init_distributed(torch.distributed.get_backend())
    rank = torch.distributed.get_rank()
    if contract.run.maps_tensors:
        heap.map_large_blocks()
    if contract.run.pods:  # an image's OMP_NUM_THREADS would hold CPU Adam to fewer
        torch.set_num_threads(contract.run.pods.rank_threads)
    with Recorder(contract, rank, _gpu_peaks()) as memory, scratch.swapping(contract) as swapping:
        _train(swapping, source, tokens, rank, memory)
    # Sent as well as written, since NFS may show rank 0 older files.
    last: list[Any] = [None] * contract.run.workers
    torch.distributed.all_gather_object(last, memory.now())
    if rank == 0:
        peaks.merge(contract, last)


def _train(
    contract: TrainContract, source: Path, tokens: Path, rank: int, memory: Recorder
) -> None:
    run, folder = contract.run, Path(contract.submission.folder)
    _enter(folder, Phase.LOADING)
    sampler = Sampler(tokens, run, DeepSpeedConfig(contract.ds_config).train_batch_size)
    checkpoints = Checkpoints(contract, sampler.steps)
    vocabulary = Vocabulary.read(tokens)
    method = METHODS[run.method](run)
    engine = _engine(contract, source, vocabulary, sampler.steps)
    memory.step = done = checkpoints.find()
    held = sum(getattr(p, "ds_tensor", p).numel() for p in engine.module.parameters())
    print(
        f"rank {rank} of {run.workers} on {socket.gethostname()}: "
        f"ZeRO stage {int(engine.zero_optimization_stage())}, holds {held} parameters, "
        f"starts at step {done + 1}",
        flush=True,
    )
    if not method.has_dropout:
        _turn_off_dropout(engine.module)
    stepper = Stepper(engine, method, run.sequence_length, fast_paths.choose(engine, run).packs)
    losses = from_first(checkpoint_files.evaluations_in(folder) if is_first() else {})
    selection = Selection(run, sampler.steps, {n: loss for n, loss in losses.items() if n <= done})
    steps = range(done + 1, done + 1 if selection.is_exhausted else sampler.steps + 1)
    batches, held_out = _examples(contract, sampler, steps, stepper, method)
    checkpoints.restore(engine)
    if steps:
        stepper.rehearse(sampler.trained.longest_row())
    divergence = _DivergenceCheck(engine.fp16_enabled(), sampler.steps)

    with contextlib.ExitStack() as stack:
        metrics = Metrics(contract, done) if rank == 0 else None
        if metrics:
            stack.callback(metrics.close)

        def evaluate(step: int) -> float:
            means = stepper.evaluate(held_out)
            loss = means.pop(LOSS)
            if metrics:
                metrics.evaluation(step, loss, means)
            return loss

        _enter(folder, Phase.TRAINING)
        if held_out and not done:
            evaluate(0)
        started = time.monotonic()
        for step, batch in zip(steps, stepper.rank_batches(batches), strict=True):
            torch.manual_seed(hash((run.seed, step, rank)))  # dropout is the same after a restart
            result = stepper.step(batch)
            memory.step = done = step
            divergence.check(step, result)
            seconds, started = time.monotonic() - started, time.monotonic()
            if metrics:
                metrics.step(_record(step, sampler.steps, batch, result, seconds))
            # Before the checkpoint, so that a restart from it loses no evaluation.
            if held_out and selection.is_due(step):
                selection.add(step, evaluate(step))
                started = time.monotonic()
            if (due := checkpoints.due(step)) or selection.wants_checkpoint(step):
                checkpoints.save(engine, step)
                started = time.monotonic()
            if selection.is_exhausted:
                note(f"stopping early: {run.early_stopping} evaluation(s) brought no lower loss")
                break
            if due is Due.PAUSE:
                return

    if contract.submission.trial:
        return
    _enter(folder, Phase.EXPORTING)
    if run.keep_best:
        checkpoints.restore_best(engine, done)
    exported = ExportedVocabulary(engine.module, vocabulary)
    if run.lora:
        export_adapter(engine.module, source, folder / ADAPTER_FOLDER, exported.add_to_adapter)
    if not run.lora or run.lora.merge:
        export_model(engine.module, source, folder / MODEL_FOLDER, exported.add_to_model)


def _enter(folder: Path, phase: Phase) -> None:
    if is_first():
        events.record(folder, phase)


def _examples(
    contract: TrainContract, sampler: Sampler, steps: range, stepper: Stepper, method: Method
) -> tuple[Iterable[Sequence[Group]], Sequence[Group]]:
    """Each step's, and those that are held out. The model must not have been trained yet."""
    submission, batches = contract.submission, map(sampler.batch, steps)
    held_out: Sequence[Group] = () if submission.trial else sampler.held_out
    if not (method.has_reference and steps):
        return batches, held_out
    trained = WithReference(sampler.trained, submission)
    trained.fill(map(sampler.numbers, steps), stepper.log_probs, "training")
    if held_out:
        held_out = scored = WithReference(sampler.held_out, submission)
        numbers, size = range(len(scored)), len(sampler.numbers(1))
        scored.fill(
            (numbers[at : at + size] for at in numbers[::size]), stepper.log_probs, "held-out"
        )
    return map(trained.attached, batches), held_out


def _turn_off_dropout(model: Any) -> None:
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0


def _engine(contract: TrainContract, source: Path, vocabulary: Vocabulary, steps: int) -> Any:
    optimizer, scheduler = optimizers.factories(contract, steps)
    swap_io.install()
    torch.manual_seed(contract.run.seed)
    patient = torch.distributed.new_group(backend="gloo", timeout=_LOADING_LIMIT)
    model = load_model(contract, source, vocabulary)
    torch.distributed.barrier(patient)
    # DeepSpeed saves elastic checkpoints of torch's optimizers, and then cannot load them.
    zero = {**contract.ds_config.get("zero_optimization", {})}
    zero.pop("elastic_checkpoint", None)
    engine, *_ = deepspeed.initialize(
        model=model,
        model_parameters=[p for p in model.parameters() if p.requires_grad],
        optimizer=optimizer,
        lr_scheduler=scheduler,
        config={**_NO_TIMER, **contract.ds_config, **_OUR_OPTIMIZER, "zero_optimization": zero},
    )
    deepspeed_start.forget_empty_step(engine)
    return engine


class _DivergenceCheck:
    """Ends a run whose loss or gradients are not finite, before a checkpoint can keep them."""

    def __init__(self, fp16: bool, steps: int) -> None:
        self._fp16, self._patience, self._nonfinite_steps = fp16, min(_FP16_PATIENCE, steps), 0

    def check(self, step: int, result: StepResult) -> None:
        remedy = "lower learning_rate or set warmup_steps"
        if self._fp16:
            remedy += ", or use precision: bf16 or fp32"
        self._nonfinite_steps = 0 if math.isfinite(result.loss) else self._nonfinite_steps + 1
        # One batch can overflow fp16's range, and DeepSpeed then leaves the weights alone.
        is_excused = self._fp16 and not result.applied and self._nonfinite_steps < self._patience
        if self._nonfinite_steps and not is_excused:
            if step == 1 and not self._fp16:
                remedy = "nothing was trained yet, so check the model's weights and config.json"
            raise RunError(f"the loss became {result.loss} at step {step}; {remedy}")
        if not result.applied:
            note(f"step {step} overflowed, and has not changed the weights")
        elif math.isnan(result.grad_norm or 0):
            raise RunError(f"the gradients became nan at step {step}; {remedy}")


def _record(step: int, steps: int, batch: RankBatch, result: StepResult, seconds: float) -> Step:
    # All ranks end a step together. The forward pass shows their own pace, since below stage 3 it
    # has no collective; the slowest is taken to have waited for nobody.
    slowest = max(result.forward_seconds)
    return Step(
        step,
        steps,
        result.loss,
        sum(batch.rank_tokens),
        seconds,
        result.learning_rate,
        result.grad_norm if result.applied else None,
        batch.rank_tokens,
        [seconds * own / slowest for own in result.forward_seconds],
        result.metrics,
    )


def _gpu_peaks() -> GpuPeaks:
    if get_accelerator().device_name() != "cuda":
        return lambda: (None, None)
    gpu = torch.cuda.current_device()  # each thread has its own, and another thread will ask
    return lambda: (torch.cuda.max_memory_allocated(gpu), torch.cuda.max_memory_reserved(gpu))
