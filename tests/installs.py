"""zerolab as users get it: built, and installed outside the checkout."""

import os
import subprocess

from labs import ROOT


def uv(*arguments, **env):
    """Offline: set-up left all that is needed in uv's cache."""
    command = ["uv", "--offline", "--quiet", *arguments]
    subprocess.run(command, cwd=ROOT, env={**os.environ, **env}, check=True)


def build_wheel(folder):
    """By way of a source archive, which is the harder path for the package's symlinks."""
    uv("build", "--out-dir", folder)
    return next(folder.glob("*.whl"))


def install_without_torch(folder):
    """Returns the new environment's bin folder."""
    uv(
        "sync",
        "--frozen",
        "--no-dev",
        "--no-install-project",
        UV_PROJECT_ENVIRONMENT=str(folder / "env"),
        VIRTUAL_ENV="",
    )
    uv("pip", "install", "--no-deps", "--python", folder / "env/bin/python", build_wheel(folder))
    return folder / "env/bin"
