"""`zerolab data`, on a model that has a tokenizer and no weights."""

import json

import pytest
import transformers
from data_files import CHATML, as_lines, chat, write_tokenizer
from labs import write_stack
from recorded import shared_at
from typer.testing import CliRunner

from zerolab.cli.main import app


@pytest.fixture
def zerolab(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    size = len(write_tokenizer(tmp_path / "tiny", template=None))
    # Far too large for this computer, which need not train it.
    config = transformers.LlamaConfig(vocab_size=size, num_hidden_layers=400)
    config.save_pretrained(tmp_path / "tiny")
    keys = "model: ./tiny\ndata: rows.jsonl\nchat_template: chatml\nsequence_length: 32\n"
    (tmp_path / "run.yaml").write_text(keys)

    def run(records, *options):
        (tmp_path / "rows.jsonl").write_text("\n" + as_lines(records))
        return CliRunner().invoke(app, ["data", "run.yaml", "--here", *options])

    return run


def test_it_gives_the_rows_their_lengths_and_what_is_dropped(zerolab, tmp_path):
    result = zerolab(
        [{**chat("Q", "é"), "id": 1}] * 99 + [chat("Q", "A" * 50)], "--json", "--rows", "1"
    )
    assert result.exit_code == 0, result.output
    found = json.loads(result.stdout)
    assert (found["ok"], found["rows_read"], found["rows_kept"]) == (True, 100, 99)
    assert found["dropped"] == {"too_long": 1}
    assert found["lengths"] == {"p50": 23, "p99": 23, "max": 71}
    assert 'columns that are not read: "id"' in found["notes"]
    [sample] = found["samples"]
    assert sample["line"] == 2
    assert [(segment["text"], segment["learned"]) for segment in sample["segments"]] == [
        ("<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n", False),
        ("é<|im_end|>", True),
        ("\n", False),
    ]
    assert {file.name for file in tmp_path.iterdir()} == {"tiny", "rows.jsonl", "run.yaml"}


def test_where_the_run_would_stop_it_shows_why_and_rows_stay_text(zerolab):
    result = zerolab([chat("\x1b[2J", "[b]"), chat("Q", "A" * 50)])
    assert result.exit_code == 1
    assert "\\x1b[2J" in result.stdout and "«[b]<|im_end|>»" in result.stdout
    assert "█  over the sequence_length of 32" in result.stdout
    assert "set sequence_length: 71" in result.stderr


def test_on_a_lab_it_reads_what_is_on_shared(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shared = tmp_path / "storage"
    write_tokenizer(shared / "tiny", template=None)
    transformers.LlamaConfig().save_pretrained(shared / "tiny")
    (shared / "t.jinja").write_text(CHATML)
    (shared / "rows.csv").write_text("question,reply\nQ,A\n")
    (tmp_path / "notes.txt").write_text("N\n")
    mapped = {"path": "/shared/rows.csv", "columns": {"prompt": "question", "completion": "reply"}}
    run = {
        "model": "/shared/tiny",
        "data": [mapped, "notes.txt"],
        "chat_template": "/shared/t.jinja",
    }
    write_stack(tmp_path, {"kubeconfig": "k", "runs": {"a": run}})
    connect = "zerolab.jobs.backends.cluster.connect"
    monkeypatch.setattr(f"{connect}.connect", lambda stack: None)
    monkeypatch.setattr(f"{connect}.open_files", lambda kube: shared_at(shared))
    result = CliRunner().invoke(app, ["data", "lab", "a"])
    assert result.exit_code == 0, result.output
    assert (
        "/shared/rows.csv, line 2\n<s><|user|>\nQ<|eot|>\n<|assistant|>\n«A<|eot|>»"
        in result.stdout
    )
    assert "notes.txt, line 1\n<s>«N</s>»" in result.stdout
