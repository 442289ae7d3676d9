"""A script's working folder: which of its files go to the lab."""

import logging
import os
import posixpath
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from zerolab.errors import ZerolabError
from zerolab.jobs.storage.files import Entry, Files
from zerolab.jobs.storage.syntax import require_syntax
from zerolab.lab.problems import RunPath
from zerolab.lab.stack import SHARED, Stack
from zerolab.lab.units import MIB
from zerolab.training.contract.jobs import Inputs

log = logging.getLogger(__name__)

MAX_FILES = 2000
MAX_BYTES = 200 * MIB
_CREDENTIAL_BYTES = 2**16
_CREDENTIALS = (
    b"PRIVATE KEY-----\n",
    b"PRIVATE KEY-----\r",
    b"\ncurrent-context:",
    b"\nencryptionsalt:",
)


@dataclass(frozen=True)
class Workdir:
    folder: Path
    script: Path
    """Inside `folder`, and relative to it."""


def find_workdir(stack: Stack, run: Inputs) -> Workdir:
    assert run.code
    written, place = run.code, stack.run_path(run.name)
    script = Path(os.path.abspath(stack.local_path(run.code.path)))
    folder = script.parent
    if written.workdir:
        folder = Path(os.path.abspath(stack.local_path(written.workdir)))
        if not folder.is_dir():
            raise ZerolabError(
                f"{place.key('workdir')}: there is no folder {folder}", "correct the path"
            )
        script = script if script.is_file() else folder / run.code.path
    if not script.is_file():
        raise ZerolabError(f"{place.key('script')}: there is no file {script}", "correct the path")
    if not Path(os.path.abspath(script)).is_relative_to(folder):
        raise ZerolabError(
            f"{place.key('script')}: {script} is outside {folder}",
            "set workdir to a folder that has it",
        )
    require_syntax(script.read_bytes(), place.key("script"), str(script))
    for entry in written.pip:
        if (
            entry.endswith((".txt", ".whl"))
            and "://" not in entry
            and not (folder / entry).exists()
        ):
            raise ZerolabError(f"{place.key('pip')}: {folder} has no {entry}", "correct the path")
    return Workdir(folder, Path(os.path.abspath(script)).relative_to(folder))


def _is_left_out(folder: Path) -> bool:
    is_environment = (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()
    is_results = folder.name == "runs" and any(folder.glob("*/*/contract"))
    return (
        folder.name.startswith(".") or folder.name == "__pycache__" or is_environment or is_results
    )


def files_to_copy(workdir: Workdir, run: RunPath) -> list[Path]:
    """Relative to the folder. Without hidden files, environments, results and credentials."""
    found: list[Path] = []
    sizes: Counter[str] = Counter()
    for parent, folders, names in os.walk(workdir.folder):
        folders[:] = sorted(name for name in folders if not _is_left_out(Path(parent, name)))
        for link in (path for name in folders if (path := Path(parent, name)).is_symlink()):
            log.info("Not copied, since it is a link to a folder: %s", link)
        for file in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            if not file.is_file():
                continue
            size = file.stat().st_size
            if size < _CREDENTIAL_BYTES and any(s in file.read_bytes() for s in _CREDENTIALS):
                log.info("Not copied, since it looks like a credential: %s", file)
                continue
            found.append(file.relative_to(workdir.folder))
            sizes[found[-1].parts[0]] += size
            if len(found) > MAX_FILES or sizes.total() > MAX_BYTES:
                counts = Counter(path.parts[0] for path in found)
                [(most, _)] = (counts if len(found) > MAX_FILES else sizes).most_common(1)
                raise ZerolabError(
                    f"{run.key('workdir')}: {workdir.folder} has more than {MAX_FILES} files or "
                    f"{MAX_BYTES // MIB} MiB, most of it in {most}",
                    "keep the code in a folder of its own, and copy data with `zerolab put`",
                )
    return found if workdir.script in found else [*found, workdir.script]


def shared_files_to_copy(files: Files, folder: str, script: str, run: RunPath) -> list[Entry]:
    """Like `files_to_copy`, on the lab's storage. Of /shared itself, only the Python files."""
    name = posixpath.relpath(script, folder)
    if name.startswith("../"):
        message = f"{run.key('script')}: {script} is outside {folder}"
        raise ZerolabError(message, "set workdir to a folder that has it")
    if posixpath.normpath(folder) == SHARED and "/" not in name:
        return [e for e in files.listing(folder) if e.name.endswith(".py") or e.name == name]
    found = [
        entry
        for entry in files.walk(folder)
        if entry.name == name
        or not any(part.startswith(".") or part == "__pycache__" for part in Path(entry.name).parts)
    ]
    if len(found) > MAX_FILES or sum(entry.size for entry in found) > MAX_BYTES:
        raise ZerolabError(
            f"{run.key('workdir')}: {folder} has more than {MAX_FILES} files or "
            f"{MAX_BYTES // MIB} MiB, and each submission gets a copy",
            "keep the code in a folder of its own",
        )
    return found
