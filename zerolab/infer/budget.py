"""Stops a run at what the user is willing to pay."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from decimal import Decimal

from zerolab.errors import ZerolabError
from zerolab.infer.results import Result
from zerolab.infer.summary import Prices


class Budget:
    """A cost is known only afterwards, so each request in flight counts as the dearest so far."""

    def __init__(self, limit: Decimal, prices: Prices) -> None:
        self._limit, self._prices = limit, prices
        self._spent, self._dearest, self._in_flight = Decimal(), Decimal(), 0
        self._counted, self._blind = False, False
        self._change = asyncio.Condition()

    def count(self, result: Result) -> None:
        """A reply that failed is paid for like an answer."""
        cost = self._prices.of(result)
        self._spent, self._dearest = self._spent + cost, max(self._dearest, cost)
        self._counted = self._counted or result.is_answer or cost > 0
        self._blind = self._blind or result.lacks_usage

    def _has_room(self) -> bool:
        expected = self._spent + (self._in_flight + 1) * self._dearest
        return not self._in_flight or (self._counted and expected <= self._limit)

    @contextlib.asynccontextmanager
    async def request(self) -> AsyncIterator[None]:
        """Raises only once nothing is in flight, so that no answer is paid for and lost."""
        async with self._change:
            await self._change.wait_for(
                lambda: not self._in_flight if self._blind else self._has_room()
            )
            if self._blind:
                raise ZerolabError(
                    "the endpoint does not count tokens, so no budget can be kept",
                    "leave out --budget",
                )
            if self._spent >= self._limit:
                raise ZerolabError(
                    f"the budget of {self._limit:f} is spent",
                    "run it again with a larger one to send the rest",
                )
            self._in_flight += 1
        try:
            yield
        finally:
            self._in_flight -= 1
            async with self._change:
                self._change.notify_all()
