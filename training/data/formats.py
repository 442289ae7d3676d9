"""What a row of data means: a text, a prompt with its answer, or a conversation.

Rows come here under zerolab's keys. Each reader says which of them it has read.
"""

from dataclasses import dataclass
from typing import Any

from zerolab.training.contract.data_settings import FLAG_KEYS, DataFormat
from zerolab.training.data.messages import REASONING, link_calls, message_of, tool_of
from zerolab.training.data.values import (
    BadRowError,
    EmptyRowError,
    MaskedRowError,
    Record,
    as_json,
    as_text,
    flags_in,
    is_filled,
    lacks,
    list_at,
    parsed,
    shown,
    truth_of,
)

# In the order in which they are tried. `text` is first, since it has always won over other keys.
KEYS: tuple[tuple[DataFormat, tuple[str, ...]], ...] = (
    ("text", ("text",)),
    ("chat", ("messages",)),
    ("chat", ("conversations",)),
    ("completion", ("prompt", "completion")),
    ("alpaca", ("instruction", "output")),
)
WANTED = (
    '"text", "messages", "conversations", "prompt" and "completion", or "instruction" and "output"'
)

# Stanford Alpaca's wording, which models tuned on this format expect to the letter.
_ALPACA = (
    "Below is an instruction that describes a task{}. "
    "Write a response that appropriately completes the request."
)
_ALPACA_INPUT = ", paired with an input that provides further context"


@dataclass(frozen=True)
class Chat:
    messages: list[Record]
    answers: list[int]
    """Which of the messages are learned."""
    tools: list[Record] | None = None


@dataclass(frozen=True)
class Pair:
    prompt: str
    answer: str
    as_chat: Chat | None = None
    """What a model with a chat template gets in its place, unless the format was given."""
    has_reasoning: bool = False
    """Only `as_chat` has a place for it."""


Example = str | Pair | Chat


