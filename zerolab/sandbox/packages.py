"""Debian packages and a package source, as a folder that a machine's apt can read."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from zerolab.tools.process import run


def write_package(
    folder: Path, name: str, version: str, files: Mapping[str, str | Path], conflicts: str = ""
) -> None:
    """`files` has each path's text, or the file to copy there."""
    control = f"Package: {name}\nVersion: {version}\nArchitecture: amd64\nMaintainer: zerolab\n"
    if conflicts:
        control += f"Conflicts: {conflicts}\n"
    control += "Description: a stand-in\n"
    tree = folder / "tree"
    for path, content in {"DEBIAN/control": control, **files}.items():
        (tree / path).parent.mkdir(parents=True, exist_ok=True)
        (tree / path).write_bytes(
            content.encode() if isinstance(content, str) else content.read_bytes()
        )
        (tree / path).chmod(0o644 if "systemd" in path else 0o755)
    package = folder / f"{name}_{version}.deb"
    run("dpkg-deb", "-Znone", "--root-owner-group", "--build", tree, package)
    shutil.rmtree(tree)


def write_index(folder: Path) -> None:
    entries = (
        f"{run('dpkg-deb', '--field', deb)}Filename: ./{deb.name}\nSize: {deb.stat().st_size}\n"
        f"SHA256: {run('sha256sum', deb).split()[0]}\n\n"
        for deb in sorted(folder.glob("*.deb"))
    )
    (folder / "Packages").write_text("".join(entries))
