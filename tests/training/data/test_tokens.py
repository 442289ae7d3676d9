"""From a file to the rows of a step, with a real tokenizer."""

import errno
import json
import os

import numpy as np
import pytest
from data_files import (
    CHATML,
    as_lines,
    as_parquet,
    as_table,
    chat,
    write_tokenizer,
)

from zerolab.training.data import token_files
from zerolab.training.errors import RunError

PAIRS = [("Où, ça ?", 'Il dit "ici".'), ("你好\n\n안녕", " مرحبا; 👩‍🔬"), ("2+2", "4")]
FORMATS = {
    "text": [{"text": question + answer} for question, answer in PAIRS],
    "completion": [{"prompt": question, "completion": answer} for question, answer in PAIRS],
    "alpaca": [{"instruction": q, "input": "", "output": answer} for q, answer in PAIRS],
    "messages": [chat(*pair) for pair in PAIRS],
    "sharegpt": [
        {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": answer}]}
        for q, answer in PAIRS
    ],
}
LOOP = "{% for m in messages %}"
ASK = "{% if add_generation_prompt %}<|assistant|>{% endif %}"


@pytest.mark.parametrize("records", FORMATS.values(), ids=FORMATS)
def test_however_rows_are_saved_their_tokens_are_the_same(bench, records):
    clean, expected = bench.prepare(bench.file(records))
    for _, answer in PAIRS:
        assert any(answer in text.partition("«")[2] for text in bench.texts(clean.batch(1)))
    files = {
        "d.jsonl": as_lines(records, escaped=True).replace("\n", "\n \n"),
        "d.json": json.dumps(records, indent=2, ensure_ascii=False).replace("\n", "\n\n"),
        "d.csv": as_table(records),
        "excel.csv": as_table(records, ";") + ";" * (len(records[0]) - 1) + "\n",
        "d.tsv": as_table(records, "\t"),
    }
    saved = [("d.parquet", as_parquet(records))]
    for name, text in files.items():
        saved += [(name, text), (name, f"\n{text}\n".replace("\n", "\r\n").encode("utf-8-sig"))]
    for name, content in saved:
        assert bench.prepare(bench.file(content, name))[1] == expected, name


ALPACA = "Write a response that appropriately completes the request.\n\n### Instruction:\nQ\n\n"
TURN = "<s><|user|>\nQ<|eot|>\n<|assistant|>\n«A<|eot|>»\n"


@pytest.mark.parametrize(
    ("record", "data_format", "expected"),
    [
        ({"text": "QA"}, None, "<s>«QA</s>»"),
        ({"prompt": "Q: ", "completion": "é"}, "completion", "<s>Q: «é</s>»"),
        ({"prompt": "<s>Q", "completion": "A</s>"}, None, "<s>Q«A</s>»"),
        ({"prompt": "Q", "completion": 0}, "completion", "<s>Q«0</s>»"),
        ({"prompt": "Q", "completion": "A"}, "chat", TURN),
        ({"instruction": "Q", "output": "A"}, "chat", TURN),
        ({"prompt": "Q", "completion": "A"}, None, TURN),
        ({"instruction": "Q", "output": "A"}, None, TURN),
        ({"text": "", "prompt": "Q", "completion": "A"}, None, TURN),
        ({"prompt": "Q<s>", "completion": "A"}, None, TURN.replace("Q", "Q<s>")),
        ({"prompt": chat("Q")["messages"], "completion": chat("Q", "A")["messages"]}, None, TURN),
        ({"prompt": "Q", "completion": chat("Q", "A")["messages"]}, None, TURN),
        ({"prompt": "<|user|>Q", "completion": "A"}, None, "<s><|user|>Q«A</s>»"),
        (chat([{"type": "text", "text": "Q"}], "A"), None, TURN),
        (
            {"instruction": "Q", "output": "A"},
            "alpaca",
            f"<s>Below is an instruction that describes a task. {ALPACA}### Response:\n«A</s>»",
        ),
        (
            {"instruction": "Q", "input": "I", "output": "A", "system": "S"},
            "alpaca",
            "<s>S\n\n### Instruction:\nQ\n\n### Input:\nI\n\n### Response:\n«A</s>»",
        ),
        (
            {**chat("Q", "A"), "system": "S"},
            None,
            TURN.replace("<s>", "<s><|system|>\nS<|eot|>\n"),
        ),
        (
            {"prompt": chat("P", "B", "Q")["messages"], "completion": "A"},
            None,
            TURN.replace("<s>", "<s><|user|>\nP<|eot|>\n<|assistant|>\nB<|eot|>\n"),
        ),
        (
            {"messages": [*chat("Q", "A")["messages"], {"from": "gpt", "value": "B", "weight": 0}]},
            None,
            TURN,
        ),
    ],
)
def test_only_answers_are_learned(bench, record, data_format, expected):
    assert bench.trained([record], data_format=data_format) == [expected]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            CHATML,
            "<s><|user|>\nA<|eot|>\n<|assistant|>\n«A<|eot|>»\n"
            "<|user|>\nB<|eot|>\n<|assistant|>\n« user <|eot|>»\n",
        ),
        (
            LOOP + "{% if m.role == 'user' %}[{{ m.content }}]"
            "{% else %}{{ m.content | trim }} </s>{% endif %}{% endfor %}",
            "[A]«A </s>»[B]«user </s>»",
        ),
        (
            LOOP + "<|{{ m.role }}|>{% if loop.last and m.role != 'user' %}<think></think>"
            "{% endif %}{{ m.content | trim }}<|eot|>{% endfor %}" + ASK,
            "<|user|>A<|eot|><|assistant|>A<|eot|>"
            "<|user|>B<|eot|><|assistant|>«<think></think>user<|eot|>»"
            " AND <|user|>A<|eot|><|assistant|>«<think></think>A<|eot|>»",
        ),
        (
            LOOP + "<|{{ m.role }}|>{{ m.content | trim }}<|eot|>{% endfor %}<|assistant|>",
            "<|user|>A<|eot|><|assistant|>«A<|eot|>»<|user|>B<|eot|><|assistant|>«user<|eot|>»",
        ),
        (
            LOOP + "<|{{ m.role }}|>{{ m.content | trim }}{% endfor %}" + ASK,
            "<|user|>A<|assistant|>«A<|user|>»B<|assistant|>«user<|user|>»",
        ),
        (
            LOOP + "{{ m.role }}: {{ m.content | trim }}. {% endfor %}"
            "{% if add_generation_prompt %}assistant:{% endif %}",
            "user: A. assistant: A. user: B. assistant:« user.</s>»"
            " AND user: A. assistant:« A.</s>»",
        ),
    ],
    ids=["usual", "trims", "last-differs", "always-prompts", "no-end-of-turn", "no-tokens"],
)
def test_every_answer_is_found_whatever_the_template(bench, template, expected):
    assert bench.trained([chat("A", "A", "B", " user ")], template) == expected.split(" AND ")


