"""Takes requests through the gate to vLLM, and passes its replies on unchanged."""

import asyncio
import contextlib
import json
import re
import tempfile
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import replace
from pathlib import Path

import aiohttp

from zerolab.training.contract.serving import Serving
from zerolab.training.errors import RunError
from zerolab.training.serve.gate import STEPS_JUDGED, Gate
from zerolab.training.serve.metrics import Metrics
from zerolab.training.serve.protocol import AnyRequest, ChatRequest, Json, RefusalError
from zerolab.training.serve.served_model import ServedModel, served_models
from zerolab.training.serve.vllm_engine import process
from zerolab.training.serve.vllm_engine.parsers import Parsers, parsers_for
from zerolab.training.serve.vllm_engine.requests import for_vllm

_POLL_S = 1
_TOTALS = re.compile(
    r"^vllm:(prompt_tokens_total|generation_tokens_total|inter_token_latency_seconds_(?:sum|count))"
    r"\{.*\} (\S+)$",
    re.MULTILINE,
)
_TRIAL = {"prompt": "One two three four five six", "temperature": 0, "ignore_eos": True}
_OTHER_ENGINE = "--engine transformers serves what vLLM cannot, on one card"


class VllmEngine:
    def __init__(
        self,
        child: process.Process,
        http: aiohttp.ClientSession,
        models: dict[str, tuple[ServedModel, Parsers]],
        gate: Gate,
        metrics: Metrics,
    ) -> None:
        self._child, self._http, self._models = child, http, models
        self._gate, self._metrics = gate, metrics
        self._totals: Counter[str] = Counter()
        self._reading = asyncio.Lock()

    def is_running(self) -> bool:
        return self._child.is_running()

    async def answer(self, request: AnyRequest) -> AsyncGenerator[bytes, None]:
        model, parsers = self._models[request.model]
        model.check(request)
        body, metrics, arrived = for_vllm(request, model, parsers), self._metrics, time.monotonic()
        path = "/v1/chat/completions" if isinstance(request, ChatRequest) else "/v1/completions"
        # vLLM shares out its own cache, so the gate counts only the answers.
        async with self._gate.place(request.priority, 0, request.choices):
            metrics.queue_s.observe(time.monotonic() - arrived)
            async with self._http.post(path, json=body) as reply:
                data = await (reply.content.readany() if request.stream else reply.read())
                if not reply.ok or data.startswith(b'data: {"error"'):
                    raise _refusal(data + await reply.content.read())
                if request.stream:
                    metrics.first_token_s.observe(time.monotonic() - arrived)
                    yield data
                    async for data in reply.content.iter_any():
                        yield data
        metrics.answer_s.observe(seconds := time.monotonic() - arrived)
        if not request.stream:
            timing = json.loads(data).get("metrics") or {}  # none for several choices
            if (generating_ms := timing.get("generation_time_ms")) is not None:
                metrics.first_token_s.observe(seconds - generating_ms / 1000)
            yield data

    async def _read_totals(self) -> Counter[str]:
        """Returns by how much each has grown."""
        async with self._reading, self._http.get("/metrics") as reply:
            before, self._totals = self._totals, Counter()
            for name, value in _TOTALS.findall(await reply.text()):
                self._totals[name] += float(value)  # type: ignore[assignment]
            return self._totals - before

    async def update_metrics(self) -> None:
        """From vLLM's own, since a reply that is not streamed shows no single token."""
        with contextlib.suppress(aiohttp.ClientError):  # it has just ended
            grown = await self._read_totals()
            self._metrics.tokens.labels("prompt").inc(grown["prompt_tokens_total"])
            self._metrics.tokens.labels("completion").inc(grown["generation_tokens_total"])
            count = int(grown["inter_token_latency_seconds_count"])
            for index in range(count):
                gap_s = grown["inter_token_latency_seconds_sum"] / count
                self._metrics.token_s.observe(gap_s)
                if index < STEPS_JUDGED * self._gate.running:
                    self._gate.observe(gap_s)

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_POLL_S)
            if self._gate.running:
                await self.update_metrics()

    async def warm_up(self, base: str) -> float:
        """Waits until it answers. Returns the time between two tokens of one request by itself."""
        while not await self._is_healthy():
            if not self.is_running():
                raise RunError(f"vLLM: {await self._child.why_ended()}; {_OTHER_ENGINE}")
            await asyncio.sleep(0.5)
        plain = await self._trial(base)
        for name, (model, _) in self._models.items():
            # vLLM passes over the layers of an adapter whose names it does not find.
            if model.adapter and (await self._trial(name))["choices"] == plain["choices"]:
                raise RunError(f"vLLM answers for {name} exactly as its base does; {_OTHER_ENGINE}")
        alone_ms = (await self._trial(next(iter(self._models))))["metrics"]["mean_itl_ms"]
        await self._read_totals()
        return float(alone_ms) / 1000

    async def _is_healthy(self) -> bool:
        with contextlib.suppress(aiohttp.ClientError):
            async with self._http.get("/health") as reply:
                return reply.ok
        return False

    async def _trial(self, name: str) -> Json:
        body = {**_TRIAL, "model": name, "max_tokens": 4, "logprobs": 1}
        async with self._http.post("/v1/completions", json=body) as reply:
            if not reply.ok:
                raise RunError(f"vLLM: {_refusal(await reply.read()).message}; {_OTHER_ENGINE}")
            return dict(await reply.json())


