"""What the tokenised data asks of the model's vocabulary, for the ranks and the export."""

from pathlib import Path

from zerolab.training.contract.records import Record

_FILE = "vocabulary.json"


class Vocabulary(Record):
    tokenizer: Path | None = None
    """Where the run's tokenizer is saved, if it is not the model's own."""
    added: tuple[int, ...] = ()
    """The tokens that the model's own tokenizer lacks."""
    stops: tuple[int, ...] = ()
    """The tokens that end an answer in training, and so must end generation."""
    end_of_text: int | None = None
    untrained: tuple[int, ...] = ()
    """Control tokens that the model is known not to have been trained on."""
    controls: tuple[int, ...] = ()
    """All control tokens in the data. Their weights may show more of them to be untrained."""

    def write(self, tokens: Path) -> None:
        (draft := tokens / f".partial-{_FILE}").write_text(self.model_dump_json(), "utf-8")
        draft.replace(tokens / _FILE)

    @classmethod
    def read(cls, tokens: Path) -> "Vocabulary":
        """A submission of 0.1.0 has none, and left the vocabulary as it was."""
        file = tokens / _FILE
        return cls.model_validate_json(file.read_bytes()) if file.exists() else cls()


UNCHANGED = Vocabulary()