class Fields:
    """A row, which keeps track of the keys that are read."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.read = set(FLAG_KEYS)

    def get(self, key: str) -> Any:
        self.read.add(key)
        return self.record.get(key)

    def list(self, key: str) -> list[Any]:
        self.read.add(key)
        try:
            return list_at(self.record, key)
        except BadRowError as error:
            raise BadRowError(f"{error}{_or_ignore(key)}") from None

    def text(self, key: str, needed: bool = False) -> str:
        if needed and key not in self.record:
            raise lacks(self.record, f'"{key}"')
        value = self.get(key)
        if key == "context" and isinstance(value, list) and all(isinstance(v, str) for v in value):
            value = "\n\n".join(value)  # passages
        if (text := as_text(value)) is None or (key == "text" and text and text != value):
            fix = f"give it text, in quotes{_or_ignore(key)}"
            raise BadRowError(f'has {shown(value)} as its "{key}"; {fix}')
        if needed and not is_filled(text):
            raise EmptyRowError(f'has {shown(value)} as its "{key}"')
        return text if is_filled(text) else ""

    def context(self) -> str:
        return _paragraphs(self.text("input"), self.text("context"))


def _or_ignore(key: str) -> str:
    is_needed = any(key in keys for _, keys in KEYS)
    return "" if is_needed else f", or ignore the column with columns: {{{key}: null}}"


def formats_of(record: Record) -> list[DataFormat]:
    """Every format whose keys the row has. A table also has the columns that a row lacks."""
    named = [(name, keys) for name, keys in KEYS if all(key in record for key in keys)]
    filled = [(name, keys) for name, keys in named if all(is_filled(record[k]) for k in keys)]
    return [name for name, _ in filled or named]


def example_of(row: Fields, data_format: DataFormat, is_given: bool) -> Example:
    """`is_given` says whether the run names the format, which settles what would be unclear."""
    _check_flags(row.record, data_format)
    if data_format == "text":
        example: Example = _text(row, is_given)
    elif data_format == "chat" or _needs_a_template(row, data_format, is_given):
        example = _chat(row, data_format)
    else:
        prompt, answer = _alpaca(row) if data_format == "alpaca" else _completion(row)
        as_chat = None if is_given else _chat(row, data_format)
        example = Pair(prompt, answer, as_chat, bool(row.text("reasoning")))
    try:
        as_json([value for key, value in row.record.items() if key in row.read]).encode()
    except UnicodeEncodeError:
        raise BadRowError("has half of a character (a lone \\ud escape); remove it") from None
    return example


def refuse_preferences(record: Record) -> None:
    if found := [key for key in ("chosen", "rejected") if is_filled(record.get(key))]:
        raise BadRowError(
            f'has "{found[0]}", so it is preference data, which method: sft cannot learn from; '
            "set method: dpo, or to learn the chosen answers alone, columns: {completion: chosen}, "
            "or {messages: chosen} if that is the whole conversation"
        )


def _check_flags(record: Record, data_format: DataFormat) -> None:
    flags = flags_in(record)
    if "label" in record:  # a row that nobody has judged may be a bad one
        flags["label"] = record["label"]
    for key, value in flags.items():
        # Beside a text, a label is its class.
        if truth_of(key, value) is None or (key, data_format) == ("label", "text"):
            raise BadRowError(
                f'has {shown(value)} as its "{key}", and it is unclear whether the row is to be '
                'learned; say that with "train": true or false, or ignore the column with '
                f"columns: {{{key}: null}}"
            )
    if not all(truth_of(key, value) for key, value in flags.items()):
        raise MaskedRowError


def _paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def _text(row: Fields, is_given: bool) -> str:
    text = row.text("text", needed=True)
    for key in () if is_given else ("completion", "output", "messages", "conversations"):
        if (answer := _last_answer(row.record.get(key))) and answer not in text:
            raise BadRowError(
                f'has "text", and an answer, {shown(answer)}, that is not part of it; to learn '
                "that, set columns: {prompt: text} or {text: null}, and else data_format: text"
            )
    return text


def _last_answer(value: Any) -> str:
    try:
        turns = parsed(value, "")
        value = message_of(turns[-1], 0)[0]["content"] if isinstance(turns, list) else value
    except (BadRowError, IndexError):
        pass  # it is no conversation
    return (as_text(value) or "").strip()


def _needs_a_template(row: Fields, data_format: DataFormat, is_given: bool) -> bool:
    keys = ("prompt", "completion")
    if data_format == "completion" and any(turns_in(row.record.get(key)) for key in keys):
        return True
    found = next((key for key in ("history", "tools") if row.list(key)), None)
    if found and is_given:
        raise BadRowError(
            f'has "{found}", which {data_format} has no place for; set data_format: chat'
        )
    return bool(found)


def _completion(row: Fields) -> tuple[str, str]:
    prompt, answer = row.text("prompt", needed=True), row.text("completion", needed=True)
    before = _paragraphs(row.text("instruction"), row.context())
    return _paragraphs(row.text("system"), before, prompt), answer


def _alpaca(row: Fields) -> tuple[str, str]:
    instruction, answer = row.text("instruction", needed=True), row.text("output", needed=True)
    context = row.context()
    prompt = _paragraphs(
        row.text("system") or _ALPACA.format(_ALPACA_INPUT if context else ""),
        f"### Instruction:\n{instruction}",
        context and f"### Input:\n{context}",
        "### Response:\n",
    )
    return prompt, answer


def _chat(row: Fields, data_format: DataFormat) -> Chat:
    context, turns = _turns(row, data_format)
    read = [message_of(turn, number) for number, turn in enumerate([*context, *turns], 1)]
    messages = [message for message, _ in read]
    filled = [
        index
        for index, message in enumerate(messages[len(context) :], len(context))
        if message["role"] == "assistant"
        and (is_filled(message["content"]) or "tool_calls" in message)
    ]
    if any(m["role"] == "user" and not is_filled(m["content"]) for m in messages):
        raise EmptyRowError("has an empty question")
    if not filled:
        raise EmptyRowError("has no answer from the assistant")
    if not (answers := [index for index in filled if read[index][1]]):
        raise MaskedRowError
    if REASONING not in messages[filled[-1]] and (reasoning := row.text("reasoning")):
        messages[filled[-1]][REASONING] = reasoning
    system = {"role": "system", "content": row.text("system")}
    if system["content"] and messages[0] != system:
        messages, answers = [system, *messages], [index + 1 for index in answers]
    link_calls(messages)
    return Chat(messages, answers, [tool_of(tool) for tool in row.list("tools")] or None)


def _turns(row: Fields, data_format: DataFormat) -> tuple[list[Any], list[Any]]:
    """Those that are only context, and the others."""
    record = row.record
    keys = [key for key in ("messages", "conversations") if key in record]
    if keys and data_format == "chat":
        turns = next(filter(None, map(row.list, keys)), [])
        is_open = turns and message_of(turns[-1], len(turns))[0]["role"] != "assistant"
        if is_open and is_filled(record.get("completion")):
            return turns, _answer_turns(row, "completion")
        return [], turns
    is_alpaca = data_format == "alpaca" or "completion" not in record
    if is_alpaca and "instruction" in record:
        question, answer_key = _paragraphs(row.text("instruction", True), row.context()), "output"
    elif "prompt" not in record:
        raise lacks(record, '"messages"')
    elif context := turns_in(row.get("prompt")):
        answer = _answer_turns(row, "completion")
        return context, answer[len(context) :] if answer[: len(context)] == context else answer
    else:
        parts = row.text("instruction"), row.text("prompt", needed=True), row.context()
        question, answer_key = _paragraphs(*parts), "completion"
    asked = [*_history(row), {"role": "user", "content": question}]
    answer = _answer_turns(row, answer_key)
    # Preference data sets repeat the question in their answers' lists.
    return [], answer if answer[: len(asked)] == asked else [*asked, *answer]


def turns_in(value: Any) -> list[Any]:
    """Nothing if it is text. A table's cell has a list of messages as JSON."""
    if isinstance(value, str) and value.startswith("[{"):
        try:
            turns = turns_in(parsed(value, ""))
            return turns if all(message_of(turn, 0) for turn in turns) else []
        except BadRowError:
            return []
    return value if isinstance(value, list) else [value] if isinstance(value, dict) else []


def _answer_turns(row: Fields, key: str) -> list[Any]:
    return turns_in(row.get(key)) or [{"role": "assistant", "content": row.text(key, needed=True)}]


def _history(row: Fields) -> list[Any]:
    history = row.list("history")
    if all(isinstance(turn, dict) for turn in history):
        return history
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRowError('has a "history" that is not a list of [question, answer] pairs')
    return [
        {"role": role, "content": content}
        for pair in history
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]
