"""Brings a conversation from OpenAI's and ShareGPT's shapes to the one that templates expect."""

import hashlib
import re
from typing import Any

from zerolab.training.contract.data_settings import FLAG_KEYS
from zerolab.training.data.columns import plain_name
from zerolab.training.data.values import (
    BadRowError,
    Record,
    as_json,
    as_text,
    flags_in,
    is_filled,
    list_at,
    parsed,
    shown,
    truth_of,
)

REASONING = "reasoning_content"
"""transformers passes it to a template under the other usual names too."""
CALL_ID_LENGTH = 9
"""Mistral's templates take no other."""

_CALL_ROLES = ("function_call", "tool_call")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(
        ("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"
    ),
}
_REASONING_KEYS = (REASONING, "thinking", "reasoning")
_READ = ("tool_calls", "function_call", *FLAG_KEYS)
_THOUGHT = re.compile(r"\s*(?:<think>)?(.*?)</think>\s*", re.DOTALL)


def message_of(turn: Any, number: int) -> tuple[Record, bool]:
    """The message, and whether its flags let it be learned."""
    name = f"message {number}"
    if isinstance(turn, str) and turn.startswith("{"):  # how `datasets` saves unlike messages
        turn = parsed(turn, name)
    rest = {plain_name(k): value for k, value in turn.items()} if isinstance(turn, dict) else {}
    if not {"content", "value", "tool_calls", "function_call"} & rest.keys():
        shape = 'write it like {"role": "user", "content": "..."}'
        raise BadRowError(f"has {shown(turn)} as {name}; {shape}")
    rest = {key: value for key, value in rest.items() if value is not None}
    written = rest.pop("role" if "role" in rest else "from", None)
    if not (role := _ROLES.get(plain_name(written))):
        raise BadRowError(
            f"has {shown(written)} as the role of {name}; use system, user, assistant or tool"
        )
    is_learned = _flags_allow(rest, role, name)
    value = rest.pop("content" if "content" in rest else "value", "")
    calls = [*list_at(rest, "tool_calls"), parsed(rest.get("function_call"), f"a call in {name}")]
    thoughts = [rest.pop(key) for key in _REASONING_KEYS if is_filled(rest.get(key))]
    if plain_name(written) in _CALL_ROLES:
        thought, value = split_reasoning(value) if isinstance(value, str) else ("", value)
        value = parsed(value, f"the call in {name}")
        calls += value if isinstance(value, list) else [value]
        thoughts, value = [*thoughts, thought], ""
    message: Record = {"role": role, "content": _content(value, role, name, thoughts)}
    if not all(isinstance(thought, str) for thought in thoughts):
        raise BadRowError(f"has {shown(thoughts[0])} as the reasoning of {name}; give it text")
    if reasoning := "\n\n".join(dict.fromkeys(filter(is_filled, thoughts))):
        message[REASONING] = reasoning
    if calls := [_tool_call(call, name) for call in calls if call]:
        message["tool_calls"] = calls
    others = {key: value for key, value in rest.items() if key not in _READ and is_filled(value)}
    return message | others, is_learned


def split_reasoning(content: str) -> tuple[str, str]:
    """What a leading <think> part holds, and what follows it."""
    found = _THOUGHT.match(content) if "</think>" in content else None
    if not found or "<think>" in found[1]:
        return "", content
    return found[1].strip(), content[found.end() :]


def _flags_allow(rest: Record, role: str, name: str) -> bool:
    if preference := [key for key in ("chosen", "rejected") if key in rest]:
        raise BadRowError(
            f'has "{preference[0]}" in {name}, as preference data has; keep only the good answers'
        )
    flags = flags_in(rest)
    for key, value in flags.items():
        written = f'has {shown(value)} as the "{key}" of {name}'
        if (truth := truth_of(key, value)) is None:
            raise BadRowError(f"{written}, but a turn is learned or not; write true or false")
        if truth and role != "assistant":
            raise BadRowError(f"{written}, but only the assistant's turns are learned; remove it")
    return all(truth_of(key, value) for key, value in flags.items())


def _content(value: Any, role: str, name: str, thoughts: list[Any]) -> str:
    """Adds the parts that are reasoning to `thoughts`."""
    if isinstance(value, list) and all(_part_text(part) is not None for part in value):
        texts: list[Any] = []
        for part in value:
            (thoughts if part.get("type") in _REASONING_KEYS else texts).append(_part_text(part))
        return "".join(texts)
    if role == "tool" and isinstance(value, list | dict):
        return as_json(value)
    if (text := as_text(value)) is None:
        raise BadRowError(f"has {shown(value)} as the content of {name}; give it only text")
    return text


def _part_text(part: object) -> str | None:
    if not isinstance(part, dict) or part.get("type") not in (None, "text", *_REASONING_KEYS):
        return None
    texts = (part.get(key) for key in ("text", *_REASONING_KEYS))
    return next((text for text in texts if isinstance(text, str)), None)


def _tool_call(call: Any, name: str) -> Record:
    """OpenAI's files have the arguments as a string of JSON, which templates would quote again."""
    call = parsed(call, f"a call in {name}")
    function = (call.get("function") or call) if isinstance(call, dict) else None
    given = function.keys() & {"arguments", "parameters"} if isinstance(function, dict) else set()
    if (
        not isinstance(function, dict)
        or not isinstance(function.get("name"), str)
        or function.keys() - {"name", "id", "type", "index", *sorted(given)[:1]}
    ):
        shape = 'write it like {"name": "...", "arguments": {...}}'
        raise BadRowError(f"has {shown(call)} as a call in {name}; {shape}")
    written = function[given.pop()] if given else None
    arguments = parsed(written, f"the arguments of a call in {name}")
    return {
        "id": call.get("id"),
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments or {}},
    }


def tool_of(written: Any) -> Record:
    """As OpenAI's `tools` has it. Its older `functions`, and ShareGPT, lack the outer object."""
    if not isinstance(tool := parsed(written, "a tool"), dict):
        raise BadRowError(f"has {shown(tool)} as a tool; give it an object with a name")
    return (
        tool if "function" in tool or "name" not in tool else {"type": "function", "function": tool}
    )


def call_id(seed: object) -> str:
    digest = hashlib.sha256(as_json(seed).encode(errors="replace"))
    return digest.hexdigest()[:CALL_ID_LENGTH]


def link_calls(messages: list[Record]) -> None:
    """Gives each call an id, and each reply its call's id and name, which some templates need."""
    waiting: list[Record] = []
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            waiting = list(message["tool_calls"])
            for number, call in enumerate(waiting):
                call["id"] = str(call["id"] or call_id([call["function"], index, number]))
        elif message["role"] == "tool" and waiting:
            by_id = [call for call in waiting if call["id"] == message.get("tool_call_id")]
            by_name = [call for call in waiting if call["function"]["name"] == message.get("name")]
            waiting.remove(call := (by_id or by_name or waiting)[0])
            message.setdefault("tool_call_id", call["id"])
            message.setdefault("name", call["function"]["name"])
