"""From a stack file to a `Lab`, or to every problem with it."""

import contextlib
import difflib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from zerolab.lab.document import Document, KeyPath, read_document
from zerolab.lab.other_names import our_key
from zerolab.lab.problems import BadValueError, Problem, either, suggest
from zerolab.lab.schema import Lab
from zerolab.lab.stack import Stack
from zerolab.lab.sweeps import NameTaken, combinations, swept_values
from zerolab.training.contract import trackers

LAB_KEY = "zerolab:lab"
TOKEN_KEY = "zerolab:proxmox_token"
SECRET_KEYS = (
    *("zerolab:hf_token", "zerolab:ssh_key", TOKEN_KEY),
    *(f"zerolab:{name}" for name in trackers.SECRETS),
)
_MOST_LISTED = 30
ROOT = ("config", LAB_KEY)
_NAMED = (("nodes",), ("runs",), ("users",))

_Sweeps = dict[str, tuple[str, list[str]]]
"""For each combination: the run that has the sweep, and the paths of its swept keys."""


@dataclass(frozen=True)
class Reading:
    lab: Lab | None
    """Without the runs that have problems, so that the rest can be planned in the same pass."""
    problems: list[Problem]
    document: Document
    root: KeyPath = ROOT
    """Where in the document the problems' paths start."""

    @property
    def written(self) -> Any:
        """The lab in the file's own spellings."""
        return _as_typed(self.document.data["config"][LAB_KEY], self.document)

    def locate(self, problem: Problem) -> Problem:
        line = self.document.line((*self.root, *problem.path.split(".")))
        return problem if problem.line else replace(problem, line=line)


def read_lab(stack: Stack) -> Reading:
    document = read_document(stack.file)
    problems = [
        Problem(_dotted(path[2:] if path[:2] == ROOT else path), message, fix, document.line(path))
        for path, message, fix in document.faults
    ]
    config = document.data.get("config") if isinstance(document.data, dict) else None
    if not isinstance(config, dict):
        config = {}
    problems += _config_problems(config, document)
    if LAB_KEY not in config:
        fix = f"start the file with `config:`, put `{LAB_KEY}:` under it, and the lab under that"
        return Reading(None, [*problems, Problem(LAB_KEY, "is missing", fix, 1)], document)
    lab, invalid = validate_lab(config[LAB_KEY], document)
    return Reading(lab, problems + invalid, document)


def validate_lab(
    data: Any, document: Document, show: Callable[[KeyPath], str] | None = None
) -> tuple[Lab | None, list[Problem]]:
    """`show` writes a problem's path. By default it starts at the lab."""
    data, sweeps = _expanded(_as_typed(data, document))
    try:
        return _with_combinations(Lab.model_validate(data), sweeps), []
    except ValidationError as failure:
        errors = failure.errors()
    as_written = (_in_sweep(error, sweeps) for error in errors)
    problems = list(dict.fromkeys(_problem(e, document, show or _dotted) for e in as_written))
    # A misspelt key is one problem, not also a missing one.
    meant = {(p.path.rpartition(".")[0], p.fix) for p in problems}
    problems = [
        p
        for p in problems
        for parent, _, key in [p.path.rpartition(".")]
        if p.message != "is missing" or (parent, f"did you mean {key}?") not in meant
    ]
    if not all(len(error["loc"]) > 1 and error["loc"][0] == "runs" for error in errors):
        return None, problems
    broken = {error["loc"][1] for error in errors}
    sound = {name: run for name, run in data["runs"].items() if name not in broken}
    return _with_combinations(Lab.model_validate({**data, "runs": sound}), sweeps), problems


