"""OpenAI's requests and errors."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    ValidationError,
    model_validator,
)

from zerolab.training.contract.serving import EngineName
from zerolab.training.serve import parameters

MOST_CHOICES = 16
_PRIORITIES = {"low": -1, "normal": 0, "high": 1}
DONE = b"data: [DONE]\n\n"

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


def unsupported(param: str, why: str) -> RefusalError:
    message = f"This server does not support {param[:200]}: {why}."
    return RefusalError(400, message, "unsupported_parameter", param[:200])


def event(content: Json) -> bytes:
    return f"data: {json.dumps(content)}\n\n".encode()


def _listed(value: object) -> object:
    is_tokens = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if isinstance(value, str) or is_tokens else value


def _level(value: object) -> object:
    if isinstance(value, str) and value.isalpha() and value not in _PRIORITIES:
        raise ValueError("use low, normal, high or a whole number")
    return _PRIORITIES.get(value, value) if isinstance(value, str) else value


def _role(role: object) -> object:
    return "system" if role == "developer" else role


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
    model_config = ConfigDict(extra="forbid")

    include_usage: bool = False
    include_obfuscation: Annotated[bool, Field(exclude=True)] = False


class Request(Sampling):
    model: str
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stop: Annotated[
        list[Annotated[str, Field(max_length=256)]], BeforeValidator(_listed), Field(max_length=16)
    ] = []
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    priority: Annotated[int, BeforeValidator(_level)] = 0
    prompt_cache_key: Annotated[str, Field(max_length=64)] = ""

    of_vllm: ClassVar[frozenset[str]]

    @property
    def choices(self) -> int:
        return self.n


class Message(_Lenient):
    model_config = ConfigDict(extra="ignore")  # clients send back all that a reply had

    role: Annotated[Literal["system", "user", "assistant", "tool"], BeforeValidator(_role)]
    content: Annotated[str, BeforeValidator(_text)] = ""
    name: str | None = None
    reasoning: Annotated[
        str | None, Field(validation_alias=AliasChoices("reasoning", "reasoning_content"))
    ] = None
    tool_calls: list[Json] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _says_something(self) -> "Message":
        if "content" not in self.model_fields_set and not (self.tool_calls or self.reasoning):
            raise ValueError("it has no content")
        return self


class ChatRequest(Request):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    chat_template_kwargs: dict[str, bool | int | str] = {}

    of_vllm = parameters.VLLM_CHAT


class CompletionRequest(Request):
    prompt: Annotated[
        list[str | list[Annotated[StrictInt, Field(ge=0)]]],
        BeforeValidator(_listed),
        Field(min_length=1, max_length=MOST_CHOICES),
    ]

    of_vllm = parameters.VLLM_COMPLETION

    @property
    def choices(self) -> int:
        return self.n * len(self.prompt)


AnyRequest = ChatRequest | CompletionRequest


def parse(kind: type[AnyRequest], body: bytes, engine: EngineName) -> AnyRequest:
    """The extra fields that it leaves are all for the engine."""
    try:
        request = kind.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        param = ".".join(map(str, first["loc"])).removesuffix(".str")[:200]
        raise _invalid(param, first["msg"].removeprefix("Value error, ")) from None
    extras = request.model_extra or {}
    has_tools = bool(extras.get("tools"))
    for key, value in list(extras.items()):
        if parameters.asks_for_nothing(key, value, has_tools):
            del extras[key]
        elif key not in kind.of_vllm:
            raise unsupported(key, parameters.way_out(key, [*kind.model_fields, *kind.of_vllm]))
        elif engine != "vllm":
            raise unsupported(key, "leave it out, or serve with --engine vllm")
    if request.max_tokens == 0 and not extras.get("echo"):
        raise _invalid("max_tokens", "Input should be greater than or equal to 1")
    if request.choices > MOST_CHOICES:
        many = f"the prompts times n are {request.choices}"
        raise _invalid("n", f"{many}; send at most {MOST_CHOICES} at once")
    return request


def _invalid(param: str, message: str) -> RefusalError:
    return RefusalError(400, f"{param or 'The body'}: {message}.", "invalid_value", param or None)