def test_a_tool_call_is_learned_and_its_reply_is_not(bench):
    call = {"function": {"name": "add", "arguments": '{"x": 1}'}}
    question, answer = chat("Q", "A")["messages"]
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "2"}]
    records = [{"messages": [question, *turns, answer]}]
    with pytest.raises(RunError, match=r"line 1, has tool_calls, which .* would leave out"):
        bench.trained(records)
    calls = "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"
    assert bench.trained(records, CHATML.replace("<|eot|>", calls + "<|eot|>")) == [
        '<s><|user|>\nQ<|eot|>\n<|assistant|>\n«{"name": "add", "arguments": {"x": 1}}<|eot|>»\n'
        "<|tool|>\n2<|eot|>\n<|assistant|>\n«A<|eot|>»\n"
    ]
    # Parquet gives every call the arguments of all the others, as nulls.
    calls = [{"function": {"name": "add", "arguments": {key: 1}}} for key in "xy"]
    records = [{"messages": [question, {**answer, "tool_calls": calls}]}]
    files = bench.file(records), bench.file(as_parquet(records), "d.parquet")
    assert bench.prepare(files[0])[1] == bench.prepare(files[1])[1]


def test_what_a_template_refuses_or_drops_is_named_by_line(bench):
    strict = "{% if messages | length > 2 %}{{ raise_exception('one turn') }}{% endif %}" + CHATML
    with pytest.raises(RunError, match=r"line 2, is refused by .* template: one turn"):
        bench.trained([chat("Q", "A"), chat("Q", "A", "Q", "A")], strict)
    terse = CHATML.replace("m.content", "m.content.split('[END]')[0]")
    assert bench.trained([chat("Q", "A[END]B")], terse) == [TURN]
    assert "1 with an answer whose text the chat template changes: line 1" in bench.notes
    deaf = CHATML.replace("in messages", "in messages if m.role != 'system'")
    with pytest.raises(RunError, match=r"line 1, has a system prompt, which .* would leave out"):
        bench.trained([{**chat("Q", "A"), "system": "Q"}], deaf)


def test_alpacas_own_wording_is_not_taken_for_a_templates(bench):
    template = (
        LOOP + "{{ m.content }}{{ '### Response:' if m.role == 'user' else '</s>' }}{% endfor %}"
    )
    assert bench.trained([{"instruction": "Q", "output": "A"}], template) == [
        "Q### Response:«A</s>»"
    ]


def test_chat_needs_a_template(bench):
    (bench.folder / "model/chat_template.jinja").unlink()
    with pytest.raises(RunError, match="the model has no chat template"):
        bench.trained([chat("Q", "A")])


def test_a_damaged_or_missing_file_is_named(bench):
    content = as_parquet(FORMATS["text"])
    with pytest.raises(RunError, match="cannot be read as Parquet"):
        bench.prepare(bench.file(content[:-20], "d.parquet"))
    with pytest.raises(RunError, match=r"row 1, has the keys \['body'\]"):
        bench.prepare(bench.file(as_parquet([{"body": "a"}]), "d.parquet"))
    with pytest.raises(RunError, match=r"cannot read the data file .*gone\.txt"):
        bench.prepare(bench.folder / "gone.txt")
    assert not list((bench.folder / "cache").iterdir())


