"""When the held-out loss is taken, and what follows from it: a checkpoint, or the run's end."""

import math

from zerolab.training.contract.checkpoint_files import best_step
from zerolab.training.contract.jobs import Train

_EVALUATIONS = 10


class Selection:
    def __init__(self, run: Train, steps: int, losses: dict[int, float]) -> None:
        """`losses` are those taken so far, by step."""
        self._run, self._steps = run, steps
        self._every = run.eval_steps or min(run.checkpoint_steps, math.ceil(steps / _EVALUATIONS))
        self._losses = {step: loss for step, loss in losses.items() if step}

    def is_due(self, step: int) -> bool:
        return step % self._every == 0 or step == self._steps

    def add(self, step: int, loss: float) -> None:
        self._losses[step] = loss if math.isfinite(loss) else math.inf

    def wants_checkpoint(self, step: int) -> bool:
        return self.is_exhausted or (self._run.keep_best and step == self._best)

    @property
    def is_exhausted(self) -> bool:
        """Whether `early_stopping` ends the run."""
        best = self._best
        worse = sum(step > best for step in self._losses)
        return worse >= (self._run.early_stopping or math.inf)

    @property
    def _best(self) -> int:
        return best_step(self._losses, self._losses) or 0
