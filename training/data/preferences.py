"""Rows that say which answers are better: pairs, or for KTO single answers with a label.

Each answer is read as the supervised row that it would make, so every format of those works here.
"""

import os
from dataclasses import dataclass, replace
from typing import Any

from zerolab.training.contract.data_settings import DataFormat
from zerolab.training.contract.settings import MethodName
from zerolab.training.data.formats import Chat, Fields, Pair, example_of, formats_of, turns_in
from zerolab.training.data.messages import message_of
from zerolab.training.data.values import (
    MAP_COLUMNS,
    BadRowError,
    Record,
    is_filled,
    lacks,
    shown,
    truth_of,
)

_SIDES = ("chosen", "rejected")
_CONVERSATIONS = ("messages", "conversations")
_ANSWERS = ("completion", "output", "text")


class SameAnswersError(BadRowError):
    """A pair from which nothing can be learned."""


@dataclass(frozen=True)
class Preference:
    """Has both, or for KTO either one."""

    chosen: Pair | Chat | None = None
    rejected: Pair | Chat | None = None


def preference_of(row: Fields, method: MethodName, given: DataFormat | None) -> Preference:
    record = row.record
    if method == "kto" and not any(is_filled(record.get(side)) for side in _SIDES):
        return _labelled(row, given)
    if missing := [side for side in _SIDES if side not in record]:
        hint = "; rows with a label are for method: kto" * ("label" in record)
        fix = "use method: sft, or name its answers, like columns: {chosen: good, rejected: bad}"
        raise BadRowError(f"{lacks(record, shown(missing[0]), fix)}{hint}")
    row.read.update(_SIDES)
    if not any(key in record for key in (*_CONVERSATIONS, "prompt", "instruction")) and all(
        isinstance(record[side], str) and not turns_in(record[side]) for side in _SIDES
    ):
        return _with_common_start(row)
    chosen, rejected = (_answer(row, _as_supervised(row, side), given) for side in _SIDES)
    if chosen == rejected:
        raise SameAnswersError
    if isinstance(chosen, Pair) and isinstance(rejected, Pair):
        return Preference(_as_last_answer(chosen), _as_last_answer(rejected))
    chats = [_answer(row, _as_supervised(row, side), "chat") for side in _SIDES]
    return Preference(*_from_first_difference(*chats))


def _labelled(row: Fields, given: DataFormat | None) -> Preference:
    if "label" not in row.record:
        raise lacks(row.record, '"label", or "chosen" and "rejected"')
    label = row.record["label"]
    # Here it can only say whether the answer is desirable, so 1 and yes will do too.
    if (is_desirable := truth_of("train", label)) is None:
        raise BadRowError(f'has {shown(label)} as its "label"; write true or false')
    record = {key: value for key, value in row.record.items() if key not in ("label", "text")}
    answer = _as_last_answer(_answer(row, record, given))
    return Preference(chosen=answer) if is_desirable else Preference(rejected=answer)


def _answer(row: Fields, record: Record, given: DataFormat | None) -> Any:
    if not (fitting := formats_of(record)):
        raise BadRowError(f'has no "prompt" or "messages" for its answer; {MAP_COLUMNS}')
    own = Fields(record)
    example = example_of(own, given or fitting[0], bool(given))
    row.read |= own.read
    return example


def _as_supervised(row: Fields, side: str) -> Record:
    record = {k: value for k, value in row.record.items() if k not in (*_SIDES, *_ANSWERS)}
    # In a table, ShareGPT's one message is a JSON object.
    turns = turns_in(row.record[side]) or turns_in(f"[{row.record[side]}]")
    prompt = turns_in(record.get("prompt"))
    if turns and message_of(turns[0], 1)[0]["role"] != "assistant" and not prompt:
        # The whole conversation, which a column beside it may repeat in part.
        row.read.add("prompt")
        kept = {key: record[key] for key in record.keys() - {*_CONVERSATIONS, "prompt"}}
        return kept | {"messages": turns}
    if is_filled(record.get("prompt")):
        kept = {key: record[key] for key in record.keys() - set(_CONVERSATIONS)}
        return kept | {"completion": turns or row.record[side]}
    if key := next((key for key in _CONVERSATIONS if is_filled(record.get(key))), None):
        earlier = row.list(key)
        if message_of(earlier[-1], len(earlier))[0]["role"] == "assistant":
            raise BadRowError(
                f'has an answer at the end of "{key}", beside "chosen" and "rejected"; remove it'
            )
        answer = turns or [{"role": "assistant", "content": row.text(side, needed=True)}]
        return record | {key: [*earlier, *answer]}
    return record | {"completion" if "prompt" in record else "output": turns or row.record[side]}


def _with_common_start(row: Fields) -> Preference:
    """Two whole texts, as in Anthropic's HH-RLHF. The prompt is the words that they share."""
    texts = [row.text(side, needed=True) for side in _SIDES]
    if texts[0] == texts[1]:
        raise SameAnswersError
    shared = os.path.commonprefix(texts)  # noqa: RUF071 - these are not paths
    if not (prompt := shared[: max(map(shared.rfind, " \n"), default=0) + 1].rstrip()):
        raise BadRowError(
            f'has no "prompt", and its "chosen" and "rejected" do not start with one; {MAP_COLUMNS}'
        )
    return Preference(*(Pair(prompt, text[len(prompt) :]) for text in texts))


def _as_last_answer(example: Pair | Chat) -> Pair | Chat:
    """Only what follows the last question is judged."""
    if isinstance(example, Pair):
        as_chat = example.as_chat and _as_last_answer(example.as_chat)
        assert not isinstance(as_chat, Pair)
        return replace(example, as_chat=as_chat)
    before = example.messages[: example.answers[-1]]
    asked = max((at for at, each in enumerate(before) if each["role"] == "user"), default=-1)
    return replace(example, answers=[at for at in example.answers if at > asked])


def _from_first_difference(chosen: Chat, rejected: Chat) -> list[Chat]:
    pairs = zip(chosen.messages, rejected.messages, strict=False)
    start = next((at for at, (one, other) in enumerate(pairs) if one != other), None)
    if start is None:
        raise SameAnswersError
    if start not in chosen.answers or start not in rejected.answers:
        raise BadRowError(
            f'has "chosen" and "rejected" that first differ in message {start + 1}, which is not '
            "an answer in both; give them the same prompt"
        )
    return [
        replace(chat, answers=[at for at in chat.answers if at >= start])
        for chat in (chosen, rejected)
    ]