def _expanded(data: Any) -> tuple[Any, _Sweeps]:
    """With a run for each combination. A sweep that is not valid stays, to be reported."""
    if not (isinstance(data, dict) and isinstance(data.get("runs"), dict)):
        return data, {}
    runs: dict[str, Any] = {}
    sweeps: _Sweeps = {}
    for name, run in data["runs"].items():
        made = {name: run}
        if isinstance(run, dict) and run.get("sweep") is not None:
            with contextlib.suppress(BadValueError):
                made = combinations(str(name), run)
                sweeps |= dict.fromkeys(made, (name, list(swept_values(run["sweep"]))))
            if taken := sorted(made.keys() & (data["runs"].keys() - {name} | runs.keys())):
                made = {name: {**run, "sweep": NameTaken(taken[0])}}
                sweeps = {each: found for each, found in sweeps.items() if found[0] != name}
        runs |= made
    return {**data, "runs": runs}, sweeps


def _with_combinations(lab: Lab, sweeps: _Sweeps) -> Lab:
    own = {n: run.as_combination(*sweeps[n]) for n, run in lab.runs.items() if n in sweeps}
    return lab.model_copy(update={"runs": lab.runs | own}) if own else lab


def _in_sweep(error: ErrorDetails, sweeps: _Sweeps) -> ErrorDetails:
    """At the place where the file has the value."""
    match error["loc"]:
        case ("runs", str(name), *rest) if name in sweeps:
            written, paths = sweeps[name]
            inner = ".".join(map(str, rest)) + "."
            is_swept = any(inner.startswith(f"{p}.") or p.startswith(inner) for p in paths)
            return {**error, "loc": ("runs", written, *["sweep"] * is_swept, *rest)}
    return error


def _as_typed(data: Any, document: Document) -> Any:
    """A script gets `1e-4` and `true` as they stand in the file, and Kubernetes 1.30 is not 1.3."""

    def typed(value: object, *path: str) -> object:
        if isinstance(value, list):
            return [typed(inner, *path, str(index)) for index, inner in enumerate(value)]
        return document.spellings.get((*ROOT, *path), value)

    if not isinstance(data, dict):
        return data
    if data.get("kubernetes") is not None:
        data = {**data, "kubernetes": typed(data["kubernetes"], "kubernetes")}
    if not isinstance(data.get("runs"), dict):
        return data
    runs = {
        name: {**run, "args": typed(run["args"], "runs", name, "args")}
        for name, run in data["runs"].items()
        if isinstance(run, dict) and run.get("args") is not None
    }
    return {**data, "runs": data["runs"] | runs}


def _config_problems(config: Mapping[str, Any], document: Document) -> Iterator[Problem]:
    for key, value in config.items():
        line = document.line(("config", key))
        if key in SECRET_KEYS:
            if not (isinstance(value, dict) and "secure" in value):
                fix = f"remove it, and run `pulumi config set --secret {key}`"
                yield Problem(key, "is a secret in plain text", fix, line)
        elif key in _keys(Lab):
            yield Problem(key, f"stands beside {LAB_KEY}", f"indent it under {LAB_KEY}", line)
        elif key != LAB_KEY and (key.startswith("zerolab:") or ":" not in key):
            yield Problem(key, "is not a known key", suggest(key, (LAB_KEY, *SECRET_KEYS)), line)
    for key in document.data if config else ():
        if key in _keys(Lab):
            line = document.line((key,))
            yield Problem(key, "stands beside config", f"indent it under {LAB_KEY}", line)


def _problem(error: ErrorDetails, document: Document, show: Callable[[KeyPath], str]) -> Problem:
    path = tuple(str(part) for part in error["loc"] if part != "[key]")
    if path[:1] in _NAMED and path[1:] and path[1] in _keys(_section_at(path[:2])):
        message = f"stands among the {path[0]}, so it is read as the name of one"
        line = document.line((*ROOT, *path[:2]))
        return Problem(show(path[:2]), message, "indent it under its entry's name", line)
    spelling = document.spellings.get((*ROOT, *path))
    if "sweep" in path and isinstance(error["input"], str | int | float):  # one of a list's values
        spelling = str(error["input"])
    message, fix = _explain(error, path, spelling)
    return Problem(show(path), message, fix, document.line((*ROOT, *path)))


