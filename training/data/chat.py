"""Finds the assistant's answers in what a chat template writes.

Few templates mark them, and searching for an answer's text finds it in the question too. Many write
a turn differently once it is no longer the last. So each answer is swapped for a mark, and what
changes in the whole conversation's text is the answer.
"""

import bisect
import re
from collections.abc import Iterator
from typing import Any

from zerolab.training.data.formats import BadRowError, Chat, Record
from zerolab.training.errors import RunError

_MARK = "\U0010fffd"  # of private use, so no template trims or escapes it
_MARKED = {"role": "assistant", "content": _MARK}
_ALIKE = 8
"""The most characters in which two tags, such as <think> and <tool_call>, start alike."""


class Template:
    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise RunError(
                "the data is chat, and the model has no chat template; use its instruction-tuned "
                "version, put a chat_template.jinja in its folder, or write prompt and completion"
            )
        self._tokenizer = tokenizer
        controls = sorted(tokenizer.get_added_vocab(), key=len, reverse=True)
        self._control = re.compile(rf"\s*(?:{'|'.join(map(re.escape, controls)) or '(?!)'})")
        try:
            sample = self._render([{"role": "user", "content": "?"}, _MARKED], None)
        except BadRowError as error:
            raise RunError(f"even one question with its answer {error}") from None
        self._last_closing = closing = sample.partition(_MARK)[2]
        end, control = tokenizer.eos_token, self._control.search(closing)
        self._closings = [
            *(["".join(closing.partition(end)[:2])] if end and end in closing else []),
            closing[: control.end()] if control else closing.rstrip(),
        ]
        # Or the model would never learn to stop.
        self._added_end = "" if control else end or ""

    def text(self, chat: Chat) -> str:
        text = self._render(chat.messages, chat.tools)
        return text + self._added_end if chat.messages[-1]["role"] == "assistant" else text

    def answers(self, chat: Chat, text: str) -> Iterator[tuple[int, int]]:
        """Where each starts and ends in `text`, with the token that ends its turn."""
        last = len(chat.messages) - 1
        added = self._added_end if chat.messages[last]["role"] == "assistant" else ""
        written = text.removesuffix(added)
        for index in chat.answers:
            start, end = self._answer(chat, index, written)
            yield start, len(text) if added and index == last else end

    def _answer(self, chat: Chat, index: int, text: str) -> tuple[int, int]:
        earlier, (message, *later) = chat.messages[:index], chat.messages[index:]
        prompt = self._render(earlier, chat.tools, prompting=True) if earlier else None
        if "tool_calls" in message:
            return self._call(chat, index, text, prompt or "")
        before, found, after = self._render([*earlier, _MARKED, *later], chat.tools).partition(
            _MARK
        )
        if not found or _MARK in text:
            raise _not_found(index)
        start, end = _shared(before, text), len(text) - _shared(after[::-1], text[::-1])
        # What the model must write after the prompt, such as <think>, is part of its answer.
        if prompt and text.startswith(prompt) and self._prompts(earlier, chat, prompt, before):
            start = min(start, len(prompt))
        return start, self._end_of_turn(text, end)

    def _end_of_turn(self, text: str, end: int) -> int:
        for closing in self._closings:
            if closing and text.startswith(closing, end):
                return end + len(closing)
        control = self._control.match(text, end)
        return control.end() if control else end

    def _prompts(self, earlier: list[Record], chat: Chat, prompt: str, before: str) -> bool:
        """Whether the prompt has the turn's heading. Some templates ignore the request for it."""
        return prompt == before or prompt != self._render(earlier, chat.tools)

    def _call(self, chat: Chat, index: int, text: str, prompt: str) -> tuple[int, int]:
        """A call has no content to swap, and the tool's reply depends on it."""
        until = self._render(chat.messages[: index + 1], chat.tools)
        turn = until[_shared(prompt, until) :].removesuffix(self._last_closing)
        if not all(_function(call) in turn for call in chat.messages[index]["tool_calls"]):
            raise BadRowError("has tool_calls, which the model's chat template would leave out")
        closed = not until.endswith(self._last_closing)  # by a token that only calls have
        start = _shared(prompt, text)
        # Text at its start, such as empty reasoning, may be there only while the turn is the last.
        for skipped in (0, *(found.end() for found in re.finditer(r"\s+", turn))):
            call = turn[skipped:]
            at = text.rfind(call, max(0, start - _ALIKE), start + len(call))
            if call.strip() and at >= 0:
                end = at + len(call)
                return at, end if closed else self._end_of_turn(text, end)
        raise _not_found(index)

    def _render(self, messages: list[Record], tools: Any, prompting: bool = False) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=prompting
            )
        except Exception as error:  # a template is a program, and fails as it likes
            raise BadRowError(f"is refused by the model's chat template: {error}") from None
        return text


def loses_reasoning(chat: Chat, text: str) -> bool:
    """Templates drop that of earlier answers by design. Some drop the last one's too."""
    reasoning, found, _ = chat.messages[chat.answers[-1]]["content"].partition("</think>")
    return bool(found) and reasoning.rpartition("<think>")[2].strip() not in text


def _function(call: Any) -> str:
    function = call.get("function", call) if isinstance(call, dict) else None
    return str(function.get("name", "")) if isinstance(function, dict) else ""


def _shared(one: str, other: str) -> int:
    """How many characters they start with in common."""
    lengths = range(1, len(one) + 1)
    return bisect.bisect(lengths, False, key=lambda length: not other.startswith(one[:length]))


def _not_found(index: int) -> BadRowError:
    return BadRowError(
        f"has an answer, message {index + 1}, that cannot be found in what the model's chat "
        "template writes; remove it, or write the row as prompt and completion"
    )
