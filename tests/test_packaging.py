import zipfile

import pytest
from installs import build_wheel, uv
from labs import ROOT

NEEDED = {
    "zerolab/components/lab.py",
    "zerolab/components/scripts/run-step.sh",
    "zerolab/training/entrypoint.py",
    "zerolab/training/environment.lock",
    "zerolab/sandbox/machine/usr/sbin/mount.nfs",
    "zerolab/project/template/stacks/Pulumi.local.yaml",
    "zerolab/project/template/data/lab-notes.jsonl",
}


def test_the_wheel_has_one_package_with_the_linked_folders_inside(tmp_path):
    with zipfile.ZipFile(build_wheel(tmp_path)) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
        assert (
            wheel.read("zerolab/project/template/__main__.py.txt")
            == (ROOT / "__main__.py").read_bytes()
        )
    assert {name.partition("/")[0] for name in names} == {"zerolab"}
    assert names > NEEDED


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout")
def test_so_has_an_install_from_git(tmp_path):
    uv("pip", "install", "--no-deps", "--target", tmp_path, f"git+{ROOT.as_uri()}")
    assert all((tmp_path / name).is_file() for name in NEEDED)
