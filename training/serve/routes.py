"""The server's HTTP routes."""

import asyncio
import contextlib
import hmac
import time

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from zerolab.training.contract.serving import Serving, key_digest
from zerolab.training.serve import protocol
from zerolab.training.serve.engine import Engine
from zerolab.training.serve.gate import FullError, Gate
from zerolab.training.serve.metrics import Metrics
from zerolab.training.serve.protocol import AnyRequest, ChatRequest, CompletionRequest, RefusalError

_GONE = 499
_EVENTS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Routes:
    def __init__(self, settings: Serving, gate: Gate, metrics: Metrics) -> None:
        self._settings, self._gate, self.metrics = settings, gate, metrics
        self.engine: Engine | None = None
        self._last_used = time.monotonic()
        card = {"object": "model", "created": int(time.time()), "owned_by": "zerolab"}
        card |= {"max_model_len": settings.context}
        self._cards = {name: {"id": name, **card} for name in settings.adapters}
        self.app = Starlette(
            routes=[
                Route("/v1/chat/completions", self, methods=["POST"]),
                Route("/v1/completions", self, methods=["POST"]),
                Route("/v1/models", self._models),
                Route("/v1/models/{name:path}", self._models),
                Route("/health", self._health),
                Route("/metrics", self._metrics),
            ],
            exception_handlers=dict.fromkeys((RefusalError, HTTPException, 500), _refuse),
        )

    def use(self, engine: Engine | None) -> None:
        self.engine, self._last_used = engine, time.monotonic()

    @property
    def idle_s(self) -> float:
        """Since the last request to generate that had the key."""
        return 0 if self._gate.running or self._gate.waiting else time.monotonic() - self._last_used

    def _running_engine(self) -> Engine:
        if not (self.engine and self.engine.is_running()):
            message = "The engine is starting; try again shortly."
            raise RefusalError(503, message, None, None, {"Retry-After": "10"})
        return self.engine

    async def _health(self, _: Request) -> Response:
        self._running_engine()
        return JSONResponse({"status": "ok"})

    async def _metrics(self, _: Request) -> Response:
        if self.engine and self.engine.is_running():
            await self.engine.update_metrics()
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _models(self, http: Request) -> Response:
        self._check_key(http)
        if "name" not in http.path_params:
            return JSONResponse({"object": "list", "data": list(self._cards.values())})
        self._check_model(name := http.path_params["name"])
        return JSONResponse(self._cards[name])

    def _check_key(self, http: Request) -> None:
        scheme, _, key = http.headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(key_digest(key.strip()), self._settings.key_digest)
        if not (is_right and scheme.lower() == "bearer"):
            message = "The API key is missing or wrong; use the one from `zerolab serve`."
            raise RefusalError(
                401, message, "invalid_api_key", None, {"WWW-Authenticate": "Bearer"}
            )

    def _check_model(self, name: str) -> None:
        if name not in self._cards:
            names = " or ".join(map(repr, self._cards))
            message = f"There is no model {name[:200]!r} here; use {names}."
            raise RefusalError(404, message, "model_not_found", "model")

    async def _body(self, http: Request) -> bytes:
        most, body = self._settings.max_body_bytes, bytearray()
        refusal = RefusalError(413, f"The body has over {most} bytes; send less.", "body_too_large")
        if int(http.headers.get("content-length", 0)) > most:
            raise refusal
        async for chunk in http.stream():
            if len(body := body + chunk) > most:
                raise refusal
        return bytes(body)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The two routes that generate. Their work is cancelled as soon as the client leaves."""
        http, status = Request(scope, receive), _GONE
        try:
            self._check_key(http)
            is_chat = scope["path"].endswith("/chat/completions")
            kind: type[AnyRequest] = ChatRequest if is_chat else CompletionRequest
            request = protocol.parse(kind, await self._body(http), self._settings.engine)
            self._check_model(request.model)
            self._gate.check(request.priority)  # before any work is spent on it
            self._last_used = time.monotonic()
            work = asyncio.create_task(self._reply(request, send))
            leaving = asyncio.ensure_future(receive())
            try:
                await asyncio.wait((work, leaving), return_when=asyncio.FIRST_COMPLETED)
            finally:
                leaving.cancel()
                work.cancel()
                self._last_used = time.monotonic()
            if work.done():
                status = work.result()
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal = _refusal(error)
            status = refusal.status
            raise refusal from None
        finally:
            self.metrics.requests.labels(status).inc()

    async def _reply(self, request: AnyRequest, send: Send) -> int:
        """Returns the status for the metrics."""
        status, ending = 200, b""
        async with contextlib.aclosing(self._running_engine().answer(request)) as parts:
            # The status goes out with the first part, since until then it may become 429.
            part: bytes | None = await anext(parts)
            whole = Response(part, media_type="application/json").raw_headers
            headers = _EVENTS if request.stream else whole
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            try:
                while part:
                    await send({"type": "http.response.body", "body": part, "more_body": True})
                    part = await anext(parts, None)
            except Exception as error:
                refusal = _refusal(error)
                status, ending = refusal.status, protocol.event(refusal.body()) + protocol.DONE
        await send({"type": "http.response.body", "body": ending})
        return status


def _refusal(error: Exception) -> RefusalError:
    if isinstance(error, RefusalError):
        return error
    if isinstance(error, FullError):
        wait_s = error.retry_after_s
        message = f"The server's queue is full; try again in {wait_s} s."
        return RefusalError(429, message, "rate_limit_exceeded", None, {"Retry-After": str(wait_s)})
    if isinstance(error, HTTPException):
        routes = "POST /v1/chat/completions, POST /v1/completions and GET /v1/models"
        return RefusalError(error.status_code, f"{error.detail}. This server has {routes}.")
    print(f"a request failed: {error!r}", flush=True)
    return RefusalError(500, "The server failed to answer; its log has the reason.")


async def _refuse(_: Request, error: Exception) -> Response:
    refusal = _refusal(error)
    return JSONResponse(refusal.body(), refusal.status, refusal.headers)
