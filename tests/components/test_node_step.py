import subprocess
import time

import pytest

from zerolab.components.node_step import NodeStepProvider
from zerolab.components.remote.ssh import SCRIPTS

DAY_S = 86400


@pytest.mark.parametrize(("days", "due"), [(89, False), (91, True)])
def test_a_step_that_repeats_is_due_after_its_time(days, due):
    step = {"script": "a", "repeat_s": 90 * DAY_S}
    olds = {**step, "applied": time.time() - days * DAY_S}
    assert NodeStepProvider().diff("id", olds, step).changes is due


def test_a_fixed_value_that_changes_fails_the_check_and_a_new_one_does_not():
    news = {"values": {"VERSION": "1.35.0"}, "fixed": {"VERSION": "not from {old} to {new}"}}
    check = NodeStepProvider().check
    [failure] = check({"values": {"VERSION": "1.34.3"}}, news).failures
    assert failure.reason == "not from 1.34.3 to 1.35.0"
    assert check({}, news).failures == check({"values": {}}, news).failures == []


@pytest.mark.parametrize(("status", "passes"), [(0, True), (2, True), (1, False)])
def test_cloud_init_may_end_with_warnings_but_not_with_errors(tmp_path, status, passes):
    (program := tmp_path / "cloud-init").write_text(f"#!/bin/sh\necho its log\nexit {status}\n")
    program.chmod(0o755)
    result = subprocess.run(
        ["bash", "-euc", ". ./functions.sh && . ./claim-machine.sh && wait_for_cloud_init"],
        cwd=SCRIPTS,
        env={"PATH": f"{tmp_path}:/usr/bin:/bin"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert (result.returncode == 0, "its log" in result.stderr) == (passes, not passes)


def checked(deployed, asked):
    wish = {"asked": asked, "for_new_lab": {"1.35": "1.35.12"}.get(asked, "1.36.8")}
    news = {"values": {"VERSION": wish["for_new_lab"]}, "kubernetes": wish}
    olds = {"values": {"VERSION": deployed}} if deployed else {}
    return NodeStepProvider().check(olds, news)


@pytest.mark.parametrize(
    ("deployed", "asked", "version"),
    [(None, "", "1.36.8"), ("1.34.3", "", "1.34.3"), ("1.34.3", "1.35", "1.35.12")],
)
def test_the_version_follows_the_one_that_was_deployed(capsys, deployed, asked, version):
    result = checked(deployed, asked)
    assert (result.inputs["values"]["VERSION"], result.failures) == (version, [])
    assert f"Kubernetes {version}, whose support end" in capsys.readouterr().err


def test_a_version_that_cannot_be_reached_fails_the_check():
    [failure] = checked("1.34.3", "1.36").failures
    assert "cannot skip" in failure.reason
