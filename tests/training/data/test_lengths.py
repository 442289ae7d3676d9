"""Rows that are too long, held-out rows, and several files in one run."""

import re
from collections import Counter

import pytest
from data_files import chat

from zerolab.training.data import tokenizer
from zerolab.training.errors import RunError

SHORT = "<s><|user|>\nQ<|eot|>\n<|assistant|>\n«A<|eot|>»\n"


def pairs(short, long):
    """A short one has 10 tokens, and the long ones have 50, 51 and so on."""
    return [chat("Q", "A")] * short + [chat("Q", "B" * (41 + extra)) for extra in range(long)]


def test_a_long_conversation_is_dropped_whole_and_counted_also_from_the_cache(bench, capsys):
    records = [*pairs(19, 0), chat("Q", "A", "Q", "B" * 40), chat("Q", " ")]
    for start in "tokenising", "is tokenised already":
        assert bench.trained(records, sequence_length=20) == [SHORT] * 19
        first, *said = capsys.readouterr().out.splitlines()
        assert start in first
        assert said == bench.report.lines()
        assert said == [
            "Data: 19 of 21 rows kept; dropped 1 longer than sequence_length, "
            "1 with no text or no answer.",
            "  read as chat: 209 tokens, with a loss on 38",
            "  1 dropped, longer than sequence_length: line 20",
            "  1 dropped, with no text or no answer: line 21",
        ]


def test_over_a_twentieth_lost_stops_the_run_and_names_the_length_that_keeps_99_in_100(bench):
    file = bench.file(pairs(94, 6))
    with pytest.raises(RunError, match=r"6 of the 100 rows .*\(6.0%\).*set sequence_length: 54,"):
        bench.prepare(file, sequence_length=20)
    assert bench.report.dropped == {"too_long": 6}
    assert len(bench.trained(file, sequence_length=54)) == 99
    assert len(bench.trained(file, sequence_length=53)) == 98
    assert len(bench.trained(file, sequence_length=20, long_rows="drop")) == 94
    with pytest.raises(RunError, match="54 would keep 99% of them, but m takes 32"):
        bench.prepare(file, sequence_length=20, model_limit=32)
    with pytest.raises(RunError, match=r"6 of the 100 rows of .*d\.jsonl"):
        bench.prepare(bench.file("a", "t.txt"), eval_data=file, sequence_length=20)
    with pytest.raises(RunError, match="100 of the 100 rows"):
        bench.prepare(file, sequence_length=5, long_rows="drop")


def test_cut_keeps_the_start_of_a_row_that_has_some_of_its_answer(bench):
    bench.use(None)
    texts = [("Q", "A"), ("Q", "ABCDEF"), ("QRST", "A"), ("QRS", "AB")]
    records = [{"prompt": prompt, "completion": answer} for prompt, answer in texts]
    rows = bench.trained(records, sequence_length=5, long_rows="cut")
    assert rows == ["<s>QRS«A»", "<s>Q«A</s>»", "<s>Q«ABC»"]
    assert "2 cut at 5 tokens: line 2, line 4" in bench.notes
    assert bench.trained([{"text": "ABCDEF"}], sequence_length=5, long_rows="cut") == ["<s>«ABCD»"]


@pytest.mark.parametrize("window", [7, 1000])
@pytest.mark.parametrize("has_start", [True, False])
def test_plain_text_is_split_and_each_token_is_learned_once(bench, monkeypatch, window, has_start):
    monkeypatch.setattr(tokenizer, "_WINDOW_CHARACTERS", window)
    if not has_start:
        bench.tokenizer.backend_tokenizer.post_processor = None
        bench.tokenizer.save_pretrained(bench.folder / "model")
    text = "ab cd efghijklmnopq rs tu vw"
    rows = bench.trained([{"text": text}], sequence_length=8)
    parts = sorted((re.search("«(.*)»", row)[1] for row in rows), key=f"{text}</s>".rindex)
    assert "".join(parts) == f"{text}</s>"[not has_start :]
    assert all(row.startswith("<s>") == has_start for row in rows)
    assert (bench.report.rows_kept, bench.report.dropped) == (1, {})


