"""Training rows: read from a file, tokenised once to disk, and dealt out to steps."""

import functools
import itertools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zerolab.training.contract import RunSpec
from zerolab.training.rows import read_rows

_CHUNK_ROWS = 1000


@dataclass(frozen=True)
class Tokenised:
    rows: int
    truncated: int


def tokenise(file: Path, tokenizer: Any, sequence_length: int, folder: Path) -> Tokenised:
    """Each row ends with the end-of-text token, unless it is cut at `sequence_length`."""
    folder.mkdir(exist_ok=True)
    lengths, truncated = [], 0
    texts = read_rows(file)
    end = tokenizer.eos_token_id
    with (folder / "tokens").open("wb") as stream:
        while chunk := list(itertools.islice(texts, _CHUNK_ROWS)):
            for ids in tokenizer(chunk, verbose=False)["input_ids"]:
                row = ids if end is None or ids[-1:] == [end] else [*ids, end]
                truncated += len(row) > sequence_length
                lengths.append(min(len(row), sequence_length))
                stream.write(np.array(row[:sequence_length], np.int32).tobytes())
    np.save(folder / "offsets.npy", np.cumsum([0, *lengths]))
    return Tokenised(len(lengths), truncated)


class Schedule:
    """Which rows make up each step. That depends on the seed, never on how a batch is split."""

    def __init__(self, folder: Path, run: RunSpec, global_batch: int) -> None:
        self._tokens = np.memmap(folder / "tokens", np.int32, "r")
        self._offsets = np.load(folder / "offsets.npy")
        self._count = count = len(self._offsets) - 1
        self._batch = global_batch
        self._end = run.steps * global_batch if run.steps else run.epochs * count
        self.steps: int = math.ceil(self._end / global_batch)
        self._order = functools.lru_cache(2)(
            lambda epoch: np.random.default_rng([run.seed, epoch]).permutation(count)
        )

    def rows(self, step: int) -> list[NDArray[np.int32]]:
        """Steps count from 1. Only the last one of a run by epochs can be short."""
        places = range((step - 1) * self._batch, min(step * self._batch, self._end))
        indexes = (self._order(place // self._count)[place % self._count] for place in places)
        return [self._tokens[self._offsets[i] : self._offsets[i + 1]] for i in indexes]
