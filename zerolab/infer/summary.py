"""What a run of prompts came to."""

import math
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from zerolab.errors import ZerolabError
from zerolab.infer.results import Result


@dataclass(frozen=True)
class Prices:
    """For a million tokens, in the user's currency."""

    prompt: Decimal
    completion: Decimal

    def of(self, result: Result) -> Decimal:
        read, written = result.paid_prompt_tokens, result.paid_completion_tokens
        return (read * self.prompt + written * self.completion) / 1_000_000


@dataclass(frozen=True)
class Summary:
    """Counts cover every result, also those that an earlier run left in the file."""

    results: list[Result] = field(repr=False)
    """In the prompts' order."""
    requests: int
    failed: int
    reused: int
    unsent: int
    prompt_tokens: int
    completion_tokens: int
    """Like `prompt_tokens` and `cost`, with those of the replies that failed."""
    without_usage: int
    """Replies whose tokens the endpoint did not count, which the cost therefore lacks."""
    cost: float | None
    """None without prices."""
    latency_s: dict[str, float]
    stopped: ZerolabError | None
    """Why some were not sent."""

    @property
    def ok(self) -> bool:
        return not (self.failed or self.unsent)

    def as_json(self) -> dict[str, Any]:
        counts = {key: value for key, value in vars(self).items() if key != "results"}
        return {"ok": self.ok, **counts, "stopped": self.stopped and self.stopped.message}


def summarise(
    results: list[Result],
    prompts: int,
    reused: int,
    prices: Prices | None,
    stopped: ZerolabError | None,
) -> Summary:
    answers = [result for result in results if result.is_answer]
    seconds = sorted(result.seconds or 0 for result in answers)
    ranks = {f"p{percent}": math.ceil(len(seconds) * percent / 100) for percent in (50, 90, 99)}
    return Summary(
        results=results,
        requests=len(results),
        failed=len(results) - len(answers),
        reused=reused,
        unsent=prompts - len(results),
        prompt_tokens=sum(result.paid_prompt_tokens for result in results),
        completion_tokens=sum(result.paid_completion_tokens for result in results),
        without_usage=sum(result.lacks_usage for result in results),
        cost=float(sum(map(prices.of, results))) if prices else None,
        latency_s={name: seconds[rank - 1] for name, rank in ranks.items() if rank},
        stopped=stopped,
    )
