"""`zerolab data`, on a model that has a tokenizer and no weights."""

import json

import pytest
import transformers
from data_files import as_lines, chat, write_tokenizer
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
