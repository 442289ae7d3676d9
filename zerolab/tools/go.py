"""Builds programs from Go modules. Go checks every module against its checksum database."""

import json
import logging
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from zerolab import versions
from zerolab.tools.conda import conda_prefix
from zerolab.tools.process import run

log = logging.getLogger(__name__)

_ENVIRONMENT = {
    "GOFLAGS": "-mod=mod -buildvcs=false",
    "GOGC": "400",
    "GOTOOLCHAIN": "auto",
    "GOWORK": "off",
}
# Without optimisation a build takes under half the time, and the programs mostly wait on others.
_QUICK = ("-trimpath", "-gcflags=all=-N -l -dwarf=false")


def _go(*arguments: str | Path, cwd: Path, cgo: bool = False) -> str:
    program = shutil.which("go") or conda_prefix(versions.GO_PACKAGES) / "bin/go"
    return run(program, *arguments, cwd=cwd, env={**_ENVIRONMENT, "CGO_ENABLED": str(int(cgo))})


def module_source(module: str) -> Path:
    """The read-only folder of `module`, given as path@version."""
    with tempfile.TemporaryDirectory() as work:
        return Path(json.loads(_go("mod", "download", "-json", module, cwd=Path(work)))["Dir"])


def build(
    target: Path,
    module: str,
    *packages: str,
    main: str = "",
    link: str = "",
    cgo: bool = False,
    replace: Sequence[str] = (),
) -> None:
    """Builds `module`, or its `packages`, or a program that imports it and whose source is `main`.

    For several packages, `target` is a folder. `replace` has directives like `old=new@version`.
    """
    log.info("Building %s from %s", target.name, module)
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        _go("mod", "init", "build", cwd=work)
        # Not `go get`, which would also fetch what only the module's root package imports.
        _go("mod", "edit", f"-require={module}", *(f"-replace={r}" for r in replace), cwd=work)
        if main:
            (work / "main.go").write_text(main)
        root = "." if main else module.partition("@")[0]
        paths = [f"{root}/{package}" for package in packages] or [root]
        _go("build", *_QUICK, f"-ldflags=-s -w {link}", "-o", target, *paths, cwd=work, cgo=cgo)
