"""Turns on each fast path that gives the plain path's results, with this model on this device."""

import contextlib
import dataclasses
import functools
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from zerolab.training.contract.jobs import Train
from zerolab.training.data.token_files import Row
from zerolab.training.engine.batching import lay_out
from zerolab.training.engine.objective import Objective, evaluating
from zerolab.training.kernels import attention, losses
from zerolab.training.kernels.checks import UnfitError, agree, is_close, passes_on_all_ranks
from zerolab.training.model.architecture import sees_ahead
from zerolab.training.patches import attention_kernels, fused_lora, liger

_PROBE_TOKENS = 12
# The probe's logits are made this large, so that a cap shows even on a model that is untrained.
_PROBE_LOGIT_SIZE = 20


def has_gpu_kernels(device: torch.device) -> bool:
    return device.type == "cuda"


def choose(engine: Any, run: Train) -> Objective:
    """Every rank must call this. From then on, the engine takes a `MicroBatch`."""
    objective = Objective(engine.module)
    if engine.device.type == "cuda":
        attention_kernels.choose(engine.device, objective.dtype)
    probe = _Probe(engine, objective, run.sequence_length)
    probe.require_causal()
    if not passes_on_all_ranks(probe.sliced_loss, "the loss holds all logits at once"):
        objective.sliced = None
    if run.packing and not passes_on_all_ranks(probe.packing, "rows are padded, not packed"):
        objective.set_packing(False)
    used = ["packing"] * objective.packs + ["sliced loss"] * bool(objective.sliced)
    if run.lora and run.fused_kernels and not engine.torch_autocast_enabled():
        used += _fused_lora(engine.module, probe)
    if run.fused_kernels and has_gpu_kernels(engine.device):
        used += _gpu_paths(objective, probe)
    if torch.distributed.get_rank() == 0:
        print(f"fast paths: {', '.join(used) or 'none'}", flush=True)
    return objective


def _fused_lora(model: Any, probe: "_Probe") -> Iterator[str]:
    with contextlib.ExitStack() as undo:
        fused_lora.install(layers := fused_lora.fusable_layers(model), undo)
        if layers and passes_on_all_ranks(probe.whole_model, "the adapters run as PEFT's"):
            undo.pop_all()
            yield "fused LoRA"


def _gpu_paths(objective: Objective, probe: "_Probe") -> Iterator[str]:
    """A kernel is tried alone first, since under ZeRO-3 the model must run on all ranks or none."""
    otherwise = "attention runs row by row"
    if (
        objective.packs
        and objective.own_attention != "eager"
        and passes_on_all_ranks(probe.varlen, otherwise)
    ):
        objective.in_one_kernel = True
        if passes_on_all_ranks(probe.whole_model, otherwise):
            yield "varlen attention"
        else:
            objective.in_one_kernel = False
    if objective.sliced and passes_on_all_ranks(
        probe.liger_loss, "the loss runs without Liger's kernel"
    ):
        objective.sliced = dataclasses.replace(objective.sliced, kernel=losses.liger_kernel)
        yield "Liger's loss"
    otherwise = "the layers run without Liger's kernels"
    with contextlib.ExitStack() as undo:
        install = functools.partial(liger.install, objective.model, probe.random, undo)
        if passes_on_all_ranks(install, otherwise) and passes_on_all_ranks(
            probe.whole_model, otherwise
        ):
            undo.pop_all()
            yield "Liger's layers"


