"""Writes a new project. The template's files are links to those of zerolab's own project."""

import re
from collections.abc import Mapping
from pathlib import Path

from zerolab.errors import ZerolabError

TEMPLATE = Path(__file__).parent / "template"
# No `virtualenv`: the program runs in the Python that has zerolab, wherever that is.
# Without `toolchain`, Pulumi takes uv or Poetry if any folder above has a lock file of theirs.
_RUNTIME = """\
runtime:
  name: python
  options:
    toolchain: pip
"""
_PROJECT = f"""\
name: zerolab
description: A lab for training language models
{_RUNTIME}stackConfigDir: stacks
"""
_IGNORED = ".zerolab/\n/runs/\n/model/\n/*.html\n__pycache__/\n*.kubeconfig\n*.scrape.yaml\n"


def create_project(folder: Path, more: Mapping[str, bytes] | None = None) -> list[Path]:
    files = {"Pulumi.yaml": _PROJECT.encode(), **(more or {})}
    for source in sorted(TEMPLATE.rglob("*")):
        if source.is_file():
            files[str(source.relative_to(TEMPLATE)).removesuffix(".txt")] = source.read_bytes()
    if existing := [name for name in files if (folder / name).exists()]:
        raise ZerolabError(f"{folder} has {', '.join(existing)} already", "use another folder")
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    with (folder / ".gitignore").open("a") as stream:
        stream.write("\n" * bool(stream.tell()) + _IGNORED)
    return [folder / name for name in files]


def pin_toolchain(project_file: Path) -> bool:
    """In a project that release 0.1.0 wrote. Returns whether the file has changed."""
    before = project_file.read_bytes() if project_file.is_file() else b""
    after = re.sub(rb"(?m)^runtime: python\r?\n", _RUNTIME.encode(), before)
    if after == before or b"stackConfigDir: stacks" not in before:
        return False
    project_file.write_bytes(after)
    return True
