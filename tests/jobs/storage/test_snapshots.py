"""Copies within the lab's storage, and its limits, against the real file agent."""

import pytest
from local_files import local_files

from zerolab.errors import ZerolabError
from zerolab.jobs.storage import snapshots
from zerolab.jobs.storage.snapshots import is_fixed, snapshot


def quiet(*_):
    pass


@pytest.fixture
def shared(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "UPLOADS", str(tmp_path / "uploads"))
    (tmp_path / "data/inner").mkdir(parents=True)
    (tmp_path / "data/inner/a.txt").write_text("first")
    (tmp_path / "data/empty").touch()
    (tmp_path / "data/inner/loop").symlink_to("..")
    return tmp_path


def test_each_version_is_copied_once_and_outlives_its_file(shared):
    file = shared / "data/inner/a.txt"
    with local_files(shared) as files:
        first, again = (snapshot(files, str(file), quiet) for _ in range(2))
        folder = snapshot(files, str(shared / "data"), quiet)
        file.write_text("other")  # in place, and of the same size
        second = snapshot(files, str(file), quiet)
        file.unlink()
        assert [files.tail(path) for path in (first, second)] == [b"first", b"other"]
        assert [entry.name for entry in files.walk(folder)] == ["empty", "inner/a.txt"]
    assert first == again and first.endswith("/a.txt")


def test_a_file_that_changes_while_it_is_copied_leaves_no_copy(shared):
    file = shared / "data/inner/a.txt"
    with local_files(shared) as files, pytest.raises(ZerolabError, match="changed while"):
        snapshot(files, str(file), lambda *_: file.write_text("longer than it was"))
    assert not [path for path in (shared / "uploads").rglob("*") if path.is_file()]


def test_a_copy_counts_against_the_members_limit_with_what_they_have_published(shared):
    for owner, size in ("ada", 90), ("ben", 1000):
        (shared / "common" / owner).mkdir(parents=True)
        (shared / "common" / owner / "set").write_bytes(bytes(size))
    with local_files(shared, MEMBER="ada", STORAGE_LIMIT="99") as files:
        assert (files.room().free_bytes, files.room().limit_is_hard) == (4, False)
        with pytest.raises(ZerolabError, match="needs 5 bytes, and 4 bytes is left of your limit"):
            snapshot(files, str(shared / "data/inner/a.txt"), quiet)


@pytest.mark.parametrize(
    ("path", "fixed"),
    [
        ("/shared/uploads/0a/rows.jsonl", True),
        (f"/shared/models/a--b/{'0' * 40}", True),
        ("/shared/models/mine", False),
        ("/shared/uploads/../data/rows.jsonl", False),
        ("/shared/runs/chat/1/model", False),
    ],
)
def test_only_what_is_never_written_again_needs_no_copy(path, fixed):
    assert is_fixed(path) == fixed


def test_the_administrator_does_not_follow_a_members_link_to_another(shared):
    for name in "ada", "ben":
        (shared / "members" / name).mkdir(parents=True)
    (shared / "members/ada/secret").write_text("hers")
    (link := shared / "members/ben/train.log").symlink_to("../ada/secret")
    with local_files(shared) as files:
        with pytest.raises(ZerolabError, match="leads out of the folder of ben"):
            next(files.chunks(str(link)))
        files.write(str(link), "replaced")
    assert (shared / "members/ada/secret").read_text() == "hers"
