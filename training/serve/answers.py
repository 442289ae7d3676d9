"""Takes prompts through the gate and the engine, and keeps the figures of that."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from zerolab.training.contract.serving import Serving
from zerolab.training.serve.engine import Engine
from zerolab.training.serve.gate import Gate
from zerolab.training.serve.protocol import Request
from zerolab.training.serve.text import Answer, Prompt

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


@dataclass(frozen=True)
class Piece:
    index: int
    """Of its choice."""
    text: str
    finish_reason: str | None = None
    tokens: int = 0
    """Of the whole answer, with its last piece."""


class Metrics:
    def __init__(self, gate: Gate) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        own: dict[str, Any] = {"namespace": "zerolab_serve", "registry": self.registry}
        self.requests = Counter("requests", "Requests to generate, by status.", ["status"], **own)
        self.tokens = Counter("tokens", "Tokens read and generated.", ["kind"], **own)
        self.queue_s, self.first_token_s, self.token_s, self.answer_s = (
            Histogram(f"{name}_seconds", text, buckets=_SECONDS, **own)
            for name, text in (
                ("queue", "From arrival to a place in the batch."),
                ("first_token", "From arrival to the first token."),
                ("token", "Between two tokens of one answer."),
                ("answer", "From arrival to the last token."),
            )
        )
        for name, text, read in (
            ("waiting", "Prompts in the queue.", lambda: gate.waiting),
            ("batch_size", "Prompts in the batch.", lambda: gate.running),
            ("batch_limit", "The most that the latency target allows.", lambda: gate.size.limit),
        ):
            Gauge(name, text, **own).set_function(read)


class Answerer:
    def __init__(self, engine: Engine, tokenizer: Any, settings: Serving) -> None:
        self.engine, self._tokenizer = engine, tokenizer
        self.gate = Gate(settings, engine.alone_s)
        self.metrics = Metrics(self.gate)

    async def pieces(self, request: Request, prompts: list[Prompt]) -> AsyncGenerator[Piece, None]:
        """Of all choices, as they come. Closing it cancels those that have not ended."""
        arrivals: asyncio.Queue[Piece | Exception] = asyncio.Queue()

        async def answer(index: int, prompt: Prompt) -> None:
            try:
                await self._answer(request, index, prompt, arrivals)
            except Exception as error:
                arrivals.put_nowait(error)

        choices = [prompt for prompt in prompts for _ in range(request.n)]
        tasks = [asyncio.create_task(answer(*choice)) for choice in enumerate(choices)]
        try:
            for _ in choices:
                while True:
                    if isinstance(piece := await arrivals.get(), Exception):
                        raise piece
                    yield piece
                    if piece.finish_reason:
                        break
        finally:
            for task in tasks:
                task.cancel()

    async def _answer(
        self, request: Request, index: int, prompt: Prompt, out: asyncio.Queue[Piece | Exception]
    ) -> None:
        metrics, arrived = self.metrics, time.monotonic()
        if request.seed is not None:  # or a prompt's choices would all be the same
            request = request.model_copy(update={"seed": request.seed + index % request.n})
        answer, count, ended, last = Answer(self._tokenizer, prompt, request.stop), 0, False, 0.0
        tokens = self.engine.generate(prompt.tokens, prompt.most, request)
        place = self.gate.place(request.priority, len(prompt.tokens) + prompt.most)
        async with place, contextlib.aclosing(tokens):
            metrics.queue_s.observe(time.monotonic() - arrived)
            metrics.tokens.labels("prompt").inc(len(prompt.tokens))
            async for token in tokens:
                now = time.monotonic()
                if count:
                    metrics.token_s.observe(now - last)
                    self.gate.observe(now - last)
                else:
                    metrics.first_token_s.observe(now - arrived)
                metrics.tokens.labels("completion").inc()
                count, last, ended = count + 1, now, token in self.engine.ends
                if not ended and (text := answer.add(token)):
                    out.put_nowait(Piece(index, text))
                if answer.stopped:
                    break
        metrics.answer_s.observe(time.monotonic() - arrived)
        rest = answer.rest()
        out.put_nowait(Piece(index, rest, "stop" if ended or answer.stopped else "length", count))
