"""Each answer of a conversation as it would be generated: its prompt, and what must follow.

Many templates write a turn differently once it is no longer the last, so the text of a whole
conversation is not what the model meets at inference. The prompt is therefore rendered for each
answer, as a server does it, and the answer is taken from the conversation that ends with it.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from zerolab.training.data.formats import Chat
from zerolab.training.data.messages import REASONING, split_reasoning
from zerolab.training.data.template import MARK, Template
from zerolab.training.data.values import BadRowError, Record, as_json

# A tag is one piece, since two such as <think> and <tool_call> start alike.
_PIECE = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)


@dataclass(frozen=True)
class Turn:
    index: int
    """Of its message."""
    prompt: str
    answer: str
    """Up to and with the token that ends it."""
    end: str
    """That token."""
    trailing: str
    """The space that the template writes after it."""
    is_switched: bool
    """Whether the prompt has the template's reasoning turned on, against its default."""


def turns(template: Template, chat: Chat) -> Iterator[Turn]:
    for index in chat.answers:
        if turn := turn_at(template, chat, index):
            yield turn


def turn_at(template: Template, chat: Chat, index: int) -> Turn | None:
    """None for a greeting, for which the template has no prompt."""
    earlier = chat.messages[:index]
    reasoning, answer = taken_apart(template, chat.messages[index])
    thinking = bool(reasoning and template.thinking_switch)
    try:
        prompt = template.render(earlier, chat.tools, prompting=True, thinking=thinking)
    except BadRowError:
        if any(message["role"] == "user" for message in earlier):
            raise
        return None
    opening, closing = (tag.strip() for tag in template.reasoning_tags or ("", ""))
    is_open = bool(opening) and prompt.rstrip().endswith(opening)
    if closing and prompt.rstrip().endswith(closing):  # the conversation has turned it off
        reasoning = ""
    shaped = template.with_reasoning(answer, reasoning) if reasoning else None
    text, is_whole = _after_prompt(template, earlier, shaped or answer, chat, prompt, thinking)
    if template.reasoning_tags and not shaped and (reasoning or (is_open and not is_whole)):
        before, after = template.reasoning_tags
        # In place of any empty reasoning that the template has written.
        text = re.sub(rf"^\s*({re.escape(opening)})?\s*{re.escape(closing)}\s*", "", text)
        text = f"{'' if is_open else before}{reasoning}{after}{text}"
    elif is_open and closing not in text:
        text = f"\n{closing}\n\n{text}"
    ending = template.call_ending if "tool_calls" in answer else template.ending
    end = ending.token
    # The last one, if the answer itself spells that token.
    body, found, rest = (
        text.rpartition(end) if end and end in as_json(answer) else _until(text, end)
    )
    if not (ending.is_written and found):
        body, rest = text.rstrip() + ending.lead, ""
    return Turn(index, prompt, body + end, end, rest if rest.isspace() else "", thinking)


def _until(text: str, end: str) -> tuple[str, str, str]:
    return text.partition(end) if end else (text, "", "")


def taken_apart(template: Template, message: Record) -> tuple[str, Record]:
    """An answer's reasoning, and the answer without it.

    To a model that has no reasoning, a <think> part is text like any other.
    """
    answer = {key: value for key, value in message.items() if key != REASONING}
    if not template.reasoning_tags:
        return "", answer
    inline, content = split_reasoning(message["content"])
    parts = dict.fromkeys(filter(None, (message.get(REASONING, "").strip(), inline)))
    return "\n\n".join(parts), {**answer, "content": content}


def _after_prompt(
    template: Template,
    earlier: list[Record],
    answer: Record,
    chat: Chat,
    prompt: str,
    thinking: bool,
) -> tuple[str, bool]:
    """What the template writes for the answer, and whether it has all of the prompt before it."""
    text = template.render([*earlier, answer], chat.tools, thinking=thinking)
    if text.startswith(prompt):
        return text[len(prompt) :], True
    # The two may differ anywhere, so they are compared only from the end of the last message.
    marked = [*earlier[:-1], {**earlier[-1], "content": earlier[-1]["content"] + MARK}]
    asked = template.render(marked, chat.tools, prompting=True, thinking=thinking)
    answered = template.render([*marked, answer], chat.tools, thinking=thinking)
    if MARK not in asked or MARK not in answered:
        raise BadRowError(
            f"has a message, number {len(earlier)}, that the model's chat template leaves out; "
            "remove it, or set another chat_template"
        )
    heading, text = asked.partition(MARK)[2], answered.partition(MARK)[2]
    shared = 0
    for one, other in zip(_PIECE.finditer(heading), _PIECE.finditer(text), strict=False):
        if one[0] != other[0]:
            break
        shared = one.end()
    return text[shared:], shared == len(heading)
