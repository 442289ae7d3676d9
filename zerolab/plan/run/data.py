"""What can be said of a run's data from its keys alone."""

from collections.abc import Iterator
from pathlib import PurePosixPath

from zerolab.lab.problems import RunPath, either
from zerolab.lab.run_schema import Run
from zerolab.plan.findings import Findings
from zerolab.training.contract.data_settings import CHATML, DataEntry, data_paths
from zerolab.training.contract.spec import DATA_SUFFIXES, JSON_LINES_SUFFIXES
from zerolab.training.data.hub_names import hub_name, split_and_rows

_WITH_KEYS = (*JSON_LINES_SUFFIXES, ".csv", ".tsv", ".parquet")
_SPLIT_FIX = "write a split's name, or some of its rows by number, like train[:5000]"
_CONVERSIONS = {
    (".xlsx", ".xls", ".ods", ".numbers"): 'save the sheet as "CSV UTF-8"',
    (".gz", ".zst", ".bz2", ".xz", ".zip", ".tar"): "unpack it, and name the file inside",
}
_TEMPLATE_SUFFIXES = (".jinja", ".jinja2", ".j2", ".txt")
_CHATML_TOKENS = 2
_TEMPLATE_TOKENS = 32
"""Allowed for a template that is not read before submission."""

_Fault = tuple[str, str, str]
"""A key, the message and the fix."""


def check_data(path: RunPath, run: Run, findings: Findings) -> None:
    for key, message, fix in (*_source_faults(run), *_held_out_faults(run), *_template_faults(run)):
        findings.problem(path.key(key), message, fix)


def named_files(run: Run) -> Iterator[tuple[str, str]]:
    """Each key that names a file of data or a template, with the path."""
    for key, entry in _entries(run):
        if not hub_name(entry.path):
            yield key, entry.path
    if run.chat_template and is_template_file(run.chat_template):
        yield "chat_template", run.chat_template


def is_template_file(written: str) -> bool:
    return written.lower().endswith(_TEMPLATE_SUFFIXES)


def token_rows(run: Run) -> int:
    """The most rows that the run's keys add to the embeddings, or make trainable under LoRA."""
    of_template = {None: 0, CHATML: _CHATML_TOKENS}.get(run.chat_template, _TEMPLATE_TOKENS)
    return of_template + len(run.special_tokens)


def _trained(run: Run) -> list[tuple[str, DataEntry]]:
    if isinstance(run.data, str):
        return [("data", DataEntry(path=path)) for path in data_paths(run.data)]
    return [(f"data.{index}", entry) for index, entry in enumerate(run.data)]


def _entries(run: Run) -> list[tuple[str, DataEntry]]:
    return _trained(run) + ([("eval_data", DataEntry(path=run.eval_data))] if run.eval_data else [])


def _source_faults(run: Run) -> Iterator[_Fault]:
    for key, entry in _entries(run):
        if not (name := hub_name(entry.path)):
            if fault := _file_fault(entry, run):
                yield key, *fault
            if entry.subset:
                yield (
                    f"{key}.subset",
                    f"is for a data set on the hub, not {entry.path}",
                    "remove it",
                )
        elif name.split and key == "data":
            yield key, "ends with a split", f"move it to data_split: {name.split}"
        elif name.split and not split_and_rows(name.split):
            yield key, f"{name.split} is not a split", _SPLIT_FIX
    paths = data_paths(run.data)
    if any(map(hub_name, paths)):
        if not split_and_rows(run.data_split):
            yield "data_split", f"{run.data_split} is not a split", _SPLIT_FIX
        return
    message = f"is for a data set on the hub, not {', '.join(paths)}"
    if run.data_subset and not hub_name(run.eval_data or ""):
        yield "data_subset", message, "remove it"
    if run.data_split != "train":
        yield "data_split", message, "remove it"


def _held_out_faults(run: Run) -> Iterator[_Fault]:
    if run.eval_data and run.eval_fraction:
        yield "eval_fraction", "eval_data gives the held-out rows already", "keep one"
    elif run.eval_data and any(_overlap(path, run.eval_data, run) for path in data_paths(run.data)):
        fix = "name other rows, or set eval_fraction: 0.05 in its place"
        yield "eval_data", "has rows that are trained on", fix


def _template_faults(run: Run) -> Iterator[_Fault]:
    written = run.chat_template
    if written is None or written == CHATML or is_template_file(written):
        return
    if "{{" in written or "{%" in written:
        yield "chat_template", "holds a template's text", "save that as a .jinja file, and name it"
    elif "/" not in written:
        fix = (
            f"use {CHATML}, a .jinja file, a hub model's owner/name, or a model's folder as ./NAME"
        )
        yield "chat_template", f"{written} is not a template that zerolab has", fix


def _file_fault(entry: DataEntry, run: Run) -> tuple[str, str] | None:
    written, data_format = entry.path, entry.format or run.data_format
    suffix = PurePosixPath(written).suffix.lower()
    if "://" in written:
        return f"{written} is an address", "download the file, or write a hub data set's owner/name"
    if suffix not in DATA_SUFFIXES:
        usual = f"use a {either(DATA_SUFFIXES)} file, or a hub data set's owner/name"
        fix = next((fix for suffixes, fix in _CONVERSIONS.items() if suffix in suffixes), usual)
        return f"the name of {written} does not say that it is text, JSON, CSV or Parquet", fix
    if suffix not in _WITH_KEYS and run.method != "sft":
        return (
            f"{written} is plain text, and {run.method} needs preferences",
            "use JSON, CSV or Parquet",
        )
    if suffix not in _WITH_KEYS and data_format not in (None, "text"):
        key = "format" if entry.format else "data_format"
        message = f"{written} is plain text, and {key} is {data_format}"
        return message, f"remove {key}, or use a JSON, CSV or Parquet file"
    return None


def _overlap(path: str, eval_path: str, run: Run) -> bool:
    trained, evaluated = hub_name(path), hub_name(eval_path)
    if not (trained and evaluated):
        return PurePosixPath(path) == PurePosixPath(eval_path)
    one = split_and_rows(trained.split or run.data_split)
    other = split_and_rows(evaluated.split or "")
    if trained.repository != evaluated.repository or not one or not other or one[0] != other[0]:
        return False
    start = max(one[1].start, other[1].start)
    return all(rows.stop is None or start < rows.stop for rows in (one[1], other[1]))
