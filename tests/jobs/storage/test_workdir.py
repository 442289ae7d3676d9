import contextlib

import pytest
from labs import plan_of

from zerolab.errors import ZerolabError
from zerolab.jobs.storage import workdir
from zerolab.jobs.storage.syntax import require_syntax
from zerolab.lab.problems import RunPath
from zerolab.lab.stack import Stack


@pytest.fixture
def copied(tmp_path):
    def copied(files, **run):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        spec = plan_of(tmp_path, {"sandbox": {}, "runs": {"a": run}}).runs["a"].contract.run
        found = workdir.find_workdir(Stack("lab", tmp_path / "x", tmp_path), spec.inputs)
        return str(found.script), sorted(map(str, workdir.files_to_copy(found, RunPath("a"))))

    return copied


def test_credentials_environments_and_results_stay_at_home(copied):
    files = {
        **dict.fromkeys(("a.py", "lib/b c.py", "runs.txt"), ""),
        **dict.fromkeys((".env", ".git/x", "env/pyvenv.cfg", "runs/a/1/contract/run.json"), ""),
        "config": "apiVersion: v1\r\ncurrent-context: zerolab-lab\r\n",
        "key": "-----BEGIN OPENSSH PRIVATE KEY-----\nabc",
    }
    found = copied({f"code/{name}": text for name, text in files.items()}, script="code/a.py")
    assert found == ("a.py", ["a.py", "lib/b c.py", "runs.txt"])


@pytest.mark.parametrize("script", ["code/src/a.py", "src/a.py"])
def test_the_script_is_named_from_the_run_file_or_from_its_workdir(copied, script):
    files = {"code/src/a.py": "", "code/b.py": ""}
    assert copied(files, script=script, workdir="code") == ("src/a.py", ["b.py", "src/a.py"])


@pytest.mark.parametrize(
    ("run", "words"),
    [
        ({"script": "b.py"}, "script: there is no file"),
        ({"script": "a.py", "workdir": "absent"}, "workdir: there is no folder"),
        ({"script": "a.py", "workdir": "code"}, "is outside"),
        ({"script": "a.py", "pip": "requirements.txt"}, "has no requirements.txt"),
    ],
)
def test_what_is_missing_is_named(copied, run, words):
    with pytest.raises(ZerolabError, match=words):
        copied({"a.py": "", "code/c.py": ""}, **run)


def test_a_folder_that_is_too_large_is_refused_with_what_fills_it(copied, tmp_path):
    (tmp_path / "weights").mkdir()
    with (tmp_path / "weights/large").open("wb") as stream:
        stream.truncate(workdir.MAX_BYTES + 1)
    with pytest.raises(ZerolabError, match="most of it in weights"):
        copied({"a.py": ""}, script="a.py")


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (b"import os\nif True\n    pass\n", "a.py, line 2: expected ':'"),
        (b"return 1\n", "line 1: 'return' outside function"),
        ("print(1)".encode("utf-16"), "a.py"),
        (b"\xef\xbb\xbfimport re\r\nre.compile('\\d')\r\n", None),
        (b"# coding: latin-1\nprint('\xe9')\n", None),
        (b"def first[T](items: list[T]) -> T: ...\n", None),
    ],
)
def test_a_script_that_python_cannot_read_is_refused(source, words):
    with pytest.raises(ZerolabError, match=words) if words else contextlib.nullcontext():
        require_syntax(source, "script", "a.py")