class _Probe:
    """Each check raises if its path is unfit. The first two leave their path turned on."""

    def __init__(self, engine: Any, objective: Objective, sequence_length: int) -> None:
        self._engine, self._objective, self._sequence_length = engine, objective, sequence_length
        self._config, self._dtype = objective.text_config, objective.dtype
        self._generator = torch.Generator().manual_seed(0)
        # Two of these fit even a model with a table of `sequence_length` positions.
        length = max(2, min(_PROBE_TOKENS, sequence_length // 2))
        ids = np.random.default_rng(0).integers(self._config.vocab_size, size=length)
        self._row = Row(ids.astype(np.int32), np.ones(length, np.bool_))
        self._size: torch.Tensor | None = None
        self._plain = self._logits([self._row])

    def require_causal(self) -> None:
        """Other tokens in a row's second half must not change the logits of its first."""
        ids, half = self._row.ids.copy(), len(self._row.ids) // 2
        ids[half:] = (ids[half:] + 1) % self._config.vocab_size
        logits, plain = self._logits([Row(ids, self._row.learned)])[:half], self._plain[:half]
        if (logits + plain).isfinite().all() and not is_close(logits, plain, self._dtype):
            raise sees_ahead(self._config.model_type)

    def sliced_loss(self) -> None:
        objective = self._objective
        objective.require_plain_head()
        objective.sliced = losses.SlicedLoss(getattr(self._config, "final_logit_softcapping", None))
        self._expect(self._logits([self._row]), "the model does more to its logits than cap them")

    def packing(self) -> None:
        objective = self._objective
        if not objective.model.is_backend_compatible():
            raise UnfitError("the model's attention cannot be replaced")
        objective.set_packing(True)
        length = len(self._row.ids)

        # However little of the first row reaches the second, NaN shows it.
        def poison(_module: object, _inputs: object, output: torch.Tensor) -> torch.Tensor:
            return output.index_fill(1, torch.arange(length, device=output.device), torch.nan)

        first = Row(self._row.ids, np.zeros(length, np.bool_))
        with objective.model.get_input_embeddings().register_forward_hook(poison):
            logits = self._logits([first, self._row])
        self._expect(logits, "in this model a row's results depend on the row before it")
        objective.require_plain_masks(self._sequence_length)

    def varlen(self) -> None:
        lengths = (37, 1, 150)
        bounds = torch.tensor([0, 37, 38, 188], dtype=torch.int32, device=self._engine.device)

        def attend(kind: attention.Kind, in_one_kernel: bool, *tensors: torch.Tensor) -> Any:
            layer = types.SimpleNamespace(num_key_value_groups=kind.heads // kind.kv_heads)
            documents = attention.Documents(lengths, bounds, in_one_kernel=in_one_kernel)
            query, key, value = (tensor.transpose(1, 2) for tensor in tensors)
            options = {"scaling": 0.1, "sliding_window": kind.window and 5}
            return attention.attend(layer, query, key, value, None, documents, **options)[0]

        for kind in self._objective.attention_kinds:
            inputs = [
                self.random(1, sum(lengths), kind.heads, kind.head_size),
                self.random(1, sum(lengths), kind.kv_heads, kind.head_size),
                self.random(1, sum(lengths), kind.kv_heads, kind.value_size),
            ]
            fast, plain = (functools.partial(attend, kind, way) for way in (True, False))
            if not agree(fast, plain, inputs):
                raise UnfitError("PyTorch's varlen kernel gives other results")

    def liger_loss(self) -> None:
        plain, vocabulary = self._objective.sliced, self._objective.head.out_features
        assert plain
        fast = dataclasses.replace(plain, kernel=losses.liger_kernel)
        targets = torch.tensor([0, vocabulary // 2, vocabulary - 1], device=self._engine.device)
        ways = (functools.partial(way, bias=None, targets=targets) for way in (fast, plain))
        if not agree(next(ways), next(ways), [self.random(3, 16), self.random(vocabulary, 16)]):
            raise UnfitError("it gives other results")

    def whole_model(self) -> None:
        self._expect(self._logits([self._row]), "the model's results would change")

    def random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator).to(self._engine.device, self._dtype)

    def _expect(self, logits: torch.Tensor, otherwise: str) -> None:
        if not self._plain.isfinite().all():
            raise UnfitError("the model's own results are not numbers")
        if not is_close(logits, self._plain, self._dtype):
            raise UnfitError(otherwise)

    def _logits(self, rows: list[Row]) -> torch.Tensor:
        def enlarge(_module: object, _inputs: object, output: torch.Tensor) -> torch.Tensor:
            # By the plain path's factor, or what a model does before its head would not show.
            if self._size is None:
                self._size = output.float().square().mean().sqrt().clamp(min=1e-6)
            return (output / self._size * _PROBE_LOGIT_SIZE).to(output.dtype)

        batch = lay_out(rows, self._objective.packs).to(self._engine.device)
        with evaluating(self._engine), self._objective.head.register_forward_hook(enlarge):
            logits: torch.Tensor = self._engine(batch, as_logits=True)
        return logits
