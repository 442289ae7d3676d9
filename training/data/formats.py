"""What a row of data means: a text, a prompt with its answer, or a conversation."""

import json
from dataclasses import dataclass
from typing import Any

from zerolab.training.contract.settings import DataFormat

Record = dict[str, Any]

# In the order in which they are tried. `text` is first, since it has always won over other keys.
KEYS: tuple[tuple[DataFormat, tuple[str, ...]], ...] = (
    ("text", ("text",)),
    ("chat", ("messages",)),
    ("chat", ("conversations",)),
    ("completion", ("prompt", "completion")),
    ("alpaca", ("instruction", "output")),
)
USED_KEYS = {"input", "system", "history", "tools", *(key for _, keys in KEYS for key in keys)}
WANTED = (
    '"text", "messages", "conversations", "prompt" and "completion", or "instruction" and "output"'
)

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant"}
# Stanford Alpaca's wording, which models tuned on this format expect to the letter.
_ALPACA = (
    "Below is an instruction that describes a task{}. "
    "Write a response that appropriately completes the request."
)
_ALPACA_INPUT = ", paired with an input that provides further context"


class BadRowError(Exception):
    """Its message follows the row's place: "line 3, has no ..."."""


class EmptyRowError(BadRowError):
    """Well formed, with nothing to learn from. Public data sets often have a few."""


@dataclass(frozen=True)
class Pair:
    prompt: str
    answer: str


@dataclass(frozen=True)
class Chat:
    messages: list[Record]
    answers: list[int]
    """Which of the messages are learned."""
    tools: list[Record] | None = None


Example = str | Pair | Chat


def formats_of(record: Record) -> list[DataFormat]:
    """Every format whose keys the row has. A table has null in the columns that a row lacks."""
    named = [(name, keys) for name, keys in KEYS if all(key in record for key in keys)]
    filled = [(name, keys) for name, keys in named if all(record[k] is not None for k in keys)]
    return [name for name, _ in filled or named]


def example_of(record: Record, data_format: DataFormat | None) -> Example:
    if data_format is None:
        raise _lacks(record, WANTED)
    example = _READERS[data_format](record)
    try:
        (example if isinstance(example, str) else _json(vars(example))).encode()
    except UnicodeEncodeError:
        raise BadRowError("has half of a character (a lone \\ud escape); remove it") from None
    return example


def _lacks(record: Record, wanted: str) -> BadRowError:
    keys = [str(key)[:40] for key in list(record)[:12]]
    return BadRowError(f"has the keys {keys} but no {wanted}; rename a key, or add it")


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _shown(value: object) -> str:
    return _json(value)[:40].encode(errors="backslashreplace").decode()


def _string(record: Record, key: str, needed: bool = True) -> str:
    if needed and key not in record:
        raise _lacks(record, f'"{key}"')
    value = record.get(key)
    if type(value) is int and key != "text":  # such as the answer to a sum
        return str(value)
    if not isinstance(value, str | None):
        raise BadRowError(f'has {_shown(value)} as its "{key}"; give it text, in quotes')
    if value and value.strip():
        return value
    if needed:
        raise EmptyRowError(f'has {_shown(value)} as its "{key}"')
    return ""


