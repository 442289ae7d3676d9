"""Which rows are trained on, and which are held out. No row is on both sides."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zerolab.training.contract.jobs import Train
from zerolab.training.data.token_files import first_rows, has_keys, read_keys
from zerolab.training.errors import RunError

_FILE = "chosen.npz"


def shuffled(count: int, seed: Any) -> NDArray[Any]:
    """numpy's `permutation`, in half the memory or less."""
    order = np.arange(count, dtype=np.min_scalar_type(count))
    np.random.default_rng(seed).shuffle(order)
    return order


@dataclass(frozen=True)
class Division:
    """Row numbers count through all entries of the training data. None means all."""

    trained: NDArray[Any] | None = None
    held_out: NDArray[Any] | None = None
    """Of `eval_data` if there is one, and else of the training data."""

    def write(self, folder: Path) -> None:
        with (draft := folder / f".partial-{_FILE}").open("wb") as stream:
            np.savez(stream, **{k: rows for k, rows in vars(self).items() if rows is not None})
        draft.replace(folder / _FILE)

    @classmethod
    def read(cls, folder: Path) -> "Division":
        with np.load(folder / _FILE) as saved:
            return cls(**saved)


def _numbers(chosen: NDArray[np.bool_]) -> NDArray[Any]:
    return np.flatnonzero(chosen).astype(np.min_scalar_type(len(chosen)))


def hold_out_fraction(entries: list[Path], run: Train) -> tuple[Division, int, int]:
    """Also returns how many distinct examples are held out, and how many there are.

    The rows of one example, and its copies, have one key, and so go to the same side.
    """
    keys = np.concatenate([read_keys(entry) for entry in entries])
    distinct = keys[np.sort(np.unique(keys, return_index=True)[1])]
    if len(distinct) < 2:
        raise RunError(
            f"{run.inputs.data_names} has one distinct row, so none can be held out; "
            "remove eval_fraction"
        )
    count = max(1, round(len(distinct) * run.eval_fraction))
    # A stream of its own, apart from each epoch's.
    order = shuffled(len(distinct), np.random.SeedSequence(run.seed, spawn_key=[0]))
    is_held = np.isin(keys, distinct[order[:count]])
    return Division(_numbers(~is_held), _numbers(is_held)), count, len(distinct)


def without_overlap(entries: list[Path], evaluated: Path, run: Train) -> tuple[Division, int]:
    """Also returns how many examples of `eval_data` are dropped."""
    if not all(map(has_keys, [evaluated, *entries])):
        return Division(), 0
    keys = read_keys(evaluated)
    is_trained = np.zeros(len(keys), np.bool_)
    for entry in entries:
        is_trained |= np.isin(keys, read_keys(entry))
    if is_trained.all():
        raise RunError(
            f"every row of {run.eval_data} is trained on too; name other rows in eval_data, "
            "or set eval_fraction in its place"
        )
    return Division(held_out=_numbers(~is_trained)), int(is_trained[first_rows(evaluated)].sum())
