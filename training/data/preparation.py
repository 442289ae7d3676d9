"""Tokenises a run's data to disk, once, in a cache that submissions share."""

from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from zerolab.training.contract import resume_rules
from zerolab.training.contract.data_settings import DataEntry
from zerolab.training.contract.folder import DATA_FILE, TOKENS_FOLDER
from zerolab.training.contract.results import DataReport, RowCounts
from zerolab.training.contract.spec import TrainContract
from zerolab.training.data import report
from zerolab.training.data.earlier import Earlier
from zerolab.training.data.entries import Watcher, write_entry
from zerolab.training.data.held_out import Division, hold_out_fraction, without_overlap
from zerolab.training.data.prepared import Prepared
from zerolab.training.data.sources import source_of
from zerolab.training.data.token_files import Summary, cached
from zerolab.training.data.tokenizer import RunTokenizer, digest_of
from zerolab.training.data.vocabulary import vocabulary_of
from zerolab.training.errors import RunError

_LIBRARIES = ("tokenizers", "transformers")


def prepare(contract: TrainContract, source: Path, model_limit: int | None = None) -> Path:
    """Tokenises the run's data, once. `source` is the model. Returns the folder for `Sampler`."""
    preparation = Preparation(contract, source, model_limit)
    try:
        if not resume_rules.only_exports(contract):
            preparation.tokenise()
            print(*preparation.report().lines(), sep="\n", flush=True)
            preparation.write_report()
            if preparation.problems:
                raise RunError("\n".join(preparation.problems))
        return preparation.write()
    except OSError as error:
        raise RunError(
            f"cannot write the tokenised data under {preparation.cache}: {error.strerror}; "
            "make room there, at 4 bytes for each token, or correct its permissions"
        ) from None
    except RunError as error:
        if way := resume_rules.way_to_weights(contract):
            raise RunError(f"{error}. {way}") from None
        raise


def digest(folder: Path) -> str:
    """Identifies the training rows and their order, however their file was saved."""
    return Prepared.read(folder).digest


@dataclass(frozen=True)
class Entry:
    name: str
    folder: Path
    summary: Summary


class Preparation:
    def __init__(
        self,
        contract: TrainContract,
        source: Path,
        model_limit: int | None,
        watcher: Watcher | None = None,
    ) -> None:
        self._contract, self._model_limit = contract, model_limit
        self._watcher = watcher or Watcher()
        self._folder = Path(contract.submission.folder, TOKENS_FOLDER)
        self.cache = Path(contract.submission.cache_folder or self._folder)
        self.tokenizer = RunTokenizer(contract, source)
        self._earlier = Earlier.find(contract)
        self._commits = dict(self._earlier.prepared.commits) if self._earlier else {}
        self._by_inputs: dict[str, Path] = {}
        self.trained: list[Entry] = []
        self._evaluated: Entry | None = None
        self._division, self._overlap = Division(), 0
        self._held_out: list[int] = []
        """With `eval_fraction`, how many distinct examples are held out, and of how many."""
        self.problems: list[str] = []

    def tokenise(self) -> None:
        run, submission = self._contract.run, self._contract.submission
        # First, since it is the smaller: a fault in it should not wait for the other.
        if submission.eval_data_path and run.inputs.eval_data:
            self._evaluated = self._entry(submission.eval_data_path, run.inputs.eval_data, True)
        for path, written in zip(submission.data_paths, run.inputs.data, strict=True):
            self.trained.append(self._entry(path, written, False))
        folders = [entry.folder for entry in self.trained]
        try:
            if self._evaluated and not self.problems:
                self._division, self._overlap = without_overlap(
                    folders, self._evaluated.folder, run
                )
            elif run.eval_fraction and not self.problems:
                self._division, *self._held_out = hold_out_fraction(folders, run)
        except RunError as error:
            self.problems.append(str(error))

    def _entry(self, path: str, written: DataEntry, held_out: bool) -> Entry:
        run = self._contract.run
        source = source_of(path, written, run, held_out, self._commits)
        settings = [written.format, written.columns, run.sequence_length, run.long_rows]
        method = [] if run.method == "sft" else [run.method]
        inputs = digest_of([source.identity, [*settings, *method], self.tokenizer.identity])

        def fill(draft: Path) -> None:
            print(f"tokenising {source.name}", flush=True)
            write_entry(source, self.tokenizer, run, draft, self._watcher)

        kept = self._earlier and self._earlier.entry(self._contract, inputs, path, held_out)
        folder = kept or self.cache / digest_of([inputs, _code_identity()])[:32]
        if kept or cached(folder, fill):
            print(f"{source.name} is tokenised already, in {folder}", flush=True)
        self._by_inputs[inputs] = folder
        summary = Summary.read(folder)
        if problem := report.too_many_lost(written.path, summary, run, self._model_limit):
            self.problems.append(problem)
        return Entry(written.path, folder, summary)

    def report(self) -> DataReport:
        entries = [*self.trained, *filter(None, [self._evaluated])]
        notes = [
            f"{entry.name}: {remark}" if entries[1:] else remark
            for entry in entries
            for remark in entry.summary.remarks
        ]
        if (run := self._contract.run).method == "kto":
            notes.append(report.balance([entry.summary for entry in self.trained], run))
        if self._held_out:
            notes.append("{:,} of the {:,} distinct rows are held out".format(*self._held_out))
        counts = report.total(entry.summary for entry in self.trained)
        return DataReport(**dict(counts), held_out=self._held_out_counts(), notes=tuple(notes))

    def _held_out_counts(self) -> RowCounts | None:
        if not self._evaluated:
            return None
        counts = report.counts_of(self._evaluated.summary)
        dropped = counts.dropped | ({"also_trained": self._overlap} if self._overlap else {})
        kept = counts.rows_kept - self._overlap
        return RowCounts(rows_read=counts.rows_read, rows_kept=kept, dropped=dropped)

    def write_report(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        draft = self._folder / f".partial-report-{DATA_FILE}"
        draft.write_text(self.report().model_dump_json(), "utf-8")
        draft.replace(self._folder.parent / DATA_FILE)

    def write(self) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        summaries = [entry.summary for entry in self.trained]
        before = self._earlier.vocabulary if self._earlier else None
        vocabulary_of(self.tokenizer, summaries, before, self._folder).write(self._folder)
        self._division.write(self._folder)
        Prepared(
            trained=[entry.folder for entry in self.trained],
            evaluated=self._evaluated.folder if self._evaluated else None,
            digest=self._digest(),
            commits=self._commits,
            by_inputs=self._by_inputs,
        ).write(self._folder)
        return self._folder

    def _digest(self) -> str:
        run = self._contract.run
        digests = [entry.summary.digest for entry in self.trained]
        weights = [entry.weight for entry in run.inputs.data]
        identity = digests[0] if digests and weights == [1] else digest_of([digests, weights])
        if not self._held_out:
            return identity
        held, distinct = self._held_out
        has_copies = distinct != sum(entry.summary.rows for entry in self.trained)
        return digest_of([identity, held, run.seed, *([distinct] if has_copies else [])])


def _code_identity() -> list[str]:
    """A change to this package or to those libraries may change the tokens."""
    code = [file.read_text("utf-8") for file in sorted(Path(__file__).parent.glob("*.py"))]
    return [*code, *map(version, _LIBRARIES)]
