"""One request to the endpoint, with its retries."""

import asyncio
import contextlib
import email.utils
import ipaddress
import math
import os
import random
import re
import time
from typing import Any
from urllib.parse import urlsplit, urlunsplit

import openai
import tenacity
from aiolimiter import AsyncLimiter
from pydantic import ValidationError

from zerolab.errors import UnreachableError, UsageError, ZerolabError
from zerolab.infer.reply import Reply

KEY_VARIABLE = "OPENAI_API_KEY"
LONGEST_RETRY_AFTER_S = 900
_BACK_OFF = tenacity.wait_random_exponential(multiplier=0.5, max=30)
_FIRST_CONTACT_ATTEMPTS = 4
_CONNECT_S = 10


class _FailedError(Exception):
    def __init__(self, message: str, retryable: bool = True, wait_s: float | None = None) -> None:
        super().__init__(message)
        self.retryable, self.wait_s = retryable, wait_s


def base_url(written: str) -> str:
    """Also from a bare host, or from the whole address of a route."""
    try:
        parts = urlsplit(written.strip())
        is_address = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_address = False
    if not is_address or parts.username or parts.query:
        raise UsageError(
            "--url is not the plain address of an endpoint",
            "write it like http://127.0.0.1:8000/v1",
        )
    path = re.sub(r"(/chat)?/completions$", "", parts.path.rstrip("/"))
    return urlunsplit(parts._replace(path=path if parts.path.strip("/") else "/v1", fragment=""))


def api_key(given: str | None) -> str:
    if not (key := (given or os.environ.get(KEY_VARIABLE, "")).strip()):
        raise UsageError(
            f"{KEY_VARIABLE} is not set", "export the endpoint's key, or any word if it takes none"
        )
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"{KEY_VARIABLE} cannot be sent in a header", "copy the key afresh")
    return key


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _retry_after_s(error: openai.APIStatusError) -> float | None:
    """The header has seconds, or a date."""
    written = error.response.headers.get("retry-after", "")
    with contextlib.suppress(ValueError):
        return max(0, seconds) if math.isfinite(seconds := float(written)) else None
    date = email.utils.parsedate_tz(written)
    return max(0, email.utils.mktime_tz(date) - time.time()) if date else None


def _pause_s(state: tenacity.RetryCallState) -> float:
    error = state.outcome and state.outcome.exception()
    assert isinstance(error, _FailedError)
    # A little later, or all that were refused together would come back together.
    told_s = error.wait_s and error.wait_s * random.uniform(1, 1.25)
    return max(told_s or 0, _BACK_OFF(state))


class Endpoint:
    def __init__(
        self, url: str, key: str, timeout_s: float, retries: int, per_minute: float | None
    ) -> None:
        self._url, self._key, self._timeout_s, self._retries = url, key, timeout_s, retries
        self._limiter = AsyncLimiter(1, 60 / per_minute) if per_minute else None
        self._replies = 0
        self.openai = openai.AsyncOpenAI(
            base_url=url,
            api_key=key,
            max_retries=0,  # its own would pass the rate limit by
            timeout=openai.Timeout(None, connect=_CONNECT_S),
            # A proxy cannot reach this computer's loopback, and should not see the key.
            http_client=openai.DefaultAsyncHttpxClient(trust_env=not _is_loopback(url)),
        )

    async def ask(self, body: dict[str, Any]) -> dict[str, Any]:
        """A result's fields. Raises for what would fail every other request too."""
        replies = self._replies

        def gives_up(state: tenacity.RetryCallState) -> bool:
            never_heard = not self._replies and state.attempt_number >= _FIRST_CONTACT_ATTEMPTS
            return never_heard or state.attempt_number > self._retries

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(
                lambda e: isinstance(e, _FailedError) and e.retryable
            ),
            wait=_pause_s,
            stop=gives_up,
            reraise=True,
        )
        try:
            fields: dict[str, Any] = await retrying(self._attempt, body)
        except _FailedError as error:
            fields = {"error": self._without_key(str(error))}
            is_down = isinstance(error.__context__, openai.APIConnectionError)
            if is_down and self._replies == replies:
                raise UnreachableError(
                    f"{self._url} does not answer: {fields['error']}",
                    "check --url and the server; a rerun sends what is missing",
                ) from None
        return {**fields, "attempts": retrying.statistics["attempt_number"]}

    async def _attempt(self, body: dict[str, Any]) -> dict[str, Any]:
        if self._limiter:
            await self._limiter.acquire()
        route = "/chat/completions" if "messages" in body else "/completions"
        began = time.monotonic()
        try:
            async with asyncio.timeout(self._timeout_s):  # of it all, however the bytes drip
                text = await self.openai.post(route, body=body, cast_to=str)
        except TimeoutError:
            self._replies += 1  # a server that stalls on some prompts may answer others
            raise _FailedError(f"no answer within {self._timeout_s:g} s") from None
        except openai.APIConnectionError as error:
            reason = str(error.__cause__ or "") or type(error.__cause__).__name__
            raise _FailedError(f"the connection failed ({reason})") from None
        except openai.APIStatusError as error:
            self._replies += 1
            raise self._judged(error) from None
        self._replies += 1
        try:
            fields = Reply.model_validate_json(text).result_fields()
        except ValidationError:
            raise _FailedError(f"the reply is not a completion: {self._short(text)}") from None
        if "error" in fields:  # not retried in this run, since each such reply is paid for
            fields["error"] = self._short(fields["error"])
        return {**fields, "seconds": round(time.monotonic() - began, 4)}

    def _judged(self, error: openai.APIStatusError) -> Exception:
        status, wait_s = error.status_code, _retry_after_s(error)
        said = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
        message = f"{status}: {self._short(str(said or error.response.reason_phrase))}"
        if status == 401:  # whose message often quotes a part of the key
            return ZerolabError(f"{self._url} refuses the key (401)", f"check {KEY_VARIABLE}")
        if status == 403:
            return ZerolabError(
                f"{self._url} refuses the key (403)",
                f"check {KEY_VARIABLE}, and that it may use this --model from this computer",
            )
        if status in (404, 405):
            return ZerolabError(f"{self._url} answers {message}", "check --model and --url")
        if status == 402 or error.code == "insufficient_quota":
            return ZerolabError(f"{self._url} answers {message}", "add credit, and run it again")
        is_passing = status in (408, 409, 429) or status >= 500
        if is_passing and wait_s and wait_s > LONGEST_RETRY_AFTER_S:
            return ZerolabError(
                f"{self._url} answers {message}, and asks for a wait of {wait_s:,.0f} s",
                "run it again then",
            )
        return _FailedError(message, is_passing, wait_s)

    def _short(self, text: str) -> str:
        return " ".join(self._without_key(text).split())[:500]

    def _without_key(self, text: str) -> str:
        return re.sub(rf"(?<![A-Za-z]){re.escape(self._key)}(?![A-Za-z])", "[key]", text)
