"""Which token files a resumed run takes."""

import json
import os

import pytest
from data_files import chat, contract_for

from zerolab.training.data import preparation


@pytest.fixture
def first(bench, monkeypatch):
    """A submission from before a change to the code that tokenises."""
    file = bench.file([chat("Q", "A"), chat("Q", "B")])
    with monkeypatch.context() as patch:
        patch.setattr(preparation, "_code_identity", lambda: ["older"])
        bench.prepare(file)
    contract_for(bench.last, file).write(bench.last / "contract")
    return file, bench.last


def is_tokenised_again(bench, file, origin, **run):
    before = set((bench.folder / "cache").iterdir())
    bench.prepare(file, resumes=origin, **run)
    return set((bench.folder / "cache").iterdir()) != before


def test_it_keeps_them_while_its_data_and_keys_are_the_same(bench, first):
    file, origin = first
    assert not is_tokenised_again(bench, bench.file(file.read_text(), "moved.jsonl"), origin)
    assert is_tokenised_again(bench, file, origin, long_rows="cut")
    assert is_tokenised_again(bench, bench.file([chat("Q", "C")]), origin)


def test_one_of_the_release_keeps_them_until_its_file_is_written(bench, first):
    file, origin = first
    record = json.loads((origin / "tokens/data.json").read_text())
    del record["by_inputs"]
    (origin / "tokens/data.json").write_text(
        json.dumps({**record, "trained": record["trained"][0]})
    )
    assert not is_tokenised_again(bench, file, origin)
    assert is_tokenised_again(bench, file, origin, data_format="chat")
    os.utime(file, ns=(0, (origin / "tokens/data.json").stat().st_mtime_ns + 1))
    assert is_tokenised_again(bench, file, origin)
