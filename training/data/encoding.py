"""Turns examples into tokens, and says which of them are learned."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zerolab.training.data.chat import Template, loses_reasoning
from zerolab.training.data.formats import BadRowError, Chat, Example, Pair
from zerolab.training.data.token_files import Row
from zerolab.training.data.validate import Reading, Tally
from zerolab.training.errors import RunError

_BATCH_CHARACTERS = 100_000


class Encoder:
    def __init__(self, tokenizer: Any, sequence_length: int, reading: Reading) -> None:
        self._tokenizer, self._length, self._reading = tokenizer, sequence_length, reading
        self.cut = Tally()
        self.cut_off = Tally()
        """Dropped, since none of the answer is within `sequence_length`."""
        self.without_reasoning = Tally()

    def rows(self, examples: Iterable[tuple[str, Example]]) -> Iterator[Row]:
        texts: list[tuple[str, str]] = []
        characters = 0
        for place, example in examples:
            if not isinstance(example, str):
                yield from self._answered(place, example)
                continue
            texts.append((place, example))
            if (characters := characters + len(example)) >= _BATCH_CHARACTERS:
                yield from self._plain(texts)
                texts, characters = [], 0
        if texts:
            yield from self._plain(texts)

    def _plain(self, texts: list[tuple[str, str]]) -> Iterator[Row]:
        encoded = self._tokenizer([text for _, text in texts], verbose=False)["input_ids"]
        for (place, _), ids in zip(texts, encoded, strict=True):
            whole = self._ended(ids)
            if len(whole) > self._length:
                self.cut.add(place)
            kept = np.array(whole[: self._length], np.int32)
            yield Row(kept, np.arange(len(kept)) > 0)

    def _answered(self, place: str, example: Pair | Chat) -> Iterator[Row]:
        try:
            ids, learned = (
                self._pair(example) if isinstance(example, Pair) else self._chat(place, example)
            )
        except BadRowError as error:
            self._reading.fault(place, error)
            return
        learned[:1] = False
        if not learned[: self._length].any():
            self.cut_off.add(place)
            return
        if len(ids) > self._length:
            self.cut.add(place)
        yield Row(np.array(ids[: self._length], np.int32), learned[: self._length])

    def _pair(self, pair: Pair) -> tuple[list[int], NDArray[np.bool_]]:
        """As one text: apart, many tokenizers would put a space before the answer."""
        start = self._tokenizer.bos_token
        has_start = bool(start) and pair.prompt.startswith(start)
        ids, spans = self._encode(pair.prompt + pair.answer, special=not has_start)
        ids = self._ended(ids)
        in_prompt = itertools.takewhile(lambda end: end <= len(pair.prompt), spans[:, 1])
        return ids, np.arange(len(ids)) >= sum(1 for _ in in_prompt)

    def _chat(self, place: str, chat: Chat) -> tuple[list[int], NDArray[np.bool_]]:
        text = self._template.text(chat)
        if loses_reasoning(chat, text):
            self.without_reasoning.add(place)
        ids, spans = self._encode(text, special=False)  # the template writes them
        starts, ends = spans[: self._length].T
        learned = np.zeros(len(starts), np.bool_)
        for start, end in self._template.answers(chat, text):
            if start >= ends.max(initial=0):
                break
            learned |= (ends > start) & (starts < end)
        return ids, learned

    @functools.cached_property
    def _template(self) -> Template:
        return Template(self._tokenizer)

    def _encode(self, text: str, special: bool) -> tuple[list[int], NDArray[np.int64]]:
        """The tokens, and the characters at which each starts and ends."""
        if not self._tokenizer.is_fast:
            raise RunError(
                "the model's tokenizer cannot say where in a text its tokens are, which a loss on "
                "the answers needs; give the model a tokenizer.json, or write the rows as text"
            )
        found = self._tokenizer(
            text, add_special_tokens=special, return_offsets_mapping=True, verbose=False
        )
        return found["input_ids"], np.array(found["offset_mapping"], np.int64).reshape(-1, 2)

    def _ended(self, ids: list[int]) -> list[int]:
        end = self._tokenizer.eos_token_id
        return ids if end is None or ids[-1:] == [end] else [*ids, end]