def _refusal(text: bytes) -> RefusalError:
    error = json.loads(text.removeprefix(b"data: ").partition(b"\n")[0])["error"]
    message, status = error["message"], error["code"]
    message += "; `zerolab logs` has what vLLM said" * (status >= 500)
    code = "context_length_exceeded" if "maximum context length" in message else "invalid_value"
    return RefusalError(status, message, code if status < 500 else None, error["param"])


def _with_parsers(
    settings: Serving,
) -> tuple[dict[str, tuple[ServedModel, Parsers]], dict[str, str | None]]:
    """Also returns vLLM's options, which hold for all models of one server."""
    models = served_models(settings)
    own = {name: parsers_for(model) for name, model in models.items()}
    tools = settings.tool_parser or next(filter(None, (p.tools for p in own.values())), None)
    # One that does not suit every model would take the others' answers for reasoning.
    suited = {parsers.reasoning for parsers in own.values()}
    reasoning = settings.reasoning_parser or (suited.pop() if len(suited) == 1 else None)
    options = {"tool-call-parser": tools, "reasoning-parser": reasoning}
    options = {key: None if value == "none" else value for key, value in options.items()}
    print(", ".join(f"{key}: {value or 'none'}" for key, value in options.items()), flush=True)

    def as_served(parsers: Parsers) -> Parsers:
        suits = settings.tool_parser or parsers.tools == tools
        for_tools = options["tool-call-parser"] if suits else None
        return replace(parsers, tools=for_tools, reasoning=options["reasoning-parser"])

    return {name: (model, as_served(own[name])) for name, model in models.items()}, options


@contextlib.asynccontextmanager
async def open_engine(
    settings: Serving, gpus: int, gate: Gate, metrics: Metrics
) -> AsyncIterator[VllmEngine]:
    models, parsers = await asyncio.to_thread(_with_parsers, settings)
    # Not under TMPDIR, since a socket's path may have only 107 characters.
    with tempfile.TemporaryDirectory(prefix="zerolab-", dir="/tmp") as private:
        socket = Path(private, "vllm.sock")
        async with (
            process.running(process.arguments(settings, gpus, parsers), socket) as child,
            aiohttp.ClientSession(
                "http://vllm",
                # vLLM closes an idle connection after 5 s, and a request could meet that.
                connector=aiohttp.UnixConnector(str(socket), limit=0, keepalive_timeout=2),
                timeout=aiohttp.ClientTimeout(total=None),
            ) as http,
        ):
            engine = VllmEngine(child, http, models, gate, metrics)
            base = next((n for n, path in settings.adapters.items() if not path), process.BASE)
            gate.calibrate(await engine.warm_up(base))
            watching = asyncio.create_task(engine.watch())
            try:
                yield engine
            finally:
                watching.cancel()
