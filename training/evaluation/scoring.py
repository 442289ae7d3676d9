"""One model's loss on held-out rows, and its greedy answers to their prompts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers

from zerolab.training.contract.evaluation import ANSWERED_AT_ONCE
from zerolab.training.data.groups import Group
from zerolab.training.data.token_files import Row
from zerolab.training.model.architecture import position_limit

# An answer may run to twice the expected one's tokens, and this many more.
_SPARE_TOKENS = 32
_CONTINUED_TOKENS = 64


@dataclass(frozen=True)
class Question:
    prompt: list[int]
    expected: list[int]
    is_text: bool
    """Then it is only the start of a text, with no right answer."""


def question_in(row: Row, may_be_text: bool) -> Question:
    """A conversation's is its last."""
    ids = row.ids.tolist()
    if may_be_text and row.learned[1:].all():
        half = max(1, len(ids) // 2)
        return Question(ids[:half], ids[half : half + _CONTINUED_TOKENS], is_text=True)
    end = int(np.flatnonzero(row.learned)[-1]) + 1
    start = int(np.flatnonzero(~row.learned[:end])[-1]) + 1
    return Question(ids[:start], ids[start:end], is_text=False)


@torch.no_grad()
def losses(model: Any, groups: Sequence[Group]) -> tuple[float | None, float | None]:
    """The mean loss of the wanted answers, and the share of pairs that are ranked right."""
    total, tokens, ranked = 0.0, 0, []
    for group in groups:
        if (first := group.rows[0]).is_rejected:
            continue
        each = [_token_losses(model, row) for row in group.rows]
        total, tokens = total + each[0].sum().item(), tokens + int(first.learned.sum())
        ranked += [bool(each[0].mean() < other.mean()) for other in each[1:]]
    return total / tokens if tokens else None, float(np.mean(ranked)) if ranked else None


def _token_losses(model: Any, row: Row) -> torch.Tensor:
    ids = torch.tensor(row.ids, dtype=torch.int64, device=model.device)
    places = torch.from_numpy(np.flatnonzero(row.learned))
    logits = model(input_ids=ids[None], use_cache=False).logits[0, places - 1].float()
    return torch.nn.functional.cross_entropy(
        logits, ids[places].to(logits.device), reduction="none"
    )


def answers(model: Any, questions: Sequence[Question], stops: list[int]) -> Iterator[list[int]]:
    # In place of the model's own, which may sample or penalise repeats.
    model.generation_config = transformers.GenerationConfig(
        eos_token_id=stops or None, pad_token_id=stops[0] if stops else 0
    )
    for start in range(0, len(questions), ANSWERED_AT_ONCE):
        yield from _answered(model, questions[start : start + ANSWERED_AT_ONCE], stops)


def _answered(model: Any, questions: Sequence[Question], stops: list[int]) -> list[list[int]]:
    limit = position_limit(model.config) or np.inf
    width = max(len(question.prompt) for question in questions)
    budgets = [
        len(q.expected) * (2 - q.is_text) + _SPARE_TOKENS * (not q.is_text) for q in questions
    ]
    if width + max(budgets) > limit and questions[1:]:
        return [answer for question in questions for answer in _answered(model, [question], stops)]
    padded = [[-1] * (width - len(question.prompt)) + question.prompt for question in questions]
    ids = torch.tensor(padded, device=model.device)
    generated = model.generate(
        input_ids=ids.clamp(min=0),
        attention_mask=(ids >= 0).long(),
        max_new_tokens=int(max(1, min(max(budgets), limit - width))),
    )
    found = (
        row[width : width + most] for row, most in zip(generated.tolist(), budgets, strict=True)
    )
    return [until_stop(answer, stops) for answer in found]


def until_stop(ids: list[int], stops: list[int]) -> list[int]:
    return ids[: next((at for at, token in enumerate(ids) if token in stops), len(ids))]
