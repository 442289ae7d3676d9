"""A model's chat template, and its habits, which are found by rendering small conversations.

Templates agree on little: how a turn ends, where reasoning goes, whether a call's arguments are an
object or text. None of that is declared, so it is tried out once for each template.
"""

import itertools
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from zerolab.training.data.messages import CALL_ID_LENGTH, REASONING, call_id
from zerolab.training.data.values import BadRowError, Record, as_json
from zerolab.training.errors import RunError

MARK = "zqmark"
"""No template trims, escapes or writes this."""
THINK = ("<think>\n", "\n</think>\n\n")

_THINKING_SWITCHES = ("enable_thinking", "thinking")
# Control tokens that an older tokenizer spells out.
_TAG = re.compile(r"<\|[^|\s]+\|>|\[/?[A-Z_]+\]")
_QUESTION = {"role": "user", "content": "Q?"}
_ANSWER = {"role": "assistant", "content": f"{MARK}answer"}
_THOUGHT = f"{MARK}thought"
_ID = "call_0123456789abcdef"
_CALL: Record = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {"id": _ID, "type": "function", "function": {"name": "f", "arguments": {"x": MARK}}}
    ],
}
_REPLY = {"role": "tool", "tool_call_id": _ID, "name": "f", "content": "R"}


def sample_tools(name: str) -> list[Record]:
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "X."}}}
    function = {"name": name, "description": "F.", "parameters": parameters}
    return [{"type": "function", "function": function}]


_TOOLS = sample_tools("f")


def _shared_start(one: str, other: str) -> str:
    same = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return "".join(character for character, _ in same)


@dataclass(frozen=True)
class _CallStyle:
    arguments_as_text: bool = False
    short_ids: bool = False
    null_content: bool = False

    def applied(self, message: Record) -> Record:
        if "tool_call_id" in message:
            return {**message, "tool_call_id": self._id(message["tool_call_id"])}
        if "tool_calls" not in message:
            return message
        content = message["content"] or (None if self.null_content else "")
        return {
            **message,
            "content": content,
            "tool_calls": [*map(self._call, message["tool_calls"])],
        }

    def _call(self, call: Record) -> Record:
        function = call["function"]
        if self.arguments_as_text:
            function = {**function, "arguments": as_json(function["arguments"])}
        return {**call, "id": self._id(call["id"]), "function": function}

    def _id(self, given: str) -> str:
        return call_id(given) if self.short_ids and len(str(given)) != CALL_ID_LENGTH else given


@dataclass(frozen=True)
class Ending:
    """The token that ends a turn."""

    token: str
    is_written: bool = True
    """Else it opens the next turn, or is the end-of-text token, and is added to the answer."""
    lead: str = ""
    """The space that stands before one that is added."""