def _parsed(value: Any, name: str) -> Any:
    """A cell of a table holds its list or object as JSON."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError):
        raise BadRowError(f"has {_shown(value)} as {name}, which is not JSON") from None


def _list(record: Record, key: str) -> list[Any]:
    value = _parsed(record.get(key), f'its "{key}"')
    if not isinstance(value, list | None):
        raise BadRowError(f'has {_shown(value)} as its "{key}"; give it a list')
    return value or []


def _text(record: Record) -> str:
    return _string(record, "text")


def _completion(record: Record) -> Pair | Chat:
    if isinstance(record.get("prompt"), list):
        return _chat(record)
    return Pair(_string(record, "prompt"), _string(record, "completion"))


def _alpaca(record: Record) -> Pair:
    instruction, answer = _string(record, "instruction"), _string(record, "output")
    if _list(record, "history"):
        raise BadRowError('has a "history", which Alpaca\'s prompt lacks; set data_format: chat')
    context = _string(record, "input", needed=False)
    parts = [
        _string(record, "system", needed=False) or _ALPACA.format(_ALPACA_INPUT if context else ""),
        f"### Instruction:\n{instruction}",
        *([f"### Input:\n{context}"] if context else []),
        "### Response:\n",
    ]
    return Pair("\n\n".join(parts), answer)


def _chat(record: Record) -> Chat:
    context, turns = _turns(record)
    system = _string(record, "system", needed=False)
    messages = [_message(turn, number) for number, turn in enumerate([*context, *turns], 1)]
    first = len(context)
    if system and messages and messages[0]["role"] != "system":
        messages, first = [{"role": "system", "content": system}, *messages], first + 1
    answers = [
        index
        for index, message in enumerate(messages)
        if index >= first
        and message["role"] == "assistant"
        and message.get("weight") != 0
        and (message["content"].strip() or message.get("tool_calls"))
    ]
    if any(message["role"] == "user" and not message["content"].strip() for message in messages):
        raise EmptyRowError("has an empty question")
    if not answers:
        raise EmptyRowError("has no answer from the assistant")
    tools = [_parsed(tool, "a tool") for tool in _list(record, "tools")]
    return Chat(messages, answers, tools or None)


def _turns(record: Record) -> tuple[list[Any], list[Any]]:
    """Those that are only context, and the others."""
    if keys := [key for key in ("messages", "conversations") if key in record]:
        return [], next(filter(None, (_list(record, key) for key in keys)), [])
    if isinstance(record.get("prompt"), list) and "completion" in record:
        answer = record["completion"]
        turns = answer if isinstance(answer, list) else [{"role": "assistant", "content": answer}]
        return record["prompt"], turns
    if "prompt" in record:
        pairs = [[_string(record, "prompt"), _string(record, "completion")]]
    elif "instruction" in record:
        question = filter(None, [_string(record, "instruction"), _string(record, "input", False)])
        pairs = [*_list(record, "history"), ["\n\n".join(question), _string(record, "output")]]
    else:
        raise _lacks(record, '"messages"')
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRowError('has a "history" that is not a list of [question, answer] pairs')
    return [], [
        {"role": role, "content": content}
        for pair in pairs
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]


def _message(turn: Any, number: int) -> Record:
    name = f"message {number}"
    if isinstance(turn, str) and turn.startswith("{"):  # how `datasets` saves unlike messages
        turn = _parsed(turn, name)
    shape = 'write it like {"role": "user", "content": "..."}'
    if not isinstance(turn, dict) or not {"content", "value", "tool_calls"} & turn.keys():
        raise BadRowError(f"has {_shown(turn)} as {name}; {shape}")
    message = {key: value for key, value in turn.items() if value is not None}
    written = message.pop("role", message.pop("from", None))
    if not (role := _ROLES.get(str(written).strip().lower())):
        raise BadRowError(
            f"has {_shown(written)} as the role of {name}; use system, user, assistant or tool"
        )
    content = message.pop("content", message.pop("value", ""))
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    if type(content) not in (str, int):
        raise BadRowError(f"has {_shown(content)} as the content of {name}; give it only text")
    if calls := [_tool_call(call, name) for call in _list(message, "tool_calls")]:
        message["tool_calls"] = calls
    else:
        message.pop("tool_calls", None)
    return {"role": role, "content": str(content), **message}


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _tool_call(call: Any, name: str) -> Any:
    """OpenAI's files have the arguments as a string of JSON, which templates would quote again."""
    if not isinstance(call, dict) or not isinstance(function := call.get("function"), dict):
        return call
    arguments = _parsed(function.get("arguments"), f"the arguments of a call in {name}")
    return {**call, "function": {**function, "arguments": arguments or {}}}


_READERS = {"text": _text, "completion": _completion, "alpaca": _alpaca, "chat": _chat}
