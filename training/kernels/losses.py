"""The output head and the cross-entropy in one, computed on a slice of the positions at a time.

Each slice's gradients are worked out while its logits exist, so nothing is computed twice.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

# The planner's memory model has the same two figures.
GPU_SLICE_LOGITS = 2**26
CPU_SLICE_LOGITS = 2**24

# Takes logits, targets and the cap. Returns each one's loss, and leaves the gradient in the logits.
Kernel = Callable[[torch.Tensor, torch.Tensor, float | None], torch.Tensor]


def plain_kernel(logits: torch.Tensor, targets: torch.Tensor, cap: float | None) -> torch.Tensor:
    work, targets = logits.float(), targets[:, None]
    if cap:
        slope = work.div_(cap).tanh_().square().neg_().add_(1)
        work.mul_(cap)
    picked = work.sub_(work.amax(1, keepdim=True)).gather(1, targets)
    total = work.exp_().sum(1, keepdim=True)
    work.div_(total).scatter_add_(1, targets, torch.full_like(total, -1))
    logits.copy_(work.mul_(slope) if cap else work)
    return (total.log() - picked)[:, 0]


def liger_kernel(logits: torch.Tensor, targets: torch.Tensor, cap: float | None) -> torch.Tensor:
    """Launched from here, since Liger's own functions wait for the GPU to count the targets."""
    from liger_kernel.ops.cross_entropy import liger_cross_entropy_kernel

    count, vocabulary = logits.shape
    losses = logits.new_zeros(count, dtype=torch.float32)
    liger_cross_entropy_kernel[(count,)](
        X_ptr=logits, X_stride=logits.stride(0), Y_ptr=targets, Y_stride=1, weight_ptr=None,
        loss_ptr=losses, z_loss_ptr=None, loss_stride=1,
        token_accuracy_ptr=None, token_accuracy_stride=0,
        predicted_tokens_ptr=None, predicted_tokens_stride=0,
        # A sum uses neither count, and Triton would compile again for some of their values.
        n_cols=vocabulary, n_non_ignore=2, sum_non_ignore_weight=2, weight_sum=0.0,
        ignore_index=-100, lse_square_scale=0.0, label_smoothing=0.0, reduction="sum", softcap=cap,
        RETURN_Z_LOSS=False, RETURN_TOKEN_ACCURACY=False, RETURN_PREDICTED_TOKENS=False,
        HAS_WEIGHT=False, HAS_SOFTCAPPING=bool(cap), HAS_GRADIENTS=True,
        BLOCK_SIZE=min(2**15, 1 << (vocabulary - 1).bit_length()), num_warps=32,
    )  # fmt: skip
    return losses


@dataclass(frozen=True)
class AddedLogits:
    """What is added to a few tokens' logits, at each position."""

    tokens: torch.Tensor
    values: torch.Tensor


