"""The server's HTTP routes."""

import asyncio
import contextlib
import hmac
import json
import time
from collections.abc import AsyncGenerator

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from zerolab.training.contract.serving import Serving, key_digest
from zerolab.training.serve import protocol as protocol
from zerolab.training.serve.answers import Answerer, Piece
from zerolab.training.serve.gate import FullError
from zerolab.training.serve.protocol import ChatRequest, CompletionRequest, Json, RefusalError
from zerolab.training.serve.text import Prompter

_GONE = 499


class Routes:
    def __init__(self, settings: Serving, prompter: Prompter, answerer: Answerer) -> None:
        self._settings, self._prompter, self._answerer = settings, prompter, answerer
        self._card = {
            "id": settings.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "zerolab",
            "max_model_len": settings.context,
        }
        self.app = Starlette(
            routes=[
                Route("/v1/chat/completions", self._generate, methods=["POST"]),
                Route("/v1/completions", self._generate, methods=["POST"]),
                Route("/v1/models", self._models),
                Route("/v1/models/{name:path}", self._models),
                Route("/health", self._health),
                Route("/metrics", self._metrics),
            ],
            exception_handlers=dict.fromkeys((RefusalError, HTTPException, 500), _refuse),
        )

    async def _health(self, _: Request) -> Response:
        if not self._answerer.engine.is_running():
            raise RefusalError(503, "The engine has stopped, and will be started again.")
        return JSONResponse({"status": "ok"})

    async def _metrics(self, _: Request) -> Response:
        text = generate_latest(self._answerer.metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def _models(self, http: Request) -> Response:
        self._check_key(http)
        if "name" not in http.path_params:
            return JSONResponse({"object": "list", "data": [self._card]})
        self._check_model(http.path_params["name"])
        return JSONResponse(self._card)

    def _check_key(self, http: Request) -> None:
        scheme, _, key = http.headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(key_digest(key.strip()), self._settings.key_digest)
        if not (is_right and scheme.lower() == "bearer"):
            message = "The API key is missing or wrong; use the one from `zerolab serve`."
            raise RefusalError(
                401, message, "invalid_api_key", None, {"WWW-Authenticate": "Bearer"}
            )

    def _check_model(self, name: str) -> None:
        if name != self._settings.name:
            message = f"There is no model {name[:200]!r} here; use {self._settings.name!r}."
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

    async def _generate(self, http: Request) -> Response:
        status = _GONE
        try:
            response = await self._respond(http)
            status = response.status_code
        except ClientDisconnect:
            response = Response(status_code=_GONE)
        except Exception as error:
            refusal = _refusal(error)
            status = refusal.status
            raise refusal from None
        finally:
            self._answerer.metrics.requests.labels(status).inc()
        return response

    async def _respond(self, http: Request) -> Response:
        self._check_key(http)
        body = await self._body(http)
        request: ChatRequest | CompletionRequest = (
            protocol.parse(ChatRequest, body)
            if http.url.path.endswith("/chat/completions")
            else protocol.parse(CompletionRequest, body)
        )
        self._check_model(request.model)
        self._answerer.gate.check(request.priority)  # before any work is spent on it
        prompts = await asyncio.to_thread(self._prompter.prompts, request)
        pieces = self._answerer.pieces(request, prompts)
        reply, read = protocol.Reply(request), sum(len(prompt.tokens) for prompt in prompts)
        if request.stream:
            # The status goes out with the first piece, since until then it may become 429.
            counted = read if request.stream_options.include_usage else None
            return _Events(await anext(pieces), pieces, reply, counted)
        texts: dict[int, list[str]] = {}
        choices, written = [], 0
        async with contextlib.aclosing(pieces):
            async for piece in pieces:
                texts.setdefault(piece.index, []).append(piece.text)
                written += piece.tokens
                if piece.finish_reason:
                    text = "".join(texts[piece.index])
                    choices.append(reply.choice(piece.index, text, piece.finish_reason))
        choices.sort(key=lambda choice: choice["index"])
        return JSONResponse(reply.body(choices, protocol.usage(read, written)))


class _Events(StreamingResponse):
    def __init__(
        self,
        first: Piece,
        rest: AsyncGenerator[Piece, None],
        reply: protocol.Reply,
        prompt_tokens: int | None,
    ) -> None:
        """Without `prompt_tokens`, no usage is sent."""
        self._rest, self._reply = rest, reply
        events = self._events(first, prompt_tokens)
        super().__init__(events, 200, {"Cache-Control": "no-cache"}, "text/event-stream")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._rest):
            await super().__call__(scope, receive, send)

    async def _events(self, first: Piece, prompt_tokens: int | None) -> AsyncGenerator[str, None]:
        piece: Piece | None = first
        written = 0
        try:
            while piece:
                written += piece.tokens
                choice = self._reply.choice(piece.index, piece.text, piece.finish_reason)
                yield _event(self._reply.body([choice]))
                piece = await anext(self._rest, None)
            if prompt_tokens is not None:
                yield _event(self._reply.body([], protocol.usage(prompt_tokens, written)))
        except Exception as error:
            yield _event(_refusal(error).body())
        yield "data: [DONE]\n\n"


def _event(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"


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
