"""A run's tokenizer: the model's own, with the run's chat template and special tokens."""

import hashlib
import json
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from zerolab.training.contract.data_settings import CHATML
from zerolab.training.contract.spec import TrainContract
from zerolab.training.data import chatml
from zerolab.training.data.template import Template
from zerolab.training.errors import RunError

# A tokenizer takes some 400 bytes for each character that it is given at once.
_WINDOW_CHARACTERS = 2**15
_LEAD_CHARACTERS = 64
_COUNTED_TOKENS = 2**17
"""Beyond these, the length of a row that is not kept is estimated."""


class RunTokenizer:
    def __init__(self, contract: TrainContract, source: Path) -> None:
        """`source` is the model's folder, or its config.json."""
        from transformers import AddedToken, AutoTokenizer

        run, folder = contract.run, source if source.is_dir() else source.parent
        self.inner: Any = AutoTokenizer.from_pretrained(folder)
        self.model_stops = _stops_in(source, folder)
        given = (
            chatml.TEMPLATE if run.chat_template == CHATML else contract.submission.chat_template
        )
        if run.chat_template and not given:
            raise RunError("run.json lacks its chat template; start runs with `zerolab train`")
        self.has_new_template = bool(given and given.text != self.inner.chat_template)
        if given:
            self.inner.chat_template = given.text
        known, vocabulary = self.inner.get_added_vocab(), self.inner.get_vocab()
        wanted = dict.fromkeys([*(given.tokens if given else ()), *run.special_tokens])
        new = [AddedToken(t, special=True, normalized=False) for t in wanted if t not in known]
        self.inner.add_tokens(new, special_tokens=True)
        lacking = [token for token in wanted if token not in vocabulary]
        self.added = tuple(sorted(self.inner.convert_tokens_to_ids(lacking)))
        self.named = tuple(self.inner.convert_tokens_to_ids(list(run.special_tokens)))
        self.is_changed = self.has_new_template or bool(new)

    @cached_property
    def template(self) -> Template:
        vocabulary = range(len(self.inner))
        stops = [self.inner.convert_ids_to_tokens(s) for s in self.model_stops if s in vocabulary]
        return Template(self.inner, stops)

    @cached_property
    def controls(self) -> list[int]:
        return [index for token, index in self.inner.get_added_vocab().items() if token.strip()]

    @cached_property
    def identity(self) -> str:
        inner, rules = self.inner, self.inner.get_vocab()
        if inner.is_fast:
            # Those two are set anew by each call.
            rules = json.loads(inner.backend_tokenizer.to_str()) | {"truncation": 0, "padding": 0}
        switches = ("add_bos_token", "add_eos_token", "split_special_tokens", "chat_template")
        settings = [getattr(inner, name, None) for name in switches]
        kind = type(inner).__name__
        return digest_of([kind, rules, inner.special_tokens_map, settings, self.model_stops])

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """What stands before a text, and after it: the tokenizer's own, and end-of-text."""
        [bare], whole = self.encode(["a"]), self.inner("a")["input_ids"]
        start = next(at for at in range(len(whole) + 1) if whole[at : at + len(bare)] == bare)
        after, end = whole[start + len(bare) :], self.inner.eos_token_id
        return whole[:start], after if end is None or after[-1:] == [end] else [*after, end]

    def encode(self, texts: list[str]) -> list[list[int]]:
        found = self.inner(texts, add_special_tokens=False, verbose=False)
        return list(found["input_ids"])

    def windows(self, text: str, after: str = "") -> Iterator[tuple[list[int], int]]:
        """The text's tokens a part at a time, each with the number of characters done.

        They are those that go on from the text `after`, and none is shared with it. On its own,
        a text would get a space in front from many tokenizers.
        """
        start, lead = 0, after[-_LEAD_CHARACTERS:]
        while start < len(text):
            end = _window_end(text, start)
            yield self._following(lead, text[start:end]), end
            start, lead = end, text[max(0, end - _LEAD_CHARACTERS) : end]

    def measured(self, text: str, limit: int, after: str = "") -> tuple[list[int], int]:
        """The text's first tokens, more than `limit` if it has more, and the number of all."""
        ids: list[int] = []
        count = 0
        for part, characters in self.windows(text, after):
            ids += part if len(ids) <= limit else []
            if (count := count + len(part)) > max(limit, _COUNTED_TOKENS):
                return ids, count * len(text) // characters
        return ids, count

    def _following(self, lead: str, text: str) -> list[int]:
        for before in (lead, self.inner.eos_token, "\n") if lead else ():
            if before:
                alone, together = self.encode([before, before + text])
                if together[: len(alone)] == alone:
                    return together[len(alone) :]
        return self.encode([text])[0]

    def is_short(self, text: str) -> bool:
        return len(text) <= _WINDOW_CHARACTERS


def _window_end(text: str, start: int) -> int:
    """Between words if there are any, so that the tokens are those of the whole text."""
    end = start + _WINDOW_CHARACTERS
    if end >= len(text):
        return len(text)
    for gap in " ", "\n":
        if (at := text.rfind(gap, start, end)) > start and (kept := text[start:at].rstrip()):
            return start + len(kept)
    return end


def _stops_in(source: Path, folder: Path) -> list[int]:
    """The tokens at which transformers stops the model."""
    for file in (
        folder / "generation_config.json",
        folder / "config.json" if source.is_dir() else source,
    ):
        if file.is_file():
            named = json.loads(file.read_bytes()).get("eos_token_id")
            return named if isinstance(named, list) else [] if named is None else [named]
    return []


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()
