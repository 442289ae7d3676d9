"""OpenAI's requests, replies and errors."""

import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    ValidationError,
    model_validator,
)

MOST_CHOICES = 16
_PRIORITIES = {"low": -1, "normal": 0, "high": 1}
# Each would change the answer, so it is refused unless it has a value that asks for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("tools", "functions"), ([],)),
    **dict.fromkeys(("logprobs", "top_logprobs", "echo"), (False,)),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
    "best_of": (1,),
    "repetition_penalty": (1,),
    "min_p": (0,),
}

Json = dict[str, Any]


@dataclass
class RefusalError(Exception):
    status: int
    message: str
    code: str | None = None
    param: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)

    def body(self) -> Json:
        kind = "rate_limit_error" if self.status == 429 else "invalid_request_error"
        error = {"message": self.message, "param": self.param, "code": self.code}
        return {"error": {**error, "type": "server_error" if self.status >= 500 else kind}}


def _listed(value: object) -> object:
    is_tokens = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if isinstance(value, str) or is_tokens else value


def _level(value: object) -> object:
    if isinstance(value, str) and value.isalpha() and value not in _PRIORITIES:
        raise ValueError("use low, normal, high or a whole number")
    return _PRIORITIES.get(value, value) if isinstance(value, str) else value


def _text(content: object) -> object:
    if not isinstance(content, list):
        return content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("this server takes only parts of the type text")
    return "\n".join(part["text"] for part in content)


class _Lenient(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_the_default(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value is not None}


class Sampling(_Lenient):
    temperature: Annotated[float, Field(ge=0, le=2)] = 1
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    top_k: Annotated[int, Field(ge=-1)] = 0
    seed: int | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    logit_bias: Annotated[
        dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]],
        Field(max_length=1024),
    ] = {}


class _StreamOptions(_Lenient):
    include_usage: bool = False


class Request(Sampling):
    model: str
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stop: Annotated[
        list[Annotated[str, Field(max_length=256)]], BeforeValidator(_listed), Field(max_length=16)
    ] = []
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    priority: Annotated[int, BeforeValidator(_level)] = 0


class Message(_Lenient):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_text)]


class ChatRequest(Request):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None


class CompletionRequest(Request):
    prompt: Annotated[
        list[str | list[Annotated[StrictInt, Field(ge=0)]]],
        BeforeValidator(_listed),
        Field(min_length=1, max_length=MOST_CHOICES),
    ]


_Request = TypeVar("_Request", bound=Request)


def parse(kind: type[_Request], body: bytes) -> _Request:
    try:
        request = kind.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        param = ".".join(map(str, first["loc"])).removesuffix(".str")[:200]
        message = first["msg"].removeprefix("Value error, ")
        raise RefusalError(
            400, f"{param or 'The body'}: {message}.", "invalid_value", param or None
        ) from None
    for key, value in (request.model_extra or {}).items():
        # `logprobs: 0` asks for those of the chosen tokens.
        is_zero = key == "logprobs" and value is not False
        if key in _UNSUPPORTED and (is_zero or value not in _UNSUPPORTED[key]):
            message = f"This server does not support {key}; leave it out."
            raise RefusalError(400, message, "unsupported_parameter", key)
    return request


def usage(prompt_tokens: int, completion_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }


class Reply:
    """The whole of one, or its chunks."""

    def __init__(self, request: Request) -> None:
        self._chat, self._streams = isinstance(request, ChatRequest), request.stream
        self._begun: set[int] = set()
        chat = "chat.completion.chunk" if request.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat if self._chat else "text_completion",
            "created": int(time.time()),
            "model": request.model,
        }

    def choice(self, index: int, text: str, finish_reason: str | None) -> Json:
        content: Json = {"text": text}
        if self._chat:
            role = {} if index in self._begun else {"role": "assistant"}
            content = {"delta" if self._streams else "message": {**role, "content": text}}
            self._begun.add(index)
        return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}

    def body(self, choices: list[Json], counts: Json | None = None) -> Json:
        return {**self._head, "choices": choices, "usage": counts}
