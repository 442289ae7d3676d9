"""Decides which requests are in the batch, which wait, and which are turned away."""

import asyncio
import contextlib
import math
import statistics
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from zerolab.training.contract.serving import Serving

OLDEST_EVERY = 4
"""One place in this many goes to the request that has waited longest, whatever its priority."""
STEPS_JUDGED = 8
_GROW_BELOW = 0.8
_SHRINK_TO = 0.75
# A target that even one request misses would end all batching, and gain next to nothing.
_LEAST_TARGET = 1.5


class FullError(Exception):
    def __init__(self, retry_after_s: int) -> None:
        self.retry_after_s = retry_after_s


@dataclass(eq=False)
class _Ticket:
    priority: int
    tokens: int
    answers: int
    turn: asyncio.Future[None] = field(default_factory=asyncio.Future)
    admitted: bool = False


class BatchSize:
    """The most requests that may be generated together, for the time between two tokens."""

    def __init__(self, settings: Serving, alone_s: float) -> None:
        """`alone_s` is that time for one request by itself."""
        self.limit = self._most = settings.max_batch
        self.target_s = max(settings.latency_target_ms / 1000, alone_s * _LEAST_TARGET)
        self._gaps: list[float] = []

    def observe(self, gap_s: float, running: int) -> None:
        if running > self.limit:  # the last cut has not taken effect
            return
        self._gaps.append(gap_s)
        if len(self._gaps) < STEPS_JUDGED * running:
            return
        # The median, since a step that reads a new prompt is slow in a batch of any size.
        usual_s, self._gaps = statistics.median(self._gaps), []
        if usual_s > self.target_s:
            self.limit = max(1, int(running * _SHRINK_TO))
        elif usual_s < self.target_s * _GROW_BELOW:
            self.limit = min(self._most, self.limit + 1)


class Gate:
    def __init__(self, settings: Serving) -> None:
        self.size = BatchSize(settings, 0)
        self.running = 0
        self._settings = settings
        self._waiting: list[_Ticket] = []  # oldest first
        self._free_tokens = settings.cache_tokens
        self._admitted = 0
        self._gathering: asyncio.TimerHandle | None = None
        self._held_s = 1.0

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def calibrate(self, alone_s: float) -> None:
        """For an engine that has just started."""
        self.size = BatchSize(self._settings, alone_s)

    def check(self, priority: int) -> None:
        """Raises if a request would be turned away now."""
        if self._is_full() and not self._displaced_by(priority):
            raise self._refusal()

    def observe(self, gap_s: float) -> None:
        self.size.observe(gap_s, self.running)
        self._admit()

    @contextlib.asynccontextmanager
    async def place(self, priority: int, tokens: int, answers: int = 1) -> AsyncIterator[None]:
        """Holds cache for all of its `tokens`, so that the engine never has to evict a request."""
        self.check(priority)
        if self._is_full() and (last := self._displaced_by(priority)):
            self._waiting.remove(last)
            last.turn.set_exception(self._refusal())
        ticket = _Ticket(priority, self._settings.in_pages(tokens), answers)
        if not (self.running or self._waiting or self._gathering):
            wait_s = self._settings.max_wait_ms / 1000
            self._gathering = asyncio.get_running_loop().call_later(wait_s, self._gathered)
        self._waiting.append(ticket)
        if self.waiting >= self.size.limit:
            self._gathered()
        self._admit()
        try:
            # Shielded, so that only the gate ever settles a turn.
            await asyncio.shield(ticket.turn)
            began = time.monotonic()
            yield
            self._held_s += (time.monotonic() - began - self._held_s) / 8
        finally:
            if ticket.admitted:
                self.running -= ticket.answers
                self._free_tokens += ticket.tokens
            elif ticket in self._waiting:
                self._waiting.remove(ticket)
            self._admit()

    def _is_full(self) -> bool:
        gathered = self.size.limit if self._gathering else 0
        return self.waiting >= self._settings.max_queue + gathered

    def _displaced_by(self, priority: int) -> _Ticket | None:
        """The newest of the lowest, as long as lower ones keep their share of the queue."""
        lower = [ticket for ticket in reversed(self._waiting) if ticket.priority < priority]
        if len(lower) <= self._settings.max_queue // OLDEST_EVERY:
            return None
        return min(lower, key=lambda ticket: ticket.priority)

    def _refusal(self) -> FullError:
        """Asks for the time in which half of the queue is served."""
        return FullError(min(60, math.ceil(self._held_s * self.waiting / self.size.limit / 2)) or 1)

    def _gathered(self) -> None:
        if self._gathering:
            self._gathering.cancel()
        self._gathering = None
        self._admit()

    def _admit(self) -> None:
        while self._waiting and not self._gathering and self.running < self.size.limit:
            ticket = self._waiting[0]
            if (self._admitted + 1) % OLDEST_EVERY:
                ticket = max(self._waiting, key=lambda ticket: ticket.priority)
            is_too_many = self.running and self.running + ticket.answers > self.size.limit
            if is_too_many or ticket.tokens > self._free_tokens:  # no smaller one may pass it
                return
            self._waiting.remove(ticket)
            self._free_tokens -= ticket.tokens
            self.running += ticket.answers
            self._admitted += 1
            ticket.admitted = True
            ticket.turn.set_result(None)
