"""The token files that a run has trained from so far.

A run that is resumed or restarted keeps them while its data and settings are the same. Tokenised
again, by a later release or on another day, the same data might give other rows.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from zerolab.training.contract.folder import CONTRACT_FOLDER, TOKENS_FOLDER
from zerolab.training.contract.jobs import Train
from zerolab.training.contract.spec import Contract, TrainContract
from zerolab.training.contract.vocabulary import Vocabulary
from zerolab.training.data.hub_names import hub_name
from zerolab.training.data.prepared import Prepared
from zerolab.training.data.token_files import is_whole

_DATA_KEYS = (
    *("data_format", "data_subset", "data_split", "sequence_length", "long_rows"),
    *("columns", "chat_template", "special_tokens"),
)


@dataclass(frozen=True)
class Earlier:
    folder: Path
    """Of the submission."""
    prepared: Prepared

    @classmethod
    def find(cls, contract: TrainContract) -> Self | None:
        for folder in filter(None, (contract.submission.folder, contract.submission.resumes)):
            if Prepared.written_ns(tokens := Path(folder, TOKENS_FOLDER)):
                return cls(Path(folder), Prepared.read(tokens))
        return None

    @property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.read(self.folder / TOKENS_FOLDER)

    def entry(self, contract: TrainContract, inputs: str, path: str, held_out: bool) -> Path | None:
        """`inputs` is the digest that Prepared would have for the data at `path`."""
        if self.prepared.by_inputs is not None:
            entry = self.prepared.by_inputs.get(inputs)
        elif self._is_untouched(contract, path, held_out):
            entry = self.prepared.evaluated if held_out else self.prepared.trained[0]
        else:
            entry = None
        return entry if entry and is_whole(entry) else None

    def _is_untouched(self, contract: TrainContract, path: str, held_out: bool) -> bool:
        """Without a digest: whether it is the same file, and was not written since it was read."""
        old = Contract.read(self.folder / CONTRACT_FOLDER).of_kind(Train)
        had = old.submission.eval_data_path if held_out else old.submission.data_path
        if path != had or not isinstance(contract.run.data, str):
            return False
        if any(getattr(old.run, key) != getattr(contract.run, key) for key in _DATA_KEYS):
            return False
        read_ns = Prepared.written_ns(self.folder / TOKENS_FOLDER) or 0
        return bool(hub_name(path)) or Path(path).stat().st_mtime_ns <= read_ns
