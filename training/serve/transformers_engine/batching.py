"""Generation by transformers: its continuous batching, or `generate` for models that lack it."""

import asyncio
import contextlib
import itertools
import queue
import threading
import time
import uuid
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig, LogitsProcessorList
from transformers.generation.continuous_batching import cb_logits_processors

from zerolab.training.contract.serving import PAGE_TOKENS, STEP_TOKENS, Serving
from zerolab.training.patches.private_names import attention_implementation
from zerolab.training.serve.protocol import Sampling
from zerolab.training.serve.transformers_engine.sampling import Sampler

_TRIAL_TOKENS = 6
_ALIVE_EVERY_S = 5


class EngineError(Exception):
    pass


@dataclass(eq=False)
class _Request:
    prompt: list[int]
    most: int
    sampler: Sampler
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    tokens: asyncio.Queue[int | EngineError] = field(default_factory=asyncio.Queue)
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    generated: list[int] = field(default_factory=list)
    dropped: bool = False


class _Batcher(Protocol):
    def add(self, request: _Request) -> None: ...
    def drop(self, request: _Request) -> None: ...
    def is_running(self) -> bool: ...
    def stop(self) -> None: ...


class _Sampling(cb_logits_processors.ContinuousBatchingLogitsProcessor):  # type: ignore[misc]
    """transformers' own have one seed for all, and cannot mix greedy requests with others."""

    def __init__(self) -> None:
        self.supported_kwargs, self.ignored_kwargs = {"sampler": Sampler}, ()
        self._rows: list[Any] = []

    def fill_defaults(self, _: torch.Tensor) -> None:
        pass

    def prepare_tensor_args(self, requests: list[Any]) -> torch.Tensor:
        self._rows = [request.state for request in requests]
        return torch.empty(0, dtype=torch.int32)

    def __call__(self, scores: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        for row, state in zip(scores, self._rows, strict=False):
            state.logit_processor_kwargs["sampler"].apply(row, state.generated_tokens)
        return scores


class _Continuous:
    """Requests join and leave the batch at any token."""

    def __init__(self, model: Any, settings: Serving, ends: list[int]) -> None:
        config = ContinuousBatchingConfig(
            page_size=PAGE_TOKENS,
            num_blocks=settings.cache_tokens // PAGE_TOKENS,
            max_batch_tokens=max(STEP_TOKENS, settings.max_batch),
            max_requests_per_batch=settings.max_batch,
            safety_margin=0,  # the gate has made sure of the room
            allow_block_sharing=False,  # or a request's speed would tell what others have sent
            # `_Sampling` is Python, so it runs in step with the batch and outside a graph.
            use_async_batching=False,
            use_cuda_graph=False,
            auto_switch_to_flash=False,  # which would download a kernel from the hub
        )
        generation = GenerationConfig(do_sample=False, eos_token_id=ends or -1)
        self._manager = model.init_continuous_batching(generation, config)
        self._manager.logit_processor = cb_logits_processors.ContinuousBatchingLogitsProcessorList(
            LogitsProcessorList([_Sampling()])
        )
        self._manager.logit_processor.tensors_required = 1
        self._manager.start()

    def add(self, request: _Request) -> None:
        def deliver(output: Any) -> None:
            request.tokens.put_nowait(
                EngineError(output.error) if output.error else output.generated_tokens[-1]
            )

        self._manager.register_result_handler(request.id, deliver)
        if not self._manager.add_request(
            request.prompt, request.id, request.most, streaming=True, sampler=request.sampler
        ):
            raise EngineError(str(self._manager.background_thread_status.fatal_error))

    def drop(self, request: _Request) -> None:
        """The manager would keep a cancelled request's handler, and any token on its way."""
        self._manager.cancel_request(request.id)
        self._manager.output_router.result_handlers.pop(request.id, None)
        while self._manager.get_result(timeout=0):
            pass

    def is_running(self) -> bool:
        return bool(self._manager.is_running())

    def stop(self) -> None:
        self._manager.stop(hard_stop=True)


class _Padded:
    """Requests start together, and later ones wait until the last of those has ended."""

    def __init__(self, model: Any, settings: Serving, ends: list[int]) -> None:
        self._model, self._settings, self._ends = model, settings, ends
        model.generation_config = GenerationConfig(pad_token_id=0)
        self._arrivals: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def add(self, request: _Request) -> None:
        self._arrivals.put(request)

    def drop(self, request: _Request) -> None:
        request.dropped = True

    def is_running(self) -> bool:
        return self._thread.is_alive()

    def stop(self) -> None:
        self._arrivals.put(None)
        self._thread.join()

    def _work(self) -> None:
        waiting: list[_Request] = []
        while True:
            while not waiting or not self._arrivals.empty():
                if (request := self._arrivals.get()) is None:
                    return
                waiting.append(request)
                time.sleep(0.001)  # for the others that the gate has just let in
            batch: list[_Request] = []
            while waiting and self._fits([*batch, waiting[0]]):
                batch.append(waiting.pop(0))
            try:
                self._generate(batch)
            except Exception as error:  # such as a lack of memory, which the next may not have
                for request in batch:
                    _send(request, EngineError(str(error)))

    def _fits(self, batch: list[_Request]) -> bool:
        """Every row is as long as the longest prompt and the longest answer."""
        length = max(len(r.prompt) for r in batch) + max(r.most for r in batch)
        return length <= min(self._settings.context, self._settings.cache_tokens // len(batch))

    def _generate(self, batch: list[_Request]) -> None:
        def sample(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            for row, request in zip(scores, batch, strict=True):
                request.sampler.apply(row, request.generated)
            return scores

        def deliver(tokens: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
            for token, request in zip(tokens[:, -1].tolist(), batch, strict=True):
                if not request.dropped:
                    request.generated.append(token)
                    _send(request, token)
                    request.dropped |= token in self._ends or len(request.generated) == request.most
            return torch.tensor([request.dropped for request in batch], device=tokens.device)

        rows = [torch.tensor(request.prompt, device=self._model.device) for request in batch]
        tokens, mask = (
            torch.nn.utils.rnn.pad_sequence(each, batch_first=True, padding_side="left")
            for each in (rows, [torch.ones_like(row) for row in rows])
        )
        self._model.generate(
            tokens,
            attention_mask=mask,
            max_new_tokens=max(request.most for request in batch),
            logits_processor=[sample],
            stopping_criteria=[deliver],
        )


def _send(request: _Request, item: int | EngineError) -> None:
    request.loop.call_soon_threadsafe(request.tokens.put_nowait, item)


class Generator:
    def __init__(self, batcher: _Batcher, ends: list[int]) -> None:
        self._batcher, self.ends = batcher, ends
        self.is_running, self.stop = batcher.is_running, batcher.stop
        self.is_continuous = isinstance(batcher, _Continuous)
        self.alone_s = 0.0
        """The time between two tokens of one request by itself."""

    async def generate(
        self, prompt: list[int], most: int, sampling: Sampling
    ) -> AsyncGenerator[int, None]:
        """Up to `most` tokens, the last of which may be one of `ends`. Closing it cancels."""
        request = _Request(prompt, most, Sampler(sampling))
        try:
            self._batcher.add(request)
            for _ in range(most):
                yield (token := await self._next(request))
                if token in self.ends:
                    return
        finally:
            self._batcher.drop(request)

    async def _next(self, request: _Request) -> int:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_ALIVE_EVERY_S):
                    if isinstance(item := await request.tokens.get(), EngineError):
                        raise item
                    return item
            if not self.is_running():
                raise EngineError("the engine has stopped")

    async def warm_up(self) -> None:
        endless = Sampling(temperature=0, logit_bias=dict.fromkeys(self.ends, -100))
        times = [time.monotonic() async for _ in self.generate([0, 0], _TRIAL_TOKENS, endless)]
        gaps = sorted(later - earlier for earlier, later in itertools.pairwise(times))
        self.alone_s = gaps[len(gaps) // 2] if gaps else 0


async def start_generator(model: Any, settings: Serving, ends: list[int]) -> Generator:
    """Only a trial shows whether an architecture works with transformers' paged cache."""
    attention, generator = attention_implementation(model.config), None
    try:
        generator = Generator(_Continuous(model, settings, ends), ends)
        await generator.warm_up()
    except (EngineError, ValueError) as error:
        print(f"continuous batching does not work for this model ({error}); padding", flush=True)
        if generator:
            generator.stop()
        model.set_attn_implementation(attention)
        generator = Generator(_Padded(model, settings, ends), ends)
        await generator.warm_up()
    return generator
