"""Takes prompts through the gate and a model's batch, and keeps the figures of that."""

import asyncio
import contextlib
import gc
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass

from zerolab.training.contract.serving import Serving
from zerolab.training.serve.gate import Gate
from zerolab.training.serve.metrics import Metrics
from zerolab.training.serve.protocol import DONE, AnyRequest, Request, event
from zerolab.training.serve.served_model import ServedModel, served_models
from zerolab.training.serve.transformers_engine.batching import Generator, start_generator
from zerolab.training.serve.transformers_engine.loading import load
from zerolab.training.serve.transformers_engine.replies import Reply, usage
from zerolab.training.serve.transformers_engine.text import Answer, Prompt, Prompter


@dataclass(frozen=True)
class Piece:
    index: int
    """Of its choice."""
    text: str
    finish_reason: str | None = None
    tokens: int = 0
    """Of the whole answer, with its last piece."""


@dataclass(frozen=True)
class Loaded:
    served: ServedModel
    prompter: Prompter
    generator: Generator


class TransformersEngine:
    """Each name has a copy of the model, since one batch cannot mix adapters."""

    def __init__(self, models: dict[str, Loaded], gate: Gate, metrics: Metrics) -> None:
        self.models, self._gate, self._metrics = models, gate, metrics

    def is_running(self) -> bool:
        return all(model.generator.is_running() for model in self.models.values())

    async def update_metrics(self) -> None:
        """They are counted at each token."""

    async def answer(self, request: AnyRequest) -> AsyncGenerator[bytes, None]:
        model, reply = self.models[request.model], Reply(request)
        model.served.check(request)
        prompts = await asyncio.to_thread(model.prompter.prompts, request)
        texts: dict[int, list[str]] = {}
        choices, written = [], 0
        async with contextlib.aclosing(self._pieces(request, prompts)) as pieces:
            async for piece in pieces:
                written += piece.tokens
                if request.stream:
                    choice = reply.choice(piece.index, piece.text, piece.finish_reason)
                    yield event(reply.body([choice]))
                    continue
                texts.setdefault(piece.index, []).append(piece.text)
                if piece.finish_reason:
                    text = "".join(texts[piece.index])
                    choices.append(reply.choice(piece.index, text, piece.finish_reason))
        counts = usage(sum(len(prompt.tokens) for prompt in prompts), written)
        if not request.stream:
            choices.sort(key=lambda choice: choice["index"])
            yield json.dumps(reply.body(choices, counts)).encode()
        else:
            last = event(reply.body([], counts)) if request.stream_options.include_usage else b""
            yield last + DONE

    async def _pieces(self, request: Request, prompts: list[Prompt]) -> AsyncGenerator[Piece, None]:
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
        model, metrics, arrived = self.models[request.model], self._metrics, time.monotonic()
        if request.seed is not None:  # or a prompt's choices would all be the same
            request = request.model_copy(update={"seed": request.seed + index % request.n})
        answer = Answer(model.served.tokenizer, prompt, request.stop)
        count, ended, last = 0, False, 0.0
        tokens = model.generator.generate(prompt.tokens, prompt.most, request)
        place = self._gate.place(request.priority, len(prompt.tokens) + prompt.most)
        async with place, contextlib.aclosing(tokens):
            metrics.queue_s.observe(time.monotonic() - arrived)
            metrics.tokens.labels("prompt").inc(len(prompt.tokens))
            async for token in tokens:
                now = time.monotonic()
                if count:
                    metrics.token_s.observe(now - last)
                    self._gate.observe(now - last)
                else:
                    metrics.first_token_s.observe(now - arrived)
                metrics.tokens.labels("completion").inc()
                count, last, ended = count + 1, now, token in model.generator.ends
                if not ended and (text := answer.add(token)):
                    out.put_nowait(Piece(index, text))
                if answer.stopped:
                    break
        metrics.answer_s.observe(time.monotonic() - arrived)
        rest = answer.rest()
        out.put_nowait(Piece(index, rest, "stop" if ended or answer.stopped else "length", count))


@contextlib.asynccontextmanager
async def open_engine(
    settings: Serving, gpus: int, gate: Gate, metrics: Metrics
) -> AsyncIterator[TransformersEngine]:
    gc.collect()  # the weights of an engine that has stopped
    models = {}
    with contextlib.ExitStack() as running:
        for name, served in (await asyncio.to_thread(served_models, settings)).items():
            model = await asyncio.to_thread(load, settings, served, "cuda" if gpus else "cpu")
            vocabulary = model.get_input_embeddings().num_embeddings
            ends = [token for token in served.stop_tokens if token < vocabulary]
            generator = await start_generator(model, settings, ends)
            running.callback(generator.stop)
            prompter = Prompter(served.tokenizer, vocabulary, settings.context)
            models[name] = Loaded(served, prompter, generator)
        gate.calibrate(generator.alone_s)
        yield TransformersEngine(models, gate, metrics)
