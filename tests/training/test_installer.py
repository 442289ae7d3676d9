"""The environment's installer, on a lock of one small wheel."""

import hashlib
import os
import subprocess
import tomllib
import zipfile

import pytest
from labs import ROOT

from zerolab import versions
from zerolab.plan.cluster.runtime import ENVIRONMENT_INSTALLER, ENVIRONMENT_LOCK


@pytest.fixture
def install(tmp_path):
    wheel = tmp_path / "tiny-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("tiny.py", "ANSWER = 42\n")
        archive.writestr(
            "tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n"
        )
        archive.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("tiny-1.dist-info/RECORD", "")

    def run(sha256=None):
        sha256 = sha256 or hashlib.sha256(wheel.read_bytes()).hexdigest()
        (tmp_path / "lock").write_text(
            f"--no-index\n--find-links .\ntiny==1 --hash=sha256:{sha256}\n"
        )
        command = ["bash", ENVIRONMENT_INSTALLER, "lock", tmp_path / "env"]
        env = {**os.environ, "UV_OFFLINE": "1", "UV_NO_CACHE": "1"}
        return subprocess.run(
            command, cwd=tmp_path, env=env, capture_output=True, text=True, check=False
        )

    return run


def test_it_installs_once_with_bytecode_and_works_at_another_path(tmp_path, install):
    assert install().returncode == 0
    assert list(tmp_path.glob("env/lib/*/site-packages/__pycache__/tiny.*.pyc"))
    assert "installed already" in install("0" * 64).stdout
    python = (tmp_path / "env").rename(tmp_path / "mounted") / "bin/python"
    assert subprocess.check_output([python, "-c", "import tiny; print(tiny.ANSWER)"]) == b"42\n"


def test_a_wrong_hash_fails_and_the_next_try_starts_afresh(tmp_path, install):
    failed = install("0" * 64)
    assert failed.returncode != 0
    assert "Hash mismatch" in failed.stderr
    (tmp_path / "env/leftover").touch()
    assert install().returncode == 0
    assert not (tmp_path / "env/leftover").exists()


def test_nodes_get_the_versions_that_these_tests_ran():
    export = (
        "uv export --frozen --only-group environment --no-emit-project --no-header --no-annotate"
    )
    exported = subprocess.check_output(export.split(), cwd=ROOT, text=True)
    assert ENVIRONMENT_LOCK.read_text() == exported, "run `make lock`"
    assert f"\nray=={versions.RAY} " in exported
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert set(project["project"]["optional-dependencies"]["train"]) < set(
        project["dependency-groups"]["environment"]
    )
    assert f"pulumi-kubernetes=={versions.PULUMI_KUBERNETES}" in project["project"]["dependencies"]
