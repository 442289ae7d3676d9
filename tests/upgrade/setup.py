"""As a program, fetches and builds all that the upgrade's tests need."""

import subprocess
import tempfile
from pathlib import Path

from installs import install_without_torch, portable_python, release_source

from zerolab import versions
from zerolab.sandbox.template import build_template

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        programs = install_without_torch(Path(name), portable_python(), release_source())
        for command in ("tools", "install"), ("sandbox", "build"):
            subprocess.run([programs / "zerolab", *command], cwd=name, check=True)
    for minor in versions.KUBERNETES_MINORS.values():
        build_template(minor.newest)