def test_split_starts_a_conversation_again_under_its_system_prompt(bench):
    record = {"system": "S", **chat("Q", "A", "R", "B", "T", "C")}
    system, turn = "<s><|system|>\nS<|eot|>\n", "<|user|>\n{}<|eot|>\n<|assistant|>\n«{}<|eot|>»\n"
    assert bench.trained([record], sequence_length=40, long_rows="split") == [
        system + turn.format("Q", "A") + turn.format("R", "B"),
        system + turn.format("T", "C"),
    ]


@pytest.mark.parametrize("long_rows", [None, "cut"])
def test_of_a_huge_row_only_the_start_is_tokenised(bench, monkeypatch, long_rows):
    sizes, encode = [], tokenizer.RunTokenizer.encode

    def counting(self, texts):
        sizes.append(sum(map(len, texts)))
        return encode(self, texts)

    monkeypatch.setattr(tokenizer.RunTokenizer, "encode", counting)
    huge = chat("Q", "字" * 9_000_000)
    assert len(bench.trained([*pairs(30, 0), huge], long_rows=long_rows)) == 30 + bool(long_rows)
    assert max(sizes) < 40_000 and sum(sizes) < 100_000


def test_copies_and_parts_of_a_row_are_on_one_side(bench):
    texts = [letter * 20 for letter in "abcdefghij"] * 2
    file = bench.file("\n".join(texts), "d.txt")
    sampler, _ = bench.prepare(file, sequence_length=8, eval_fraction=0.3)
    held, trained = (
        {row[4] for row in bench.texts(rows)} for rows in (sampler.held_out, sampler.batch(1))
    )
    assert (len(held), len(trained), held & trained) == (3, 7, set())


def test_rows_of_eval_data_that_are_trained_on_are_not_held_out(bench):
    held = bench.file([{"prompt": "Q", "completion": answer} for answer in "AB"], "held.jsonl")
    sampler, _ = bench.prepare(bench.file([chat("Q", "B"), chat("Q", "C")]), eval_data=held)
    assert bench.texts(sampler.held_out) == [SHORT]
    assert bench.report.held_out.dropped == {"also_trained": 1}
    with pytest.raises(RunError, match=r"every row of .*held\.jsonl is trained on too"):
        bench.prepare(bench.file([chat("Q", "A"), chat("Q", "B")]), eval_data=held)


def test_a_weight_says_how_often_an_epoch_has_each_row(bench):
    data = [
        {"path": str(bench.file("a\nb\n", "once.txt"))},
        {
            "path": str(bench.file("body\nc\n", "thrice.csv")),
            "weight": 3,
            "columns": {"text": "body"},
        },
        {"path": str(bench.file("1\n2\n3\n4\n", "half.txt")), "weight": 0.5},
    ]
    sampler, digest = bench.prepare(data, global_batch=7, epochs=2)
    epochs = [Counter(row[4] for row in bench.texts(sampler.batch(step))) for step in (1, 2)]
    assert (sampler.steps, len(sampler.trained.longest_row().ids)) == (2, 3)
    assert all((epoch["a"], epoch["b"], epoch["c"]) == (1, 1, 3) for epoch in epochs)
    assert epochs[0] + epochs[1] == Counter("aabbcccccc1234")
    assert bench.report.rows_kept == 7
    assert bench.prepare([*data[:2], {**data[2], "weight": 1}])[1] != digest
    sampler, _ = bench.prepare(data, eval_fraction=0.3, epochs=2)
    assert set(bench.texts(sampler.batch(1))).isdisjoint(bench.texts(sampler.held_out))
    assert len({*bench.texts(sampler.batch(1)), *bench.texts(sampler.held_out)}) == 7
