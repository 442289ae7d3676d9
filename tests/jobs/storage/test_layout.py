"""From one folder for all, as 0.1.0 had it, to a folder for each member."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest

from zerolab.jobs.storage.layout_agent import Layout


def write(file, text=""):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


@pytest.fixture
def root(tmp_path):
    def run(name, user, **paths):
        submission = json.dumps({"submission": {"user": user, **paths}})
        write(tmp_path / f"runs/{name}/contract/run.json", submission)
        write(tmp_path / f"runs/{name}/model/weights", name)

    run("chat/1", "ada", data_path="/shared/uploads/aa/hers.jsonl", model_path="/shared/uploads/mm")
    run("chat/2", "ben", model_path="/shared/uploads/mm")
    run("again/3", "ben", model_path="/shared/runs/chat/1/model")
    run("chat/4", "admin")
    run("chat/5", "gone")
    write(tmp_path / "runs/cut/6/contract/run.json", "{")
    for name in "uploads/aa/hers.jsonl", "uploads/mm/config.json", "data/a.txt", "top.txt":
        write(tmp_path / name, name)
    write(tmp_path / "common/notes", "a folder of that name")
    return tmp_path


def tree(root):
    """Of links, where they lead."""
    return {
        str(path.relative_to(root)): str(path.readlink()) if path.is_symlink() else path.read_text()
        for path in root.rglob("*")
        if path.is_symlink() or path.is_file()
    }


def test_runs_go_to_their_submitters_with_what_they_read(root):
    before = {name: text for name, text in tree(root).items() if not name.startswith("common/")}
    Layout(root, ["ada", "ben"]).arrange(had_members=True)
    assert {name: (root / name).read_text() for name in before} == before
    ada, ben = (tree(root / "members" / name) for name in ("ada", "ben"))
    assert {name for name in ada if name.startswith(("runs", "uploads"))} == {
        *("runs/chat/1/contract/run.json", "runs/chat/1/model/weights"),
        *("uploads/aa/hers.jsonl", "uploads/mm/config.json"),
    }
    assert ben["runs/chat/1/model/weights"] == "chat/1" and "uploads/aa/hers.jsonl" not in ben
    assert "runs/chat/1/contract/run.json" not in ben
    assert (root / "members/ada/uploads/mm/config.json").stat().st_nlink == 1
    assert ada["data/a.txt"] == ben["data/a.txt"] == "../common/admin/data/a.txt"
    assert ada["top.txt"] == "common/admin/top.txt"
    assert (root / "common-before-0.2/notes").read_text() == "a folder of that name"
    assert not (root / "runs/chat/5").is_symlink()


def test_it_can_be_cut_off_at_any_rename_and_run_again(root, tmp_path_factory, monkeypatch):
    original = shutil.copytree(root, tmp_path_factory.mktemp("before") / "shared")
    Layout(root, ["ada", "ben"]).arrange(had_members=True)
    for method in "rename", "symlink_to":
        real = getattr(Path, method)
        for allowed in range(20):
            copy = shutil.copytree(original, tmp_path_factory.mktemp("cut") / "shared")
            calls = iter(range(allowed))

            def cut_off(*arguments, calls=calls, real=real):
                if next(calls, None) is None:
                    raise KeyboardInterrupt
                return real(*arguments)

            with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
                patch.setattr(Path, method, cut_off)
                Layout(copy, ["ada", "ben"]).arrange(had_members=True)
            Layout(copy, ["ada", "ben"]).arrange(had_members=True)
            assert tree(copy) == tree(root), (method, allowed)


def test_the_files_of_a_lab_that_never_had_members_stay_the_administrators(root):
    Layout(root, []).arrange(had_members=False)
    Layout(root, ["ada"]).arrange(had_members=False)
    assert tree(root / "members") == tree(root / "common") == {}


def test_a_namesake_inherits_nothing(root):
    for members in ["ada"], [], ["ada"]:
        Layout(root, members).arrange(had_members=True)
    assert tree(root / "members") == {}
    [kept] = root.glob("former-members/ada-*")
    assert (kept / "private/runs/chat/1/model/weights").read_text() == "chat/1"
