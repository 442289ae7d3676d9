"""What the routes need of an engine."""

from collections.abc import AsyncGenerator
from typing import Protocol

from zerolab.training.serve.protocol import AnyRequest


class Engine(Protocol):
    def is_running(self) -> bool: ...

    def answer(self, request: AnyRequest) -> AsyncGenerator[bytes, None]:
        """The reply's JSON, or its server-sent events. Closing the generator cancels the work.

        It takes its place at the gate, and raises RefusalError for what it cannot honour.
        """

    async def update_metrics(self) -> None: ...
