"""Rewrites the tables in docs/reference/ from the schema and the commands: `make docs`.

A table stands between a line like `<!-- keys: ssh network -->` and `<!-- end -->`.
"""

import ast
import inspect
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from zerolab.cli.main import app
from zerolab.lab.reader import section_in
from zerolab.lab.run_schema import Run
from zerolab.lab.schema import Lab

PAGES = sorted((Path(__file__).parent / "reference").glob("*.md"))
TABLE = re.compile(r"^(<!-- (keys|run keys|commands):?(.*) -->\n)(?s:.*?)^<!-- end -->$", re.M)
# commands.md explains these once.
_COMMON = ("STACK", "--json", "--here", "--output DIR")


def _docstrings(section: type[BaseModel]) -> dict[str, str]:
    """By field. Pydantic can read these too, but would do so at every start of a command."""
    found = {}
    for kind in (kind for kind in section.__mro__ if kind.__module__.startswith("zerolab.")):
        [definition] = ast.parse(inspect.getsource(kind)).body
        assert isinstance(definition, ast.ClassDef)
        for pair in itertools.pairwise(definition.body):
            match pair:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    found[name] = " ".join(text.split())
    return found


def _choices(annotation: object) -> list[str]:
    if get_origin(annotation) is Literal:
        return [f"`{choice}`" for choice in get_args(annotation)]
    return [choice for inner in get_args(annotation) for choice in _choices(inner)]


def _default(field: FieldInfo) -> str:
    value = field.default
    if field.is_required() or isinstance(value, BaseModel) or value in (None, "", [], {}):
        return ""
    return f"`{value:g}`" if isinstance(value, float) else f"`{str(value).lower()}`"


def _key_rows(section: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, str, str]]:
    """Each key's path, default and meaning."""
    docstrings = _docstrings(section)
    for name, field in section.model_fields.items():
        path, inner = prefix + (field.alias or name), section_in(field.annotation)
        if name in docstrings:
            meaning, _, derived = docstrings[name].partition(" Default: ")
            if choices := _choices(field.annotation):
                meaning += f" Values: {', '.join(choices)}."
            yield path, derived.rstrip(".") or _default(field), meaning
        elif not inner:
            raise ValueError(f"{section.__name__}.{name} needs a docstring")
        if inner and inner is not Run:
            is_named = get_origin(field.annotation) is dict
            yield from _key_rows(inner, f"{path}.<name>." if is_named else f"{path}.")


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    cells = [header, ["---"] * len(header), *([f"`{first}`", *rest] for first, *rest in rows)]
    return ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in cells]


def _commands(path: str, command: Any) -> Iterator[str]:
    if hasattr(command, "commands"):
        for name in sorted(command.commands):
            yield from _commands(f"{path} {name}".strip(), command.commands[name])
        return
    context = typer.Context(command)
    arguments = [
        re.sub(r"[{}]|(?<=\.\.\.\])\.\.\.", "", w)
        for w in command.collect_usage_pieces(context)[1:]
    ]
    records = [parameter.get_help_record(context) for parameter in command.params]
    rows = [
        (re.sub(r" <(str|path|list\[str\])>| range", "", name), " ".join(text.split()))
        for name, text in filter(None, records)
    ]
    common = [f"[{name}]" for name, _ in rows if name in _COMMON and name.startswith("-")]
    yield from (f"### {path}", "", f"`{' '.join(['zerolab', path, *arguments, *common])}`", "")
    yield from (command.help, "")
    if own := [
        (name, re.sub("<(?=[a-z])", "&lt;", text)) for name, text in rows if name not in _COMMON
    ]:
        yield from (*_table(("Argument", "Meaning"), own), "")


def _generated(kind: str, keys: list[str]) -> Iterable[str]:
    if kind == "commands":
        return _commands("", typer.main.get_command(app))
    rows = sorted(_key_rows(Run))
    if kind == "keys":
        rows = [row for key in keys for row in _key_rows(Lab) if row[0].split(".")[0] == key]
    return _table(("Key", "Default", "Meaning"), rows)


def rewritten(page: str) -> str:
    def fill(found: re.Match[str]) -> str:
        table = "\n".join(_generated(found[2], found[3].split())).strip()
        return f"{found[1]}\n{table}\n\n<!-- end -->"

    return TABLE.sub(fill, page)


if __name__ == "__main__":
    for file in PAGES:
        file.write_text(rewritten(file.read_text("utf-8")), "utf-8")