@dataclass(frozen=True)
class SlicedLoss:
    cap: float | None = None
    kernel: Kernel = plain_kernel

    def __call__(
        self,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        scale: float = 1.0,
        added: AddedLogits | None = None,
    ) -> torch.Tensor:
        """Summed over `targets`. `scale` is about what the backward pass will multiply it by.

        Gradients are kept at that scale. In fp16, their plain sum could overflow however far the
        loss scale were lowered.
        """
        tokens, values = (added.tokens, added.values) if added else (None, None)
        wanted = _wanted(hidden, weight, bias, values)
        apply: Callable[..., torch.Tensor] = _Sliced.apply
        return apply(hidden, weight, bias, values, tokens, targets, scale, wanted, self)

    def each(
        self,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        added: AddedLogits | None = None,
    ) -> torch.Tensor:
        """The loss of each target."""
        tokens, values = (added.tokens, added.values) if added else (None, None)
        wanted = _wanted(hidden, weight, bias, values)
        apply: Callable[..., torch.Tensor] = _SlicedEach.apply
        return apply(hidden, weight, bias, values, tokens, targets, wanted, self)

    def slices(
        self, hidden: Any, weight: Any, bias: Any, added: Any, added_tokens: Any, targets: Any
    ) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
        """Each slice's place, its losses, and their gradient by its logits."""
        size = self.slice_rows(weight)
        room = hidden.new_empty(min(size, len(hidden)), len(weight))
        for start in range(0, len(hidden), size):
            part = slice(start, start + size)
            logits = torch.mm(hidden[part], weight.T, out=room[: len(targets[part])])
            if bias is not None:
                logits += bias
            if added is not None:
                logits.index_add_(1, added_tokens, added[part])
            yield part, self.kernel(logits, targets[part], self.cap), logits

    def slice_rows(self, weight: torch.Tensor) -> int:
        logits = GPU_SLICE_LOGITS if weight.is_cuda else CPU_SLICE_LOGITS
        if self.kernel is not plain_kernel and weight.itemsize == 2:
            logits *= 3  # in the room of the fp32 copy that it does not make
        rows = max(1, logits // len(weight))
        return rows - rows % 64 or rows


def _wanted(*tensors: torch.Tensor | None) -> list[bool]:
    return [torch.is_grad_enabled() and each is not None and each.requires_grad for each in tensors]


class _Sliced(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: Any,
        added: Any,
        added_tokens: Any,
        targets: torch.Tensor,
        scale: float,
        wanted: list[bool],
        loss: SlicedLoss,
    ) -> torch.Tensor:
        ctx.scale = scale
        ctx.gradients = of_hidden, of_weight, of_bias, of_added = [
            torch.zeros_like(tensor) if is_wanted else None
            for tensor, is_wanted in zip((hidden, weight, bias, added), wanted, strict=True)
        ]
        total = hidden.new_zeros((), dtype=torch.float32)
        for part, losses, logits in loss.slices(hidden, weight, bias, added, added_tokens, targets):
            total += losses.sum()
            if of_hidden is not None:
                of_hidden[part].addmm_(logits, weight, alpha=scale)
            if of_weight is not None:
                of_weight.addmm_(logits.T, hidden[part], alpha=scale)
            if of_bias is not None:
                of_bias += logits.sum(0, dtype=torch.float32) * scale
            if of_added is not None:
                of_added[part] = logits.index_select(1, added_tokens) * scale
        return total

    @staticmethod
    def backward(ctx: Any, *outer: torch.Tensor) -> Any:
        # Given away, so that autograd need not copy the head's.
        gradients, ctx.gradients = ctx.gradients, None
        factor = outer[0] / ctx.scale
        return *(each if each is None else each.mul_(factor) for each in gradients), *[None] * 5


class _SlicedEach(torch.autograd.Function):
    """What each loss weighs is known only going backward. A position's own gradients can be scaled
    then. The head's are sums over the positions, so for those the logits are computed again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: Any,
        added: Any,
        added_tokens: Any,
        targets: torch.Tensor,
        wanted: list[bool],
        loss: SlicedLoss,
    ) -> torch.Tensor:
        inputs = hidden, weight, bias, added, added_tokens, targets
        ctx.loss, ctx.wanted = loss, wanted
        if wanted[1] or wanted[2]:
            ctx.save_for_backward(*inputs)
        of_hidden = torch.empty_like(hidden) if wanted[0] else None
        of_added = torch.empty_like(added) if wanted[3] else None
        ctx.gradients = of_hidden, of_added
        result = hidden.new_empty(len(hidden), dtype=torch.float32)
        for part, losses, logits in loss.slices(*inputs):
            result[part] = losses
            if of_hidden is not None:
                torch.mm(logits, weight, out=of_hidden[part])
            if of_added is not None:
                of_added[part] = logits.index_select(1, added_tokens)
        return result

    @staticmethod
    def backward(ctx: Any, *outer: torch.Tensor) -> Any:
        factors, gradients, ctx.gradients = outer[0][:, None], ctx.gradients, None
        of_hidden, of_added = (each if each is None else each.mul_(factors) for each in gradients)
        of_weight = of_bias = None
        if inputs := ctx.saved_tensors:
            hidden, weight, bias = inputs[:3]
            of_weight = torch.zeros_like(weight) if ctx.wanted[1] else None
            of_bias = torch.zeros_like(bias) if ctx.wanted[2] else None
            for part, _, logits in ctx.loss.slices(*inputs):
                if of_weight is not None:
                    of_weight.addmm_(logits.T, (hidden[part] * factors[part]).to(hidden.dtype))
                if of_bias is not None:
                    of_bias += logits.mul_(factors[part]).sum(0, dtype=torch.float32)
        return of_hidden, of_weight, of_bias, of_added, *[None] * 4
