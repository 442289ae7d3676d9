"""One request's sampling settings, applied to its own row of a batch's scores."""

from dataclasses import dataclass, field

import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from zerolab.training.serve.protocol import Sampling

_GREEDY_BELOW = 1e-5


@dataclass(eq=False)
class Sampler:
    settings: Sampling
    _random: torch.Generator | None = field(default=None, init=False)

    def apply(self, scores: torch.Tensor, generated: list[int]) -> None:
        """Changes the row so that its largest score is the next token's."""
        settings, device = self.settings, scores.device
        if bias := settings.logit_bias:
            scores[list(bias)] += torch.tensor(list(bias.values()), device=device)
        if generated and (settings.frequency_penalty or settings.presence_penalty):
            tokens, counts = torch.tensor(generated, device=device).unique(return_counts=True)
            scores[tokens] -= counts * settings.frequency_penalty + settings.presence_penalty
        if settings.temperature < _GREEDY_BELOW:
            return
        row = scores[None] / settings.temperature
        if settings.top_k > 0:
            row = TopKLogitsWarper(settings.top_k)(None, row)
        if settings.top_p < 1:
            row = TopPLogitsWarper(settings.top_p)(None, row)
        # The largest of these is a draw from the softmax. Unlike multinomial, it cannot raise,
        # which would end the whole batch.
        noise = torch.empty_like(scores).exponential_(generator=self._generator(device))
        scores.copy_(row[0].softmax(0) / noise.clamp_(min=torch.finfo(noise.dtype).tiny))

    def _generator(self, device: torch.device) -> torch.Generator:
        if self._random is None:
            self._random = torch.Generator(device)
            if self.settings.seed is None:
                self._random.seed()
            else:
                self._random.manual_seed(self.settings.seed % 2**64)
        return self._random
