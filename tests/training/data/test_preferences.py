"""Preference data, as TRL, LLaMA-Factory and well-known data sets write it."""

import pytest
from data_files import as_parquet, as_table, marked

from zerolab.training.errors import RunError

ASKED = "<s><|user|>\nQ<|eot|>\n<|assistant|>\n"
GOOD, BAD = (f"{ASKED}«{answer}<|eot|>\n»" for answer in ("yes", "no"))
PLAIN = {"prompt": "Q", "chosen": "yes", "rejected": "no"}


def turn(role, content):
    return {"role": role, "content": content}


Q, YES, NO = turn("user", "Q"), turn("assistant", "yes"), turn("assistant", "no")
PAIRS = {
    "trl": PLAIN,
    "trl-conversation": {"prompt": [Q], "chosen": [YES], "rejected": [NO]},
    "trl-implicit": {"chosen": [Q, YES], "rejected": [Q, NO]},
    "ultrafeedback": {"prompt": "Q", "chosen": [Q, YES], "rejected": [Q, NO], "messages": [Q, YES]},
    "repeated-prompt": {"prompt": [Q], "chosen": [Q, YES], "rejected": [Q, NO]},
    "sharegpt": {
        "conversations": [{"from": "human", "value": "Q"}],
        "chosen": {"from": "gpt", "value": "yes"},
        "rejected": {"from": "gpt", "value": "no"},
    },
    "messages": {"messages": [Q], "chosen": "yes", "rejected": "no"},
    "alpaca": {"instruction": "Q", "input": "", "chosen": "yes", "rejected": "no"},
    "orca": {"system": "", "question": "Q", "Chosen": "yes", "Rejected": "no"},
}


def groups(bench, records, method="dpo", name="d.jsonl", **run):
    sampler, _ = bench.prepare(bench.file(records, name), method=method, **run)
    return [
        [(marked(bench.tokenizer, row), row.is_rejected) for row in group.rows]
        for group in sampler.trained
    ]


@pytest.mark.parametrize("name", PAIRS)
def test_every_form_of_a_pair_gives_the_same_rows(bench, name):
    expected = [[(GOOD, False), (BAD, True)]]
    assert groups(bench, [PAIRS[name]]) == expected
    assert groups(bench, as_table([PAIRS[name]]), name="d.csv") == expected
    assert groups(bench, as_parquet([PAIRS[name]]), name="d.parquet") == expected
    assert groups(bench, [PAIRS[name]], "kto") == [[(GOOD, False)], [(BAD, True)]]


def test_only_what_differs_is_judged(bench):
    before = [turn("system", "S"), turn("user", "P"), turn("assistant", "A"), Q]
    [[(chosen, _), _]] = groups(bench, [{"chosen": [*before, YES], "rejected": [*before, NO]}])
    assert chosen.count("«") == 1 and chosen.endswith(GOOD.removeprefix("<s>")) and "S" in chosen


def test_two_whole_texts_share_their_prompt(bench):
    record = {"chosen": "H: Q\nA: nothing", "rejected": "H: Q\nA: no"}
    assert groups(bench, [record]) == [
        [("<s>H: Q\nA:« nothing</s>»", False), ("<s>H: Q\nA:« no</s>»", True)]
    ]


@pytest.mark.parametrize(("yes", "no"), [(True, False), (1, 0), ("TRUE", "false")])
def test_kto_takes_labels_and_pairs_each_prompt_with_another_answer(bench, yes, no):
    records = [
        {"prompt": "Q", "completion": "yes", "label": yes},
        {"messages": [turn("user", "P"), turn("assistant", "A"), Q, NO], "label": no},
    ]
    [[good], [(bad, is_rejected)]] = groups(bench, records, "kto")
    assert good == (GOOD, False) and is_rejected and bad.count("«") == 1
    assert "1 desirable and 1 undesirable answers" in bench.notes
    sampler, _ = bench.prepare(bench.file(records), method="kto")
    assert marked(bench.tokenizer, sampler.trained[0].mismatched) == BAD


def test_a_pair_is_dropped_or_held_out_as_a_whole(bench):
    records = [PLAIN | {"prompt": f"Q{number}"} for number in range(10)]
    records += [PLAIN | {"rejected": other} for other in ("n" * 99, "yes", " ")]
    run = {"sequence_length": 32, "long_rows": "drop", "eval_fraction": 0.3}
    sampler, _ = bench.prepare(bench.file(records), method="dpo", **run)
    assert bench.report.dropped == {"too_long": 1, "same_answers": 1, "empty": 1}
    assert (len(sampler.trained), len(sampler.held_out)) == (7, 3)
    for chosen, rejected in (group.rows for group in (*sampler.trained, *sampler.held_out)):
        assert marked(bench.tokenizer, chosen).replace("yes", "no") == marked(
            bench.tokenizer, rejected
        )


@pytest.mark.parametrize(
    ("method", "record", "words"),
    [
        ("dpo", {"prompt": "Q", "completion": "A"}, 'no "chosen"'),
        ("dpo", {"prompt": "Q", "completion": "A", "label": True}, "are for method: kto"),
        ("dpo", {"chosen": "yes", "rejected": "no"}, 'has no "prompt"'),
        ("dpo", {"chosen": [Q, YES], "rejected": [turn("user", "P"), NO]}, "the same prompt"),
        ("dpo", {"messages": [Q, YES], "chosen": "yes", "rejected": "no"}, "an answer at the end"),
        ("kto", {"prompt": "Q", "completion": "A"}, 'no "label"'),
        ("kto", {"prompt": "Q", "completion": "A", "label": 3}, "write true or false"),
        ("sft", PLAIN, "set method: dpo"),
    ],
)
def test_a_row_that_is_not_for_the_method_is_refused(bench, method, record, words):
    with pytest.raises(RunError, match=f"line 1, .*{words}"):
        groups(bench, [record], method)
