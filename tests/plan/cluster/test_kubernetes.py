import json

import pytest
from labs import plan_of, problems_of, write_stack
from typer.testing import CliRunner

from zerolab import versions
from zerolab.cli.main import app
from zerolab.errors import ZerolabError

SSH = """
ssh: {}
nodes: {cp-1: {role: control-plane, address: 192.0.2.10, training: true, cores: 8, memory: 32Gi}}
"""


def planned(folder, written):
    return plan_of(folder, f"{SSH}kubernetes: {written}").kubernetes


@pytest.mark.parametrize(
    ("lab", "version"),
    [
        (SSH, "1.36.8"),
        ("sandbox: {}", versions.SANDBOX_KUBERNETES),
        ("kubeconfig: k\nquota: {cpu: 8, memory: 32Gi}", None),
    ],
)
def test_plan_shows_what_a_new_lab_gets(tmp_path, lab, version):
    file = str(write_stack(tmp_path, lab))
    report = json.loads(CliRunner().invoke(app, ["plan", file, "--json"]).stdout)
    assert report["kubernetes"] == version
    printed = CliRunner().invoke(app, ["plan", file]).stdout
    assert ("A lab that is deployed keeps its own version" in printed) == bool(version)


@pytest.mark.parametrize("written", ["1.35", "'1.35'", "V1.35", "' 1.35 '", "1.35.12", "v1.35.12"])
def test_every_spelling_of_a_version_is_read(tmp_path, written):
    assert planned(tmp_path, written).for_new_lab == "1.35.12"


@pytest.mark.parametrize(
    "written", ["1.33", "1.37.0", "1.30", "1.350", "latest", "1.36.x", "136", "true", "1.36.08"]
)
def test_another_version_is_refused_as_it_was_typed(tmp_path, written):
    [problem] = problems_of(tmp_path, f"{SSH}kubernetes: {written}")
    assert problem.path.endswith("kubernetes")
    assert written in problem.message and "1.36" in problem.fix


def test_plan_says_that_support_has_ended(tmp_path):
    file = str(write_stack(tmp_path, f"{SSH}kubernetes: 1.34"))
    assert "support ended on 2026-10-27" in CliRunner().invoke(app, ["plan", file]).stdout


@pytest.mark.parametrize(
    ("deployed", "written", "version"),
    [
        ("1.34.3", "", "1.34.3"),
        ("1.34.3", "1.34.3", "1.34.3"),
        ("1.35.4", "1.35", "1.35.4"),
        ("1.35.4", "1.35.11", "1.35.11"),
        ("1.35.4", "1.36", "1.36.8"),
        ("1.36.9", "1.36", "1.36.9"),
        ("1.36.8", "1.36.10", "1.36.10"),
    ],
)
def test_a_lab_moves_only_when_asked_and_by_a_patch_or_a_minor(
    tmp_path, deployed, written, version
):
    assert planned(tmp_path, written).for_lab_with(deployed) == version


@pytest.mark.parametrize(
    ("deployed", "written", "words"),
    [
        ("1.34.3", "1.36.8", "kubernetes: 1.35 and run `pulumi up`; then set kubernetes: 1.36.8"),
        ("1.36.8", "1.35", "cannot go back"),
        ("1.35.12", "1.35.4", "cannot go back"),
    ],
)
def test_skipping_and_going_back_are_refused(tmp_path, deployed, written, words):
    with pytest.raises(ZerolabError, match=words):
        planned(tmp_path, written).for_lab_with(deployed)
