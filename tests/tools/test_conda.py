"""The process around rattler. The real one installs the sandbox's programs in set-up."""

import pytest

from zerolab.errors import ZerolabError
from zerolab.tools.conda import conda_prefix

RATTLER_THAT_CRASHES_AT_EXIT = """
import atexit, os, pathlib

atexit.register(os._exit, 139)

class VirtualPackage:
    detect = list

async def solve(channels, packages, virtual_packages):
    if "missing" in packages:
        raise LookupError("No candidates were found for missing")
    return packages

async def install(records, prefix, show_progress):
    pathlib.Path(prefix, "installed").write_text("\\n".join(records))
"""


@pytest.fixture(autouse=True)
def rattler(tmp_path, monkeypatch):
    (tmp_path / "rattler.py").write_text(RATTLER_THAT_CRASHES_AT_EXIT)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("ZEROLAB_CACHE", str(tmp_path / "cache"))


def test_a_crash_at_exit_does_not_fail_an_install():
    packages = ["ollama ==0.24.0 cpu*", "go>=1.25"]
    assert (conda_prefix(packages) / "installed").read_text().splitlines() == packages


def test_a_failed_install_gives_its_cause_and_is_not_kept(tmp_path):
    with pytest.raises(ZerolabError, match="No candidates were found for missing"):
        conda_prefix(["missing"])
    assert not list(tmp_path.glob("cache/*.done"))
