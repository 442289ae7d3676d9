"""What can be said of a run's data from its keys alone."""

from pathlib import PurePosixPath

from zerolab.lab.problems import RunPath, either
from zerolab.lab.schema import Run
from zerolab.plan.findings import Findings
from zerolab.training.contract.spec import DATA_SUFFIXES, JSON_LINES_SUFFIXES
from zerolab.training.data.hub_names import hub_name, split_and_rows

_WITH_KEYS = (*JSON_LINES_SUFFIXES, ".csv", ".tsv", ".parquet")
_SPLIT_FIX = "write a split's name, or some of its rows by number, like train[:5000]"
_CONVERSIONS = {
    (".xlsx", ".xls", ".ods", ".numbers"): 'save the sheet as "CSV UTF-8"',
    (".gz", ".zst", ".bz2", ".xz", ".zip", ".tar"): "unpack it, and name the file inside",
}


def check_data(path: RunPath, run: Run, findings: Findings) -> None:
    def problem(key: str, message: str, fix: str) -> None:
        findings.problem(path.key(key), message, fix)

    for key, written in ("data", run.data), ("eval_data", run.eval_data):
        if written and not hub_name(written) and (fault := _file_fault(written, run)):
            problem(key, *fault)

    trained, evaluated = hub_name(run.data), hub_name(run.eval_data or "")
    if not trained:
        if run.data_subset and not evaluated:
            problem("data_subset", f"is for a data set on the hub, not {run.data}", "remove it")
        if run.data_split != "train":
            problem("data_split", f"is for a data set on the hub, not {run.data}", "remove it")
    elif trained.split:
        problem("data", "ends with a split", f"move it to data_split: {trained.split}")
    elif not split_and_rows(run.data_split):
        problem("data_split", f"{run.data_split} is not a split", _SPLIT_FIX)
    if evaluated and evaluated.split and not split_and_rows(evaluated.split):
        problem("eval_data", f"{evaluated.split} is not a split", _SPLIT_FIX)

    if run.eval_data and run.eval_fraction:
        problem("eval_fraction", "eval_data gives the held-out rows already", "keep one")
    elif _overlap(run):
        fix = "name other rows, or set eval_fraction: 0.05 in its place"
        problem("eval_data", "has rows that are trained on", fix)
    if run.eval_steps and not (run.eval_data or run.eval_fraction):
        problem("eval_steps", "no rows are held out", "set eval_fraction or eval_data too")


def _file_fault(written: str, run: Run) -> tuple[str, str] | None:
    suffix = PurePosixPath(written).suffix.lower()
    if "://" in written:
        return f"{written} is an address", "download the file, or write a hub data set's owner/name"
    if suffix not in DATA_SUFFIXES:
        usual = f"use a {either(DATA_SUFFIXES)} file, or a hub data set's owner/name"
        fix = next((fix for suffixes, fix in _CONVERSIONS.items() if suffix in suffixes), usual)
        return f"the name of {written} does not say that it is text, JSON, CSV or Parquet", fix
    if suffix not in _WITH_KEYS and run.data_format not in (None, "text"):
        message = f"{written} is plain text, and data_format is {run.data_format}"
        return message, "remove data_format, or use a JSON, CSV or Parquet file"
    return None


def _overlap(run: Run) -> bool:
    trained, evaluated = hub_name(run.data), hub_name(run.eval_data or "")
    if not (trained and evaluated):
        return PurePosixPath(run.data) == PurePosixPath(run.eval_data or "")
    one, other = split_and_rows(run.data_split), split_and_rows(evaluated.split or "")
    if trained.repository != evaluated.repository or not one or not other or one[0] != other[0]:
        return False
    start = max(one[1].start, other[1].start)
    return all(rows.stop is None or start < rows.stop for rows in (one[1], other[1]))
