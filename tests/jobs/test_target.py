import shlex

import pytest
from labs import write_stack

from zerolab.errors import UsageError
from zerolab.jobs.target import find_target


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KUBECONFIG", "none")
    stack = write_stack(tmp_path, {"sandbox": {}}, "own")
    (tmp_path / "copy.yaml").write_text(stack.read_text())
    (tmp_path / "ada.yaml").write_text("contexts: [{name: zerolab-vision}]\n")
    (tmp_path / "work").mkdir()
    (tmp_path / "work/My run.yml").write_text("model: m\ndata: d\n")
    (tmp_path / "named.yaml").write_text("name: chat\nmodel: m\ndata: d\n")


def target(typed, here):
    return find_target(*[*shlex.split(typed), None, None][:2], here)


@pytest.mark.parametrize(
    ("typed", "which", "folder"),
    [
        ("", None, "runs"),
        ("chat", "chat", "runs"),
        ("own", None, "runs"),
        ("own chat", "chat", "runs"),
        ("copy.yaml chat", "chat", "runs"),
        ("named.yaml", "chat", "runs"),
        ("'work/My run.yml'", "my-run", "work/runs"),
        ("'work/My run.yml' 2026-1", "2026-1", "work/runs"),
        ("own 'work/My run.yml'", "my-run", "work/runs"),
    ],
)
def test_on_this_computer(tmp_path, typed, which, folder):
    found = target(typed, here=True)
    assert (found.lab, found.which, found.runs_folder) == (None, which, tmp_path / folder)


@pytest.mark.parametrize(
    ("typed", "lab", "which"),
    [
        ("own named.yaml", "own", "chat"),
        ("ada.yaml named.yaml", "ada.yaml", "chat"),
        ("ada.yaml", "ada.yaml", None),
        ("copy.yaml chat", "copy.yaml", "chat"),
    ],
)
def test_on_a_lab(typed, lab, which):
    found = target(typed, here=False)
    assert (found.lab, found.which) == (lab, which)


def test_a_run_file_alone_goes_to_the_members_lab_or_asks_where(monkeypatch):
    with pytest.raises(UsageError, match="add --here"):
        target("named.yaml", here=False)
    monkeypatch.setenv("KUBECONFIG", "ada.yaml")
    assert target("named.yaml", here=False).lab == "vision"


@pytest.mark.parametrize(
    ("typed", "words"), [("gone.yaml", r"cannot read .*gone.yaml"), ("a.py", "script: a.py")]
)
def test_what_is_no_run_file_is_named(typed, words):
    with pytest.raises(UsageError, match=words):
        target(typed, here=True)
