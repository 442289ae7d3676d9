"""zerolab as users get it: built, and installed outside the checkout."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from labs import ROOT

from zerolab import versions
from zerolab.cache import cached
from zerolab.tools.conda import conda_prefix

RELEASE = "a3db50a"
_SYNC = ("sync", "--frozen", "--no-dev", "--no-install-project", "--python")


def uv(*arguments, source=ROOT, **env):
    """Offline: set-up left all that is needed in uv's cache."""
    command = ["uv", "--offline", "--quiet", *arguments]
    subprocess.run(command, cwd=source, env={**os.environ, **env}, check=True)


def build_wheel(folder, source=ROOT):
    """By way of a source archive, which is the harder path for the package's symlinks."""
    uv("build", "--out-dir", folder, source=source)
    return next(folder.glob("*.whl"))


def install_without_torch(folder, python=sys.executable, source=ROOT):
    """Returns the environment's bin folder. In the same folder again, it is an upgrade."""
    uv(*_SYNC, python, source=source, UV_PROJECT_ENVIRONMENT=str(folder / "env"), VIRTUAL_ENV="")
    with tempfile.TemporaryDirectory() as built:
        wheel = build_wheel(Path(built), source)
        uv("pip", "install", "--reinstall", "--no-deps", "-p", folder / "env/bin/python", wheel)
    return folder / "env/bin"


def release_source():
    """Commit RELEASE of this repository, as a folder."""

    def unpack(folder):
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)

    return cached(f"release-{RELEASE}", unpack)


def portable_python():
    """Brings its own libraries, so it also runs when copied to a sandbox machine."""
    return conda_prefix(versions.SANDBOX_PYTHON_PACKAGES) / "bin/python3"


if __name__ == "__main__":
    # Set-up: fills uv's cache for that Python, which may not be this one's version.
    with tempfile.TemporaryDirectory() as name:
        variables = {**os.environ, "UV_PROJECT_ENVIRONMENT": name, "VIRTUAL_ENV": ""}
        subprocess.run(["uv", "--quiet", *_SYNC, portable_python()], env=variables, check=True)
