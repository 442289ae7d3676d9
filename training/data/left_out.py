"""Finds the parts of a conversation that a chat template does not write.

Searching for a part's text would find "12" in a date, and miss what the template escapes. So every
part is swapped for a mark of its own, and the marks are looked for. That depends only on the
conversation's shape, which most rows share.
"""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any

from zerolab.training.data.chat import Turn, taken_apart, turns
from zerolab.training.data.formats import Chat
from zerolab.training.data.messages import REASONING, split_reasoning
from zerolab.training.data.template import Template, sample_tools
from zerolab.training.data.values import BadRowError, Record, as_json, is_filled, shown

_MARK = re.compile(r"zqpart(\d+)z")
_ROLE_NAMES = {
    "system": "a system prompt",
    "user": "a question",
    "assistant": "an answer",
    "tool": "a tool's reply",
}
_STRUCTURE = ("role", "content", "tool_calls", "tool_call_id", REASONING)
_BY_TEMPLATE = "which the chat template leaves out"


class LeftOut:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._of_shape = functools.lru_cache(1024)(self._missing)

    def parts(self, chat: Chat, written: list[Turn]) -> set[str]:
        """Each follows a count of rows. Raises if an answer would lose what it rests on."""
        last = written[-1].index
        used = Chat(chat.messages[: last + 1], [turn.index for turn in written], chat.tools)
        found = {*self._of_shape(as_json(_Marked(used).parts)), *self._rewritten(chat, written)}
        if chat.messages[last + 1 :]:
            found.add("with turns after the last learned answer, which are left out")
        if chat.answers[0] != written[0].index:
            found.add("with a greeting that has no prompt, and is seen but not learned")
        return found

    def _missing(self, shape: str) -> frozenset[str]:
        marked = json.loads(shape)
        chat = Chat(marked["messages"], marked["answers"], marked["tools"])
        prompted, learned = set[int](), set[int]()
        for turn in turns(self._template, chat):
            prompted |= _marks_in(turn.prompt)
            learned |= _marks_in(turn.answer)
        # An answer's own text must be learned. It is not enough that a later prompt has it.
        own = _marks_in(as_json([chat.messages[index]["content"] for index in chat.answers]))
        found = learned | (prompted - own)
        missing = [part for number, part in enumerate(marked["names"]) if number not in found]
        for name, is_needed in missing:
            if is_needed:
                raise BadRowError(
                    f"has {name}, which the model's chat template would leave out; "
                    "remove it, or set another chat_template"
                )
        return frozenset(f"with {name}, {_BY_TEMPLATE}" for name, _ in missing)

    def _rewritten(self, chat: Chat, written: list[Turn]) -> Iterator[str]:
        """What a template drops for the words that it holds."""
        for turn in written:
            reasoning, answer = taken_apart(self._template, chat.messages[turn.index])
            if _letters(reasoning) not in _letters(turn.answer):
                yield f"with reasoning, {_BY_TEMPLATE}"
            if "tool_calls" not in answer and _letters(answer["content"]) not in _letters(
                turn.answer
            ):
                yield "with an answer whose text the chat template changes"


def _marks_in(text: str) -> set[int]:
    return set(map(int, _MARK.findall(text)))


def _letters(text: str) -> str:
    return "".join(text.split())


class _Marked:
    """A conversation of the same shape, as JSON's types."""

    def __init__(self, chat: Chat) -> None:
        self._names: list[tuple[str, bool]] = []
        messages = [
            self._message(message, index in chat.answers)
            for index, message in enumerate(chat.messages)
        ]
        tools = sample_tools(self._mark("tool definitions")) if chat.tools else None
        self.parts = {
            "messages": messages,
            "answers": chat.answers,
            "tools": tools,
            "names": self._names,
        }

    def _mark(self, name: str, is_needed: bool = False) -> str:
        self._names.append((name, is_needed))
        return f"zqpart{len(self._names) - 1}z"

    def _message(self, message: Record, is_learned: bool) -> Record:
        role, content = message["role"], message["content"]
        marked: dict[str, Any] = {"role": role, "content": ""}
        thought = "reasoning" if is_learned else "reasoning in a turn that is not learned"
        inline, rest = split_reasoning(content) if role == "assistant" else ("", content)
        if inline:
            marked["content"] = f"<think>{self._mark(thought)}</think>"
        if is_filled(rest) and "tool_calls" in message:
            marked["content"] += self._mark("text beside a tool call")
        elif is_filled(rest):
            marked["content"] += self._mark(_ROLE_NAMES[role], is_needed=True)
        if REASONING in message:
            marked[REASONING] = self._mark(thought)
        if calls := message.get("tool_calls"):
            name = "several tool_calls in one turn" if calls[1:] else "tool_calls"
            marked["tool_calls"] = [self._call(name, number) for number in range(len(calls))]
        if role == "tool":
            marked |= {"tool_call_id": "0" * 9, "name": "f"}
        for key in message:
            if key not in _STRUCTURE and key not in marked:
                marked[key] = _with_mark(
                    message[key], self._mark(f"the message key {shown(key[:38])}")
                )
        return marked

    def _call(self, name: str, number: int) -> Record:
        function = {"name": "f", "arguments": {"x": self._mark(name, is_needed=True)}}
        return {"id": f"{number:09}", "type": "function", "function": function}


def _with_mark(value: Any, mark: str) -> Any:
    if isinstance(value, dict):
        return {key: _with_mark(item, mark) for key, item in value.items()}
    return [_with_mark(item, mark) for item in value[:1]] if isinstance(value, list) else mark
