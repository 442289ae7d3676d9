"""One forward and backward pass of a hollow model, with every storage counted while it lives."""

import contextlib
import functools
import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from zerolab.models.shapes import RowBytes
from zerolab.training.data.token_files import Row
from zerolab.training.engine.batching import lay_out
from zerolab.training.engine.objective import Objective
from zerolab.training.patches.hollow_tensors import Watched, storage_of

_OUTSIDE = ""


@dataclass(frozen=True)
class Pass:
    row: RowBytes
    calls: tuple[int, ...]
    """How often a layer of each kind runs."""
    operations: Counter[str]
    after_decoder: set[str]
    """What the model does between its last layer and its logits."""


class _Ledger:
    """The bytes that are alive, by the layer that made them. Weights' gradients are left out."""

    def __init__(self, model: Any) -> None:
        self.owner, self.is_backward = _OUTSIDE, False
        self.alive: Counter[str] = Counter()
        self.total_bytes = self.peak_bytes = 0
        self.operations: Counter[str] = Counter()
        self.recent: set[str] = set()
        trained = [tuple(p.shape) for p in model.parameters() if p.requires_grad]
        self._gradients = {tuple(sorted(shape)) for shape in trained}
        self._known = weakref.WeakSet(map(storage_of, (*model.parameters(), *model.buffers())))

    def seen(self, name: str, args: Any, results: list[torch.Tensor]) -> None:
        self.operations[name] += 1
        if not (name in ("mul", "div") and not torch.is_tensor(args[1]) and args[1] == 1):
            self.recent.add(name)
        for tensor in results:
            if (storage := storage_of(tensor)) in self._known:
                continue
            self._known.add(storage)
            if not (self.is_backward and tuple(sorted(tensor.shape)) in self._gradients):
                self._add(self.owner, storage.nbytes())
                weakref.finalize(storage, self._add, self.owner, -storage.nbytes())

    def _add(self, owner: str, size_bytes: int) -> None:
        self.alive[owner] += size_bytes
        self.total_bytes += size_bytes
        self.peak_bytes = max(self.peak_bytes, self.total_bytes)


class _Layers:
    """Hooks that follow the pass into and out of each layer that runs."""

    def __init__(self, ledger: _Ledger) -> None:
        self._ledger = ledger
        self.calls: Counter[str] = Counter()
        self.input_bytes = 0
        self.working: Counter[str] = Counter()
        self._going_back: tuple[str, int] | None = None

    def enter(self, name: str, _layer: object, args: Any, kwargs: Any) -> None:
        ledger = self._ledger
        hidden = args[0] if args else kwargs["hidden_states"]
        self.input_bytes = max(self.input_bytes, hidden.nbytes)
        ledger.owner, ledger.peak_bytes = name, ledger.total_bytes

    def leave(self, name: str, _layer: object, _inputs: object, output: Any) -> None:
        ledger = self._ledger
        self.working[name] = max(self.working[name], ledger.peak_bytes - ledger.total_bytes)
        ledger.owner = _OUTSIDE
        hidden = output if torch.is_tensor(output) else output[0]
        if hidden.requires_grad:
            hidden.register_hook(functools.partial(self._enter_backward, name))

    def count(self, name: str, *_: object) -> None:
        self.calls[name] += 1

    def _enter_backward(self, name: str, gradient: torch.Tensor) -> None:
        self.leave_backward()
        self._going_back = name, self._ledger.total_bytes - gradient.nbytes
        self._ledger.peak_bytes = self._ledger.total_bytes

    def leave_backward(self) -> None:
        if self._going_back:
            name, start_bytes = self._going_back
            self.working[name] = max(self.working[name], self._ledger.peak_bytes - start_bytes)


def trace_pass(objective: Objective, kinds: dict[str, list[str]], length: int) -> Pass:
    model = objective.model
    # Packed rows' outputs are joined, which a second row of one token brings about.
    lengths = (length, 1) if objective.packs else (length,)
    rows = [Row(np.ones(each, np.int32), np.ones(each, np.bool_)) for each in lengths]
    inputs = objective.inputs(lay_out(rows, objective.packs))
    layers = _Layers(ledger := _Ledger(model))
    with contextlib.ExitStack() as hooks, Watched(ledger.seen):
        for first, names in kinds.items():
            layer = model.get_submodule(first)
            enter, leave = (functools.partial(way, first) for way in (layers.enter, layers.leave))
            hooks.enter_context(layer.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(layer.register_forward_hook(leave))
            for name in names:
                count = functools.partial(layers.count, name)
                hooks.enter_context(model.get_submodule(name).register_forward_pre_hook(count))
        decoder = model.get_decoder()  # in ModernBERT, that is the head
        for part in {model.base_model, getattr(decoder, "base_model", model)} - {model}:
            hooks.enter_context(part.register_forward_hook(lambda *_: ledger.recent.clear()))
        if objective.sliced:
            output = model.base_model(**inputs)[0]
        else:
            output = objective.plain_forward(**inputs).logits
        after_decoder, loss = set(ledger.recent), output.sum()
        del output
        kept, ledger.is_backward = Counter(ledger.alive), True
        loss.backward()
        layers.leave_backward()
    model.zero_grad()
    row = RowBytes(
        length=length,
        outside=kept[_OUTSIDE],
        layer_input=layers.input_bytes,
        kept=tuple(kept[name] // max(1, layers.calls[name]) for name in kinds),
        working=tuple(layers.working[name] for name in kinds),
    )
    calls = tuple(sum(layers.calls[name] for name in names) for names in kinds.values())
    return Pass(row, calls, ledger.operations, after_decoder)
