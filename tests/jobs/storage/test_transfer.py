"""put and get, against the real file agent in a local process."""

import random

import pytest
from local_files import local_files

from zerolab.errors import ZerolabError
from zerolab.jobs.storage import transfer
from zerolab.jobs.storage.files import CHUNK_BYTES, shared_path

LARGE = random.Random(0).randbytes(2 * CHUNK_BYTES + 5)


@pytest.fixture
def shared(tmp_path, monkeypatch):
    (folder := tmp_path / "shared").mkdir()
    monkeypatch.setattr(transfer, "shared_path", lambda path: str(folder / path))
    return folder


def quiet(*_):
    pass


def interrupt(*_):
    raise KeyboardInterrupt


def contents(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


def test_a_folder_comes_back_the_same_whatever_its_names(tmp_path, shared):
    (source := tmp_path / "my data/sub").mkdir(parents=True)
    for name, content in {"large": LARGE, "empty": b"", "$(touch x) 'é\"\n": b"\n{}\n"}.items():
        (source / name).write_bytes(content)
    seen = []
    with local_files(shared) as files:
        transfer.put(files, source.parent, "in/", False, lambda *step: seen.append(step[1:]))
        transfer.get(files, "in/my data", str(tmp_path / "back"), False, quiet)
    assert contents(tmp_path / "back") == contents(source.parent) == contents(shared / "in/my data")
    assert len(seen) > 2
    assert seen[-1] == (len(LARGE) + 4,) * 2


def test_an_interrupted_copy_leaves_the_old_file_and_nothing_else(tmp_path, shared):
    (local := tmp_path / "local").mkdir()
    (local / "a").write_bytes(LARGE)
    (shared / "a").write_bytes(LARGE[::-1])
    with local_files(shared) as files, pytest.raises(KeyboardInterrupt):
        transfer.put(files, local / "a", "a", True, interrupt)
    with local_files(shared) as files, pytest.raises(KeyboardInterrupt):
        transfer.get(files, "a", str(local), True, interrupt)
    assert (contents(local), contents(shared)) == ({"a": LARGE}, {"a": LARGE[::-1]})


def test_a_file_is_replaced_only_by_force(tmp_path, shared):
    (tmp_path / "a").write_text("new")
    (shared / "a").write_text("old")
    with local_files(shared) as files:
        with pytest.raises(ZerolabError, match="--force"):
            transfer.put(files, tmp_path / "a", "a", False, quiet)
        with pytest.raises(ZerolabError, match="--force"):
            transfer.get(files, "a", str(tmp_path), False, quiet)
        assert contents(shared) == {"a": b"old"}
        transfer.put(files, tmp_path / "a", "a", True, quiet)
    assert contents(shared) == {"a": b"new"}


def test_paths_stay_under_shared():
    assert shared_path("data/../a") == shared_path("/shared/a") == "/shared/a"
    for outside in "/etc/passwd", "../a", "/shared-2/a":
        with pytest.raises(ZerolabError, match="outside /shared"):
            shared_path(outside)


def test_links_are_followed_both_ways_and_a_broken_one_is_named(tmp_path, shared, caplog):
    for folder in "source", "elsewhere":
        (tmp_path / folder).mkdir()
    (tmp_path / "elsewhere/a").write_text("a")
    for name, target in {"linked": "../elsewhere", "loop": ".", "broken": "nothing"}.items():
        (tmp_path / "source" / name).symlink_to(target)
    with local_files(shared) as files:
        transfer.put(files, tmp_path / "source", "in", False, quiet)
        (shared / "in/again").symlink_to("linked")
        (shared / "in/loop").symlink_to(".")
        transfer.get(files, "in", str(tmp_path / "back"), False, quiet)
    assert contents(tmp_path / "back") == {"linked/a": b"a", "again/a": b"a"}
    assert "link to nothing" in caplog.text and "source/broken" in caplog.text
