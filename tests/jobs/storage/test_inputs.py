"""Where a run's data goes, against the real file agent in a local process."""

from pathlib import Path

import pytest
from data_files import CHATML, run_spec, write_tokenizer
from huggingface_hub import constants
from local_files import local_files
from loopback import serving

from zerolab.errors import ZerolabError
from zerolab.jobs.storage import inputs
from zerolab.lab.stack import Stack


@pytest.fixture
def stack(tmp_path):
    (tmp_path / "a.csv").write_text("text\na\n")
    (tmp_path / "b.txt").write_text("b\n")
    (tmp_path / "bad.jsonl").write_text('{"text": "a"}\nb\n')
    return Stack("lab", tmp_path / "Pulumi.lab.yaml", tmp_path)


@pytest.fixture
def place(stack, monkeypatch):
    monkeypatch.setattr(inputs, "UPLOADS", str(stack.project / "uploads"))
    monkeypatch.setattr(inputs, "_place_model", lambda *_: "/shared/model")
    with local_files(stack.project) as files:
        yield lambda **run: inputs.place(files, stack, run_spec(**run).inputs, lambda *_: None)


def test_here_files_are_used_where_they_are(stack):
    assert inputs.find_here(
        stack, run_spec(data="a/b", eval_data="b.txt").inputs, Path("/runs")
    ) == {
        "data_path": "a/b",
        "eval_data_path": str(stack.project / "b.txt"),
        "model_path": None,
        "adapter_path": None,
        "cache_folder": "/runs/.cache/tokens",
    }


def test_a_folder_is_not_taken_for_a_data_set_on_the_hub(stack):
    (stack.project / "data/train").mkdir(parents=True)
    with pytest.raises(ZerolabError, match="write hf://datasets/data/train"):
        inputs.find_here(stack, run_spec(data="data/train").inputs, Path("/runs"))


def test_both_files_are_checked_before_either_is_uploaded(stack, place):
    with pytest.raises(ZerolabError, match=r"runs\.a\.eval_data: .*bad\.jsonl, line 2"):
        place(data="a.csv", eval_data="bad.jsonl")
    assert not (stack.project / "uploads").exists()
    paths = place(data="a.csv", eval_data="b.txt")
    uploaded = [Path(paths[key]) for key in ("data_path", "eval_data_path")]
    assert [file.read_text() for file in uploaded] == ["text\na\n", "b\n"]
    assert all(file.is_relative_to(stack.project / "uploads") for file in uploaded)
    assert paths["cache_folder"] == "/shared/cache/tokens"


def test_each_entry_of_a_list_is_checked_with_its_own_columns(stack, place):
    (stack.project / "c.csv").write_text("body\nc\n")
    with pytest.raises(ZerolabError, match=r"runs\.a\.data\.1: .*c\.csv, line 1"):
        place(data=["a.csv", "c.csv"])
    paths = place(data=["a.csv", {"path": "c.csv", "columns": {"text": "body"}}])["data_path"]
    assert [Path(path).name for path in paths] == ["a.csv", "c.csv"]


def test_a_template_is_read_from_a_file_or_a_model_with_its_tokens(stack, place):
    (stack.project / "t.jinja").write_bytes(CHATML.encode("utf-8-sig"))
    write_tokenizer(stack.project / "other")
    write_tokenizer(stack.project / "base", template=None)
    assert place(data="a.csv", chat_template="t.jinja")["chat_template"].text == CHATML
    found = place(data="a.csv", chat_template="./other")["chat_template"]
    assert (found.text, found.tokens) == (CHATML, ("<|eot|>", "<|assistant|>"))
    for name, words in ("./base", "has no chat template"), ("gone.jinja", "does not exist"):
        with pytest.raises(ZerolabError, match=rf"runs\.a\.chat_template: {name}: {words}"):
            place(data="a.csv", chat_template=name)


def test_pods_must_reach_a_data_set_on_the_hub(place, monkeypatch):
    with serving(lambda path: (200 if path == "/api/datasets/a/b" else 404, {}, b"")) as address:
        monkeypatch.setattr(constants, "ENDPOINT", address)
        assert place(data="a/b@v1")["data_path"] == "a/b@v1"
    with pytest.raises(ZerolabError, match=r"(?s)pods cannot reach .*to_parquet"):
        place(data="a/b")
