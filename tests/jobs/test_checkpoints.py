"""Against the real file agent in a local process."""

import json

import pytest
from local_files import local_files

from zerolab.jobs import checkpoints
from zerolab.jobs.backends.cluster import backend
from zerolab.jobs.submissions import Ref


@pytest.fixture
def listed(tmp_path, monkeypatch):
    def ref(run, submission):
        return Ref(run, submission, str(tmp_path))

    def write(name, status, size, user="ada", resumes=None):
        folder = tmp_path / "a" / name
        for step in "step-1", "step-2", ".partial-0":
            (folder / "checkpoints" / step).mkdir(parents=True)
            (folder / "checkpoints" / step / "shard").write_bytes(bytes(size))
            (folder / "checkpoints" / step / "complete").touch()
        (folder / "contract").mkdir()
        submission = {"user": user, "resumes": resumes and ref("a", resumes).folder}
        (folder / "contract/run.json").write_text(json.dumps({"submission": submission}))
        if status:
            (folder / "result.json").write_text(json.dumps({"status": status}))

    write("done", "succeeded", 50)
    write("failed", "failed", 40)
    write("bens", "succeeded", 30, "ben")
    write("origin", "stopped", 20)
    write("waiting", None, 10, resumes="origin")
    monkeypatch.setattr(backend.ClusterBackend, "user", "admin")
    monkeypatch.setattr(backend.ClusterBackend, "active", lambda _: [ref("a", "waiting")])
    monkeypatch.setattr(backend, "runs_of", lambda *_: str(tmp_path))
    with local_files() as files:
        return checkpoints.list_checkpoints(
            backend.ClusterBackend(files, str(tmp_path), None), None
        )


def names(found):
    return {(checkpoint.submission, checkpoint.step) for checkpoint in found}


def test_the_largest_come_first(listed):
    assert [c.size_bytes for c in listed] == [s for s in (50, 40, 30, 20, 10) for _ in range(3)]


def test_what_a_job_uses_or_a_resume_needs_stays_and_so_do_other_members(listed):
    usual = {("done", 1), ("done", 2), ("done", None), ("failed", 1), ("failed", None)}
    assert names(checkpoints.prunable(listed, "ada", 0, False)) == usual
    assert names(checkpoints.prunable(listed, "ada", 0, True)) == usual | {("failed", 2)}
    everyones = names(checkpoints.prunable(listed, "admin", 0, False))
    assert everyones - usual == {("bens", 1), ("bens", 2), ("bens", None)}
    assert checkpoints.prunable(listed, "admin", 3600, True) == []
