"""Tokenises a run's data to disk, once, in a cache that submissions share."""

import hashlib
import json
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from zerolab.training.contract.jobs import Train
from zerolab.training.contract.records import Submission
from zerolab.training.contract.settings import DataFormat
from zerolab.training.contract.spec import TrainContract
from zerolab.training.data.encoding import Encoder
from zerolab.training.data.readers import Records
from zerolab.training.data.sources import Source, source_of
from zerolab.training.data.token_files import Row as Row
from zerolab.training.data.token_files import Summary, cached, write_rows
from zerolab.training.data.validate import Reading
from zerolab.training.errors import RunError

_FOLDER = "tokens"
_PREPARED_FILE = "data.json"
_LIBRARIES = ("tokenizers", "transformers")


class Prepared(BaseModel):
    """The entries of the cache that a submission uses."""

    trained: Path
    evaluated: Path | None
    digest: str
    commits: dict[str, str]
    """The commit of each data set on the hub, which a restarted run keeps."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls.model_validate_json((folder / _PREPARED_FILE).read_bytes())


def prepare(contract: TrainContract, source: Path) -> Path:
    """Tokenises the run's data, once. `source` is the model. Returns the folder for `Sampler`."""
    from transformers import AutoTokenizer

    run, submission = contract.run, contract.submission
    tokenizer = AutoTokenizer.from_pretrained(source if source.is_dir() else source.parent)
    folder = Path(submission.folder, _FOLDER)
    cache = Path(submission.cache_folder or folder)
    commits = _earlier_commits(submission)

    def entry(path: str, held_out: bool) -> Path:
        return _entry(source_of(path, run, held_out, commits), tokenizer, run, cache, held_out)

    try:
        # First, since it is the smaller: a fault in it should not wait for the other.
        evaluated = entry(submission.eval_data_path, True) if submission.eval_data_path else None
        trained = entry(submission.data_path, False)
        summary = Summary.read(trained)
        identity = summary.digest
        if not evaluated and (held := held_out_count(summary.rows, run)):
            print(f"{held} of the {summary.rows} rows are held out", flush=True)
            identity = _hash([identity, held, run.seed])
        prepared = Prepared(trained=trained, evaluated=evaluated, digest=identity, commits=commits)
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f".partial-{_PREPARED_FILE}"
        draft.write_text(prepared.model_dump_json(), encoding="utf-8")
        draft.replace(folder / _PREPARED_FILE)
    except OSError as error:
        raise RunError(
            f"cannot write the tokenised data under {cache}: {error.strerror}; "
            "make room there, at 4 bytes for each token, or correct its permissions"
        ) from None
    return folder


def _earlier_commits(submission: Submission) -> dict[str, str]:
    for folder in filter(None, (submission.folder, submission.resumes)):
        if Path(folder, _FOLDER, _PREPARED_FILE).exists():
            return Prepared.read(Path(folder, _FOLDER)).commits
    return {}


def _entry(source: Source, tokenizer: Any, run: Train, cache: Path, held_out: bool) -> Path:
    def fill(draft: Path) -> None:
        print(f"tokenising {source.name}", flush=True)
        with tempfile.TemporaryDirectory(dir=draft.parent, ignore_cleanup_errors=True) as scratch:
            records = source.records(Path(scratch))
            _write(source.name, records, run.data_format, tokenizer, run.sequence_length, draft)

    settings = [source.identity, run.data_format, run.sequence_length]
    entry = cache / _hash([settings, _tokenizer_identity(tokenizer), _code_identity()])[:32]
    if cached(entry, fill):
        print(f"{source.name} is tokenised already, in {entry}", flush=True)
    summary = Summary.read(entry)
    counts = f"{summary.rows} {'held-out rows' if held_out else 'rows'}"
    cuts = f"of which {summary.cut} were cut at {run.sequence_length} tokens"
    print(f"{counts}, {cuts}", *summary.remarks, sep="\n  ", flush=True)
    return entry


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def _tokenizer_identity(tokenizer: Any) -> list[object]:
    rules = tokenizer.get_vocab()
    if tokenizer.is_fast:
        # Those two are set anew by each call.
        rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": 0, "padding": 0}
    switches = ("add_bos_token", "add_eos_token", "split_special_tokens", "chat_template")
    settings = [getattr(tokenizer, name, None) for name in switches]
    return [type(tokenizer).__name__, rules, tokenizer.special_tokens_map, settings]


def _code_identity() -> list[str]:
    """A change to this package or to those libraries may change the tokens."""
    code = [file.read_text("utf-8") for file in sorted(Path(__file__).parent.glob("*.py"))]
    return [*code, *map(version, _LIBRARIES)]


def _write(
    name: str,
    records: Records,
    data_format: DataFormat | None,
    tokenizer: Any,
    length: int,
    folder: Path,
) -> Summary:
    reading = Reading(name, data_format)
    encoder = Encoder(tokenizer, length, reading)
    summary = write_rows(encoder.rows(reading.examples(records)), folder)
    if not summary.rows:
        raise RunError(
            f"no row of {name} has any of its answer within the first {length} tokens; "
            "raise sequence_length"
        )
    summary.cut = encoder.cut.count
    summary.remarks = [
        f"read as {reading.format}: {summary.tokens} tokens, with a loss on {summary.learned}"
    ]
    if other := reading.also_fits:
        summary.remarks.append(
            f"its keys fit another format too; for that, set data_format: {other}"
        )
    for tally, what in (
        (encoder.cut, "cut"),
        (encoder.cut_off, f"dropped, with no answer in the first {length} tokens"),
        (reading.empty, "dropped, with no text or no answer"),
        (encoder.without_reasoning, "lost their <think> part to the model's chat template"),
    ):
        if tally.count:
            summary.remarks.append(f"{tally.count} {what}: {tally}")
    summary.write(folder)
    return summary


def digest(folder: Path) -> str:
    """Identifies the training rows and their order, however their file was saved."""
    return Prepared.read(folder).digest


def held_out_count(rows: int, run: Train) -> int:
    if not run.eval_fraction:
        return 0
    if rows < 2:
        raise RunError(f"{run.data} has one row, so none can be held out; remove eval_fraction")
    return max(1, round(rows * run.eval_fraction))
