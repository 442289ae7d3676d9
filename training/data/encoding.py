"""Turns examples into rows of tokens, says which are learned, and applies `long_rows`."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from zerolab.training.contract.jobs import Train
from zerolab.training.data.conversation_rows import Draft, in_parts, tokenise_chat
from zerolab.training.data.formats import Chat, Example, Pair
from zerolab.training.data.left_out import LeftOut
from zerolab.training.data.preferences import Preference
from zerolab.training.data.token_files import Row
from zerolab.training.data.tokenizer import RunTokenizer
from zerolab.training.data.validate import Reading
from zerolab.training.data.values import BadRowError

_BATCH_CHARACTERS = 100_000

Encoded = tuple[str, Iterable[Row]]
"""An example's place, and its rows."""


class Encoder:
    def __init__(self, tokenizer: RunTokenizer, run: Train, reading: Reading) -> None:
        self._tokenizer, self._reading = tokenizer, reading
        self._limit, self._long_rows = run.sequence_length, run.long_rows
        self.lengths: Counter[int] = Counter()
        """How many examples have each length, before `long_rows` is applied."""
        self.stops: set[str] = set()
        """The tokens that have ended an answer."""
        self.templated_pairs = 0

    def rows(self, examples: Iterable[tuple[str, Example | Preference]]) -> Iterator[Encoded]:
        texts: list[tuple[str, str]] = []
        characters = 0
        for place, example in examples:
            if not isinstance(example, str):
                try:
                    yield place, self._answered(place, example)
                except BadRowError as error:
                    self._reading.fault(place, error)
                continue
            texts.append((place, example))
            if (characters := characters + len(example)) >= _BATCH_CHARACTERS:
                yield from self._plain(texts)
                texts, characters = [], 0
        yield from self._plain(texts)

    def _plain(self, texts: list[tuple[str, str]]) -> Iterator[Encoded]:
        tokenizer = self._tokenizer
        short = [text for _, text in texts if tokenizer.is_short(text)]
        encoded = iter(tokenizer.encode(short) if short else ())
        for place, text in texts:
            if tokenizer.is_short(text):
                yield place, self._text_rows(place, [ids := next(encoded)], len(ids))
            elif self._long_rows in (None, "split"):
                yield place, self._text_rows(place, (ids for ids, _ in tokenizer.windows(text)), 0)
            else:
                ids, length = tokenizer.measured(text, self._limit)
                yield place, self._text_rows(place, [ids], length)

    def _text_rows(self, place: str, parts: Iterable[list[int]], length: int) -> Iterator[Row]:
        if self._long_rows in (None, "split"):
            yield from self._split(place, parts)
            return
        [ids] = parts
        framed = self._framed(ids)
        draft = Draft(framed, [True] * len(framed), length + len(framed) - len(ids))
        yield from self._fitted(place, [draft], draft.length)

    def _split(self, place: str, parts: Iterable[list[int]]) -> Iterator[Row]:
        """A row's first token is never learned, so each starts with the tokenizer's start token,
        or with the last token of the row before."""
        start = self._tokenizer.frame[0][: self._limit - 1]
        waiting: list[int] = []
        length = 0
        for part in self._framed_parts(parts):
            waiting, length = waiting + part, length + len(part)
            while len(waiting) > self._limit:
                row, rest = waiting[: self._limit], waiting[self._limit :]
                yield _row(row, [True] * len(row))
                waiting = (start or row[-1:]) + rest
        yield _row(waiting, [True] * len(waiting))
        self.lengths[length] += 1
        if length > self._limit:
            self._reading.note(place, f"split into rows of up to {self._limit} tokens")

    def _framed_parts(self, parts: Iterable[list[int]]) -> Iterator[list[int]]:
        part: list[int] = []
        for number, part in enumerate(parts):
            yield part if number else self._start_before(part) + part
        yield self._end_after(part)

    def _start_before(self, ids: list[int]) -> list[int]:
        start = self._tokenizer.frame[0]
        return [] if ids[: len(start)] == start else start

    def _end_after(self, ids: list[int]) -> list[int]:
        end = self._tokenizer.frame[1]
        return [] if ids[-1:] == end[-1:] else end

    def _framed(self, ids: list[int]) -> list[int]:
        return self._start_before(ids) + ids + self._end_after(ids)

    def _answered(self, place: str, example: Pair | Chat | Preference) -> list[Row]:
        if isinstance(example, Preference):
            return self._preference(place, example)
        if isinstance(example := self._for_the_model(place, example), Chat):
            return self._chat(place, example)
        draft = self._pair(example)
        return self._fitted(place, [draft], draft.length)

    def _for_the_model(self, place: str, example: Pair | Chat) -> Pair | Chat:
        """A prompt and its answer are a conversation, if the model has a template."""
        if isinstance(example, Chat):
            return example
        if example.as_chat and self._tokenizer.inner.chat_template:
            questions = (m["content"] for m in example.as_chat.messages if m["role"] == "user")
            if not any(map(self._tokenizer.template.is_applied_to, questions)):
                self.templated_pairs += 1
                return example.as_chat
            self._reading.note(place, "taken as written, since they hold the template's tokens")
        if example.has_reasoning:
            self._reading.note(place, "with reasoning, which is left out without a chat template")
        return example

    def _preference(self, place: str, example: Preference) -> list[Row]:
        """A pair is kept or dropped as a whole."""
        sides = {False: example.chosen, True: example.rejected}
        drafts = {is_rejected: self._judged(place, s) for is_rejected, s in sides.items() if s}
        first, *others = drafts.values()
        if others and first.ids[: self._limit] == others[0].ids[: self._limit]:
            is_cut = first.length > self._limit
            self.lengths[first.length] += 1
            self._reading.dropped["too_long" if is_cut else "same_answers"].add(place)
            return []
        rows = self._fitted(place, list(drafts.values()), max(d.length for d in drafts.values()))
        if 0 < len(rows) < len(drafts):
            self._reading.dropped["too_long"].add(place)
            return []
        return [replace(row, is_rejected=flag) for row, flag in zip(rows, drafts, strict=False)]

    def _judged(self, place: str, answer: Pair | Chat) -> Draft:
        if isinstance(answer := self._for_the_model(place, answer), Pair):
            return self._pair(answer)
        found = tokenise_chat(self._tokenizer, answer, self._limit)
        if len(found.drafts) != 1:
            raise BadRowError(
                "has answers that the chat template cannot prompt for in one row; "
                "compare one answer to a question with another"
            )
        [draft] = found.drafts
        if found.overflow is None:
            for note in sorted(self._left_out.parts(answer, found.turns)):
                self._reading.note(place, note)
        self.stops.update(turn.end for turn in found.turns)
        # TRL also scores the space that a template writes after the last answer.
        draft.learned[draft.length :] = [True] * len(draft.learned[draft.length :])
        return replace(draft, length=found.length)

    def _pair(self, pair: Pair) -> Draft:
        """As one text, so that a space at the prompt's end may join the answer's first word."""
        prompt, prompt_length = self._tokenizer.measured(pair.prompt, self._limit)
        ids, length = self._tokenizer.measured(pair.prompt + pair.answer, self._limit)
        shared = sum(1 for _ in itertools.takewhile(bool, map(int.__eq__, prompt, ids)))
        framed = self._framed(ids)
        unlearned = len(self._start_before(ids)) + shared
        if prompt_length > self._limit:
            unlearned = len(framed)
        learned = [at >= unlearned for at in range(len(framed))]
        return Draft(framed, learned, length + len(framed) - len(ids))

    def _chat(self, place: str, chat: Chat) -> list[Row]:
        if self._long_rows == "split":
            parts = list(in_parts(self._tokenizer, chat, self._limit))
        else:
            parts = [(chat, tokenise_chat(self._tokenizer, chat, self._limit))]
        if not parts[0][1].turns:
            self._reading.dropped["empty"].add(place)
            return []
        drafts = [draft for _, found in parts for draft in found.drafts]
        rows = self._fitted(place, drafts, max(found.length for _, found in parts))
        notes = set()
        for part, found in parts if rows else ():
            # What follows an overflow is counted as cut.
            kept = part.messages if found.overflow is None else part.messages[: found.overflow + 1]
            notes |= self._left_out.parts(Chat(kept, part.answers, part.tools), found.turns)
            self.stops.update(turn.end for turn in found.turns)
            if any(turn.is_switched for turn in found.turns):
                switch = self._tokenizer.template.thinking_switch
                notes.add(f"prompted with {switch}=true, which their reasoning needs at inference")
            if found.drafts[1:]:
                notes.add("split between answers, since the template rewrites earlier turns")
        if rows and parts[1:]:
            notes.add(f"split between questions into rows of up to {self._limit} tokens")
        for note in sorted(notes):
            self._reading.note(place, note)
        return rows

    @functools.cached_property
    def _left_out(self) -> LeftOut:
        return LeftOut(self._tokenizer.template)

    def _fitted(self, place: str, drafts: list[Draft], length: int) -> list[Row]:
        self.lengths[length] += 1
        rows = [_row(draft.ids[: self._limit], draft.learned[: self._limit]) for draft in drafts]
        if length <= self._limit:
            return rows
        rows = [row for row in rows if row.learned.any() and self._long_rows == "cut"]
        if rows:
            self._reading.note(place, f"cut at {self._limit} tokens")
        else:
            self._reading.dropped["too_long"].add(place)
        return rows


def _row(ids: list[int], learned: list[bool]) -> Row:
    mask = np.array(learned, np.bool_)
    mask[:1] = False
    return Row(np.array(ids, np.int32), mask)
