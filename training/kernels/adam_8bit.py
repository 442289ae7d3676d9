"""AdamW whose two averages take a byte each, by bitsandbytes' blockwise kernel.

bitsandbytes' own optimizer gives its kernel a whole tensor, whose size must fit 31 bits. ZeRO makes
one tensor of a rank's whole partition, so this one goes through it in pieces.
"""

from collections.abc import Iterable
from typing import Any

import torch

_BLOCK = 256
_PIECE = 2**24


class AdamW8bit(torch.optim.Optimizer):
    def __init__(
        self,
        params: Iterable[torch.Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        from bitsandbytes.functional import create_dynamic_map

        rates = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, rates)
        self._codes = create_dynamic_map(signed=True), create_dynamic_map(signed=False)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in (p for p in group["params"] if p.grad is not None):
                self._update(weight, group)

    def _update(self, weight: Any, group: dict[str, Any]) -> None:
        from bitsandbytes.functional import optimizer_update_8bit_blockwise

        state, count = self.state[weight], weight.numel()
        if not state:
            blocks = -(-count // _BLOCK)
            # Four bytes to a float, since loading casts all state to the weights' type.
            averages = weight.new_zeros(2, blocks * _BLOCK // 4, dtype=torch.float32)
            state.update(step=0, averages=averages, scales=averages.new_zeros(2, blocks))
        state["step"] += 1
        self._codes = tuple(code.to(weight.device) for code in self._codes)
        averages = state["averages"].view(torch.uint8)[:, :count]
        flat, gradient = weight.view(-1), weight.grad.contiguous().view(-1)
        for start in range(0, count, _PIECE):
            piece = slice(start, start + _PIECE)
            scales = state["scales"][:, start // _BLOCK : (start + _PIECE) // _BLOCK]
            optimizer_update_8bit_blockwise(
                "adam", gradient[piece], flat[piece], averages[0, piece], averages[1, piece],
                *group["betas"], 0.0, 0.0, group["eps"], state["step"], group["lr"],
                *self._codes, scales[0], scales[1], group["weight_decay"],
            )  # fmt: skip
