"""A conversation's rows of tokens. Answers share a row while each prompt goes on from the last."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from zerolab.training.data.chat import Turn, turn_at
from zerolab.training.data.formats import Chat
from zerolab.training.data.tokenizer import RunTokenizer

_MEASURED_TURNS = 16
"""Of a conversation that is too long already, only so many last turns are still rendered."""


@dataclass
class Draft:
    """A row before `sequence_length` is applied."""

    ids: list[int] = field(default_factory=list)
    learned: list[bool] = field(default_factory=list)
    length: int = 0
    """Up to its last learned token. Of a huge row, `ids` has only the start."""


@dataclass
class Tokenised:
    drafts: list[Draft] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    length: int = 0
    """The `sequence_length` that would keep it whole."""
    overflow: int | None = None
    """The first answer that ends beyond `sequence_length`."""


def tokenise_chat(tokenizer: RunTokenizer, chat: Chat, limit: int) -> Tokenised:
    found = Tokenised()
    for number, index in enumerate(chat.answers):
        is_over = found.overflow is not None
        if is_over and number < len(chat.answers) - _MEASURED_TURNS:
            continue
        if not (turn := turn_at(tokenizer.template, chat, index)):
            continue
        prompt, prompt_length = tokenizer.measured(turn.prompt, limit)
        answer, answer_length = tokenizer.measured(turn.answer, limit, after=turn.prompt)
        found.length = max(found.length, length := prompt_length + answer_length)
        if is_over:
            continue
        if length > limit:
            found.overflow = index
        last = found.drafts[-1] if found.drafts else None
        if not last or prompt[: len(last.ids)] != last.ids:
            found.drafts.append(last := Draft())
        last.learned += [False] * (len(prompt) - len(last.ids)) + [True] * len(answer)
        last.ids, last.length = prompt + answer, length
        found.turns.append(turn)
    if found.turns and found.overflow is None and (turn := found.turns[-1]).trailing:
        trailing, _ = tokenizer.measured(turn.trailing, limit, after=turn.answer)
        found.drafts[-1].ids += trailing
        found.drafts[-1].learned += [False] * len(trailing)
    return found


def in_parts(tokenizer: RunTokenizer, chat: Chat, limit: int) -> Iterator[tuple[Chat, Tokenised]]:
    """Starts again, under the system prompt, at the question whose answer would not fit.

    If one exchange is too long alone, its part is the last, and has an overflow.
    """
    while True:
        found, messages = tokenise_chat(tokenizer, chat, limit), chat.messages
        questions = [at for at in range(found.overflow or 0) if messages[at]["role"] == "user"]
        if len(questions) < 2:
            yield chat, found
            return
        first, start = questions[0], questions[-1]
        if earlier := [index for index in chat.answers if index < start]:
            part = Chat(messages[: earlier[-1] + 1], earlier, chat.tools)
            yield part, tokenise_chat(tokenizer, part, limit)
        systems = [message for message in messages[:first] if message["role"] == "system"]
        later = [index - start + len(systems) for index in chat.answers if index > start]
        chat = Chat([*systems, *messages[start:]], later, chat.tools)