class Template:
    def __init__(self, tokenizer: Any, stops: Collection[str] = ()) -> None:
        """`stops` are the tokens at which the model is set to stop."""
        if not tokenizer.chat_template:
            raise RunError(
                "the data is chat, and the model has no chat template; use its instruction-tuned "
                "version, or set chat_template: chatml"
            )
        self._tokenizer, self._stops = tokenizer, {*stops, tokenizer.eos_token}
        controls = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, controls)) or "(?!)")
        self._prompt = self._try([_QUESTION], prompting=True)
        try:
            self._sample = self._render([_QUESTION, _ANSWER], None)
        except BadRowError as error:
            raise RunError(f"even one question with its answer {error}") from None
        if _ANSWER["content"] not in self._sample:
            raise RunError(
                "the chat template does not write the answers; set another chat_template"
            )

    def render(
        self, messages: list[Record], tools: Any, prompting: bool = False, thinking: bool = False
    ) -> str:
        if any("tool_calls" in message for message in messages):
            messages = [self._call_style.applied(message) for message in messages]
        switch = {self.thinking_switch: True} if thinking and self.thinking_switch else {}
        return self._render(self._with_one_system_prompt(messages), tools, prompting, **switch)

    def _render(
        self, messages: list[Record], tools: Any, prompting: bool = False, **variables: bool
    ) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=prompting, **variables
            )
        except Exception as error:  # a template is a program, and fails as it likes
            raise BadRowError(f"is refused by the model's chat template: {error}") from None
        return text

    def _try(self, messages: list[Record], tools: Any = None, **options: bool) -> str:
        """Nothing if the template refuses."""
        try:
            return self._render(messages, tools, **options)
        except BadRowError:
            return ""

    def _with_one_system_prompt(self, messages: list[Record]) -> list[Record]:
        systems = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
        if len(systems) < 2 or self._writes_two_system_prompts:
            return messages
        joined = "\n\n".join(message["content"] for message in systems)
        return [{"role": "system", "content": joined}, *messages[len(systems) :]]

    @cached_property
    def _writes_two_system_prompts(self) -> bool:
        systems = [{"role": "system", "content": f"{MARK}{number}"} for number in (1, 2)]
        text = self._try([*systems, _QUESTION], prompting=True)
        return all(message["content"] in text for message in systems)

    @cached_property
    def _call_style(self) -> _CallStyle:
        """The first that the template takes, unless another spares it an empty turn."""

        def written(style: _CallStyle) -> str:
            return self._try([_QUESTION, style.applied(_CALL), style.applied(_REPLY)], _TOOLS)

        for as_text, short_ids in itertools.product((False, True), repeat=2):
            usual, null = (_CallStyle(as_text, short_ids, is_null) for is_null in (False, True))
            text, without_content = written(usual), written(null)
            # It may print the arguments as they come, and so an object as Python spells it.
            if f"'{MARK}'" in text and f'"{MARK}"' in written(_CallStyle(True, short_ids)):
                continue
            if MARK in without_content and (MARK not in text or len(without_content) < len(text)):
                return null
            if MARK in text:
                return usual
        return _CallStyle()

    @cached_property
    def ending(self) -> Ending:
        """Of an answer. What follows it only at the very end, or opens the next turn, is not it."""
        closing = self._sample.partition(_ANSWER["content"])[2]
        followed = self._try([_QUESTION, _ANSWER, _QUESTION], prompting=True)
        following = followed.partition(_ANSWER["content"])[2]
        shared = _shared_start(closing, following)
        # Some templates end with the next answer's heading, whether or not it is asked for.
        heading = self._control.findall(self._prompt.partition(_QUESTION["content"])[2])
        tokens = self._control.findall(shared)
        if len(tokens) > 1 and self._prompt == self._try([_QUESTION]):
            tokens = [tokens[0], *(token for token in tokens[1:] if token not in heading)]
        stops = [token for token in tokens if token in self._stops]
        if found := stops or tokens[-1:] or self._control.findall(closing):
            return Ending(found[0])
        return self._opening(following.removeprefix(closing.rstrip()))

    @cached_property
    def call_ending(self) -> Ending:
        call, reply = map(self._call_style.applied, (_CALL, _REPLY))
        alone = self._try([_QUESTION, call], _TOOLS)
        closing = alone.rpartition(MARK)[2]
        if self.ending.is_written:
            tokens = self._control.findall(closing)
            return self.ending if self.ending.token in tokens or not tokens else Ending(tokens[-1])
        following = self._try([_QUESTION, call, reply], _TOOLS).rpartition(MARK)[2]
        return self._opening(following.removeprefix(closing.rstrip()))

    def _opening(self, following: str) -> Ending:
        """Where turns have no closing token, the model stops by opening the next."""
        found = self._control.search(following)
        if found and not following[: found.start()].strip():
            return Ending(found[0], is_written=False, lead=following[: found.start()])
        return Ending(self._tokenizer.eos_token or "", is_written=False)

    @cached_property
    def thinking_switch(self) -> str | None:
        """The variable that turns reasoning on, if it is off unless asked for."""
        for name in _THINKING_SWITCHES:
            if self._try([_QUESTION], prompting=True, **{name: True}) not in ("", self._prompt):
                return name
        return None

    @cached_property
    def reasoning_tags(self) -> tuple[str, str] | None:
        """What stands around reasoning. None for a model that has none."""
        if re.search("</?think>", str(self._tokenizer.chat_template)):
            return THINK
        for answer in _ANSWER, _CALL:
            for way in self._ways(answer, _THOUGHT)[:2]:
                with_it, without = self._turn(way), self._turn(answer)
                before, found, after = with_it.partition(_THOUGHT)
                if found and "type" not in after[:12]:
                    # From the start of a tag, since two tags may start alike.
                    same = _shared_start(before, without)
                    start = len(re.sub(r"[<\[][^<>\[\]]*$", "", same))
                    return before[start:], after.removesuffix(without[start:])
        return None

    def with_reasoning(self, answer: Record, reasoning: str) -> Record | None:
        """The answer in the shape in which the template writes its reasoning, if there is one."""
        way = self._reasoning_ways["tool_calls" in answer]
        return None if way is None else self._ways(answer, reasoning)[way]

    @cached_property
    def _reasoning_ways(self) -> list[int | None]:
        """For an answer, and for a call."""

        def is_written(way: Record) -> bool:
            return _THOUGHT in (text := self._turn(way)) and not re.search(f"{_THOUGHT}['\"]", text)

        ways = (enumerate(self._ways(answer, _THOUGHT)) for answer in (_ANSWER, _CALL))
        return [next((index for index, way in each if is_written(way)), None) for each in ways]

    def _ways(self, answer: Record, reasoning: str) -> list[Record]:
        """As a key, as a part of the content, and between tags in its text."""
        parts = [
            {"type": "thinking", "thinking": reasoning},
            {"type": "text", "text": answer["content"]},
        ]
        ways = [{**answer, REASONING: reasoning}, {**answer, "content": parts}]
        if "</think>" in str(self._tokenizer.chat_template) or self._prompt.endswith(THINK[0]):
            ways.append({**answer, "content": reasoning.join(THINK) + answer["content"]})
        return ways

    def _turn(self, answer: Record) -> str:
        try:
            tools = _TOOLS if "tool_calls" in answer else None
            return self.render([_QUESTION, answer], tools, thinking=True)
        except BadRowError:
            return ""

    @cached_property
    def _markers(self) -> set[str]:
        heading = self._prompt.partition(_QUESTION["content"])[2].strip()
        found = {*self._control.findall(self._prompt), *_TAG.findall(self._prompt), heading}
        # A question may well speak of these: <s> is also HTML.
        return found - {"", "<s>", "</s>", "<think>", "</think>"}

    def is_applied_to(self, text: str) -> bool:
        start = self._tokenizer.bos_token
        return bool(start and text.startswith(start)) or any(m in text for m in self._markers)

    def spelled_out(self) -> list[str]:
        """What looks like a control token, and is none to the tokenizer."""
        tags = dict.fromkeys(_TAG.findall(self._sample))
        return [tag for tag in tags if not self._control.fullmatch(tag)]