def _explain(error: ErrorDetails, path: KeyPath, spelling: str | None) -> tuple[str, str]:
    value, context = error["input"], error.get("ctx", {})
    shown = (
        {"dict": "a set of keys", "list": "a list"}.get(type(value).__name__) or spelling or "empty"
    )
    match error["type"]:
        case "value_error" if isinstance(cause := context["error"], BadValueError):
            return str(cause), cause.fix
        case "extra_forbidden":
            return "is not a known key", _key_advice(path)
        case "missing":
            return "is missing", f"add `{path[-1]}:`"
        case "string_type" if spelling:
            kind = "" if isinstance(value, bool) else "the number "
            message = f"YAML reads {spelling} as {kind}{value}, but text is needed"
            return message, f'put it in quotes: "{spelling}"'
        case "string_type":
            return f"is {shown}, but text is needed", "give it one value"
        case "int_type" | "bool_type" if str(value).lower() == "auto":
            return "auto is not a value here", "leave the key out, and it is derived"
        case "int_type":
            return (
                f"{shown} is not a whole number",
                "write digits alone, with no fraction, comma or unit",
            )
        case "float_type" | "finite_number":
            return f"{shown} is not a number", "write it like 0.01 or 2e-5"
        case "bool_type":
            return f"{shown} is neither true nor false", "write true or false"
        case "too_long":
            return f"has {context['actual_length']} entries", f"keep {context['max_length']}"
        case "list_type":
            return f"{shown} is not a list", "write it like [a, b]"
        case "model_type":
            example = ", ".join(f"{key}: ..." for key in _keys(_section_at(path))[:3])
            fix = f"write it like {{{example}}}"
            return f"is {shown}, but keys are needed", fix
        case "dict_type":
            return f"is {shown}, but named entries are needed", "write `NAME:` above each entry"
        case "greater_than":
            return f"{shown} is too small", f"use more than {context['gt']}"
        case "greater_than_equal":
            return f"{shown} is too small", f"use at least {context['ge']}"
        case "less_than":
            return f"{shown} is too large", f"use less than {context['lt']}"
        case "less_than_equal":
            return f"{shown} is too large", f"use at most {context['le']}"
    return f"{shown}: {error['msg']}", "see the lab file reference"


def _key_advice(path: KeyPath) -> str:
    key = path[-1]
    if ":" in key:
        return f"put a space after the colon: {key.replace(':', ': ', 1)}"
    if "." in key and key.partition(".")[0] in _keys(_section_at(path[:-1])):
        *outer, last = key.split(".")
        return f"nest it: {': {'.join([*outer, last])}: ...{'}' * len(outer)}"
    if key != key.strip():
        return "its line is indented with no-break spaces; use ordinary ones"
    keys = _keys(_section_at(path[:-1]))
    if advice := our_key(key, keys):
        return advice
    if re.search("token(?!s|iz)|password|secret", key.lower()):
        return f"secrets stand beside the lab: `pulumi config set --secret` {either(SECRET_KEYS)}"
    for name, field in _section_at(path[:-1]).model_fields.items():
        inner = section_in(field.annotation)
        if inner and key in _keys(inner) and (name,) not in _NAMED:
            return f"did you mean {name}: {{{key}: ...}}?"
    if len(keys) > _MOST_LISTED and not difflib.get_close_matches(key.lower(), keys):
        return "remove it, or find its name in docs/reference/run-keys.md"
    return suggest(key, keys) if keys else "remove it"


def _keys(section: type[BaseModel]) -> list[str]:
    return [field.alias or name for name, field in section.model_fields.items()]


def section_in(annotation: object) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(section_in, get_args(annotation))), None)


def _section_at(path: KeyPath) -> type[BaseModel]:
    if path[:1] in _NAMED:
        path = path[:1] + path[2:]  # the second part is the user's own name
    path = tuple(key for key in path if key != "sweep")  # which has the run's own keys
    section: type[BaseModel] = Lab
    for key in filter(lambda key: not key.isdigit(), path):  # a number is a place in a list
        section = section_in(section.model_fields[key].annotation) or section
    return section


def _dotted(path: KeyPath) -> str:
    return ".".join(path) or LAB_KEY
