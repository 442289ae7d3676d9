"""Runs many prompts through an endpoint, so that no answer is lost or paid for twice."""

import asyncio
import contextlib
import itertools
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

from zerolab.errors import UsageError, ZerolabError
from zerolab.infer.budget import Budget
from zerolab.infer.endpoint import Endpoint, api_key, base_url
from zerolab.infer.prompts import Prompt, read_prompts
from zerolab.infer.results import Result, Results, Reuse, open_results, request_ids
from zerolab.infer.summary import Prices, Summary, summarise
from zerolab.training.data.values import Record

Prompts = str | os.PathLike[str] | Iterable[str | Record]
"""A file, or the prompts themselves."""
Progress = Callable[[int, int], None]
"""Is told how many prompts have a result, and how many there are."""

MAX_CONCURRENCY = 1000
_RANGES = {
    "concurrency": (1, MAX_CONCURRENCY),
    "requests_per_minute": (0.001, math.inf),
    "timeout_s": (0.001, math.inf),
    "retries": (0, 1000),
    "max_tokens": (1, math.inf),
    **dict.fromkeys(("temperature", "price_in", "price_out", "budget"), (0, math.inf)),
}
_OUR_KEYS = ("model", "messages", "prompt", "stream", "n")


@dataclass(frozen=True)
class Client:
    url: str
    model: str
    _: KW_ONLY
    api_key: str | None = field(default=None, repr=False)
    """Default: OPENAI_API_KEY."""
    concurrency: int = 8
    requests_per_minute: float | None = None
    """Retries count too."""
    timeout_s: float = 300
    retries: int = 10
    price_in: float | None = None
    """Like `price_out`, for a million tokens."""
    price_out: float | None = None
    budget: float | None = None
    """For all the replies in the file, earlier runs' included."""
    max_tokens: int | None = None
    temperature: float | None = None
    system: str | None = None
    """For the prompts that have no system message of their own."""
    completions: bool = False
    """Whether to use /completions, in place of /chat/completions."""
    extra: Mapping[str, Any] = field(default_factory=dict)
    """More keys for each request's body."""

    def __post_init__(self) -> None:
        base_url(self.url)
        for name, (least, most) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not (math.isfinite(value) and least <= value <= most):
                option = f"--{name.removesuffix('_s').replace('_', '-')}"
                bound = f"from {least} to {most}" if most < math.inf else f"of at least {least}"
                raise UsageError(f"{option} is {value}", f"use a number {bound}")
        if self.budget is not None and None in (self.price_in, self.price_out):
            raise UsageError("--budget needs prices", "give --price-in and --price-out too")
        if ours := [key for key in _OUR_KEYS if key in self.extra]:
            raise UsageError(f"--extra may not set {ours[0]}", "remove that key")
        for name in ("url", "model", "system", "extra"):
            try:
                json.dumps(getattr(self, name), ensure_ascii=False, default=dict).encode()
            except UnicodeEncodeError:
                raise UsageError(f"--{name} is not UTF-8 text", "give it as UTF-8") from None

    def run(
        self,
        prompts: Prompts,
        out: str | os.PathLike[str] | None = None,
        *,
        force: bool = False,
        same_endpoint: bool = False,
        progress: Progress | None = None,
    ) -> Summary:
        """Sends those that `out` has no answer to.

        `force` drops its answers to other requests, and those from other URLs, unless
        `same_endpoint` says that those were this endpoint's.
        """
        return asyncio.run(
            self.run_async(
                prompts, out, force=force, same_endpoint=same_endpoint, progress=progress
            )
        )

    async def run_async(
        self,
        prompts: Prompts,
        out: str | os.PathLike[str] | None = None,
        *,
        force: bool = False,
        same_endpoint: bool = False,
        progress: Progress | None = None,
    ) -> Summary:
        """`run`, for where an event loop is running already, as in a notebook."""
        read = read_prompts(Path(prompts) if isinstance(prompts, str | os.PathLike) else prompts)
        bodies, key = list(map(self._body, read)), api_key(self.api_key)
        ids, stopped = request_ids(bodies), None
        file = Path(out) if out else None
        reuse = Reuse(base_url(self.url), same_endpoint, force)
        with open_results(file, ids, [prompt.row for prompt in read], reuse) as results:
            reused = sum(map(results.answers, ids))
            done = itertools.count(reused)

            def report() -> None:
                if progress:
                    progress(next(done), len(ids))

            missing = (
                (Result(index=index, input=prompt.row, url=reuse.url, request=request), body)
                for index, (prompt, body, request) in enumerate(zip(read, bodies, ids, strict=True))
                if not results.answers(request)
            )
            report()
            try:
                await self._send(key, missing, results, report)
            except* ZerolabError as errors:
                stopped = next(e for e in errors.exceptions if isinstance(e, ZerolabError))
        return summarise(results.in_order(), len(ids), reused, self._prices(), stopped)

    def _prices(self) -> Prices | None:
        given = (self.price_in, self.price_out)
        return None if given == (None, None) else Prices(*(Decimal(str(p or 0)) for p in given))

    def _body(self, prompt: Prompt) -> dict[str, Any]:
        messages = prompt.messages
        if self.system and messages[0]["role"] not in ("system", "developer"):
            messages = [{"role": "system", "content": self.system}, *messages]
        content: dict[str, Any] = {"messages": messages}
        if self.completions:
            if len(messages) > 1:
                raise UsageError(
                    f"--completions sends one text, and {prompt.place} has several messages",
                    "leave out --completions, or the system message",
                )
            content = {"prompt": messages[0].get("content")}
        settings = {"max_tokens": self.max_tokens, "temperature": self.temperature}
        given = {key: value for key, value in settings.items() if value is not None}
        return {"model": self.model, **content, **given, **self.extra}

    async def _send(
        self,
        key: str,
        missing: Iterator[tuple[Result, dict[str, Any]]],
        results: Results,
        report: Callable[[], None],
    ) -> None:
        endpoint = Endpoint(
            base_url(self.url), key, self.timeout_s, self.retries, self.requests_per_minute
        )
        budget = None
        if self.budget is not None and (prices := self._prices()):
            budget = Budget(Decimal(str(self.budget)), prices)
            for earlier in results.by_request.values():
                budget.count(earlier)

        async def work() -> None:
            for blank, body in missing:
                async with budget.request() if budget else contextlib.nullcontext():
                    result = blank.model_copy(update=await endpoint.ask(body))
                    results.add(result)
                    if budget:
                        budget.count(result)
                report()

        async with endpoint.openai, asyncio.TaskGroup() as workers:
            for _ in range(self.concurrency):
                workers.create_task(work())