def numbers(bench, count):
    return bench.file("".join(f"{number}\n" for number in range(count)), "d.txt")


@pytest.mark.parametrize("count", [200, 300])
def test_plain_rows_come_in_the_released_order(bench, count):
    sampler, _ = bench.prepare(numbers(bench, count), seed=7, epochs=2)
    found = [int(bench.tokenizer.decode(each.rows[0].ids[1:-1])) for each in sampler.batch(1)]
    orders = [np.random.default_rng([7, epoch]).permutation(count) for epoch in (0, 1)]
    assert found == np.concatenate(orders).tolist()
    assert not sampler.held_out


def test_held_out_rows_depend_on_the_seed_and_are_never_trained_on(bench):
    file = numbers(bench, 50)
    everything, whole = bench.prepare(file)
    sampler, split = bench.prepare(file, eval_fraction=0.2, epochs=3)
    held, trained = bench.texts(sampler.held_out), bench.texts(sampler.batch(1))
    assert (len(held), len(trained)) == (10, 3 * 40)
    assert sorted([*held, *set(trained)]) == bench.texts(everything.batch(1))
    assert bench.texts(sampler.held_out[-10:]) == held
    again, same = bench.prepare(file, eval_fraction=0.2)
    other, different = bench.prepare(file, eval_fraction=0.2, seed=1)
    assert bench.texts(again.held_out) == held != bench.texts(other.held_out)
    assert same == split and len({whole, split, different}) == 3
    assert len(bench.prepare(file, eval_fraction=0.001)[0].held_out) == 1
    with pytest.raises(RunError, match="none can be held out"):
        bench.prepare(numbers(bench, 1), eval_fraction=0.5)


def test_eval_data_does_not_change_what_is_trained_on(bench):
    file = numbers(bench, 5)
    sampler, found = bench.prepare(file, eval_data=bench.file([chat("Q", "A")]))
    assert bench.texts(sampler.held_out) == [TURN]
    assert found == bench.prepare(file)[1]


def test_the_cache_is_used_only_for_the_same_content_tokenizer_and_settings(bench):
    def entries():
        return len(list((bench.folder / "cache").iterdir()))

    bench.use(None)
    records = [{"prompt": "Q", "completion": "AB"}]
    digests = {bench.prepare(bench.file(records, name))[1] for name in ("a.jsonl", "b.jsonl")}
    assert entries() == 1
    file = bench.file(records)
    digests.add(bench.prepare(file, sequence_length=3, long_rows="cut")[1])
    bench.use(CHATML)
    digests.add(bench.prepare(file, data_format="chat")[1])
    write_tokenizer(bench.folder / "model", CHATML.replace("\n", " "))
    digests.add(bench.prepare(file, data_format="chat")[1])
    bench.use(None)
    bench.tokenizer.add_tokens(["AB"])
    bench.tokenizer.save_pretrained(bench.folder / "model")
    digests.add(bench.prepare(file)[1])
    digests.add(bench.prepare(bench.file([{"prompt": "Q", "completion": "AC"}]))[1])
    digests.add(bench.prepare(bench.file([{"prompt": "QA", "completion": "C"}]))[1])
    assert entries() == len(digests) == 7


def test_a_full_disk_leaves_no_entry_and_a_damaged_one_is_written_again(bench, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space left"):
        patch.setattr(os, "fsync", full)
        bench.trained([chat("Q", "A")])
    assert not list((bench.folder / "cache").iterdir())
    assert bench.trained([chat("Q", "A")]) == [TURN]
    [tokens] = bench.folder.glob("cache/*/tokens")
    tokens.write_bytes(b"")
    assert bench.trained([chat("Q", "A")]) == [TURN]


def test_a_job_that_loses_a_race_takes_the_winners_entry_and_old_drafts_go(tmp_path):
    def filling(token, meanwhile=lambda: None):
        def fill(draft):
            row = token_files.Row(np.array([token], np.int32), np.array([False]))
            token_files.write_rows([[row]], draft).write(draft)
            meanwhile()

        return fill

    (killed := tmp_path / ".partial-killed").mkdir()
    os.utime(killed, (0, 0))
    entry = tmp_path / "entry"
    token_files.cached(entry, filling(1, lambda: token_files.cached(entry, filling(2))))
    assert token_files.Rows([entry])[0].ids.tolist() == [2]
    assert list(tmp_path.iterdir()) == [entry]


def test_each_epoch_has_every_row_once_in_an_order_that_the_seed_decides(bench):
    def steps(**run):
        sampler, _ = bench.prepare(numbers(bench, 10), global_batch=8, **run)
        batches = map(sampler.batch, range(1, sampler.steps + 1))
        return [
            [int(bench.tokenizer.decode(g.rows[0].ids[1:-1])) for g in rows] for rows in batches
        ]

    by_epochs = steps(epochs=2)
    assert [len(step) for step in by_epochs] == [8, 8, 4]
    first, second = np.concatenate(by_epochs).reshape(2, 10).tolist()
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert steps(steps=2) == by_epochs[:2] != steps(steps=2, seed=1)
