import pytest
from labs import example, plan_of, problems_of

from zerolab.training.data.hub_names import HubName, hub_name

RUN = "optimization-run"


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("tatsu-lab/alpaca", HubName("tatsu-lab/alpaca", None, None)),
        ("teknium/OpenHermes-2.5", HubName("teknium/OpenHermes-2.5", None, None)),
        ("a/b-4.8M@v1.0:test[:5]", HubName("a/b-4.8M", "v1.0", "test[:5]")),
        ("hf://datasets/a/b.en", HubName("a/b.en", None, None)),
        *((path, None) for path in ("data/a.jsonl", "data/a.xlsx", "data/a@b.CSV", "d/1:00.txt")),
        *((path, None) for path in ("./a", "../a", "~/a", "/shared/a", "a/b/c", "alpaca")),
    ],
)
def test_a_hub_name_is_told_from_a_path(written, expected):
    assert hub_name(written) == expected


@pytest.mark.parametrize(
    "keys",
    [
        {"data": "data/a.CSV", "data_format": "chat", "eval_data": "b.parquet", "eval_steps": 5},
        {"data": "a.txt", "data_format": "text", "eval_fraction": 0.1},
        {"data": "a/b", "data_subset": "en", "data_split": "train_sft", "eval_data": "a/b"},
        {"data": "a/b", "data_split": "train[100:]", "eval_data": "a/b:train[:100]"},
        {"data": "a.txt", "data_subset": "en", "eval_data": "a/b:train"},
        {"columns": {"prompt": "question", "label": None}, "long_rows": "split"},
        {"chat_template": "chatml", "special_tokens": ["<a>"]},
    ],
)
def test_keys_that_go_together_reach_the_contract(tmp_path, keys):
    run = plan_of(tmp_path, example(**keys)).runs[RUN].contract.run
    assert {key: getattr(run, key) for key in keys} == keys


def test_an_entry_of_a_list_has_the_runs_keys_unless_it_has_its_own(tmp_path):
    data = ["a.csv", {"path": "a/b:test", "weight": 0.5, "columns": {}, "format": "chat"}]
    lab = example(data=data, columns={"text": "body"})
    entries = plan_of(tmp_path, lab).runs[RUN].contract.run.inputs.data
    assert [(entry.path, entry.weight, entry.columns, entry.format) for entry in entries] == [
        ("a.csv", 1, {"text": "body"}, None),
        ("a/b:test", 0.5, {}, "chat"),
    ]


def test_the_plan_counts_the_rows_of_new_tokens(tmp_path):
    def predicted_bytes(**keys):
        lab = example(
            lora=True, zero={"stage": 0}, micro_batch=1, gradient_checkpointing=True, **keys
        )
        return plan_of(tmp_path, lab).runs[RUN].contract.run.predicted.gpu_allocated_bytes

    tokens = [f"<{number}>" for number in range(998)]
    more = predicted_bytes(chat_template="chatml", special_tokens=tokens) - predicted_bytes()
    # In the embedding and the head: a frozen row, its change, and that one's fp32 copy and moments.
    assert more >= 1000 * 2 * 2048 * (2 + 2 + 12)


@pytest.mark.parametrize(
    ("keys", "key", "words"),
    [
        ({"data": "data/a.xlsx"}, "data", "CSV UTF-8"),
        ({"data": "data/a.jsonl.gz"}, "data", "unpack"),
        ({"data": "alpaca"}, "data", "owner/name"),
        ({"data": "https://example.org/a.jsonl"}, "data", "download"),
        ({"data": "a.txt", "data_format": "chat"}, "data", "remove data_format"),
        ({"data": "a/b:test"}, "data", "data_split: test"),
        ({"data": "a/b", "data_split": "train[:10%]"}, "data_split", "train[:5000]"),
        ({"data_subset": "en"}, "data_subset", "on the hub"),
        ({"data_split": "test"}, "data_split", "on the hub"),
        ({"data": []}, "data", "name a file"),
        ({"data": {"path": "a.txt"}}, "data", "write it as a list"),
        ({"data": ["a.txt", "b.pdf"]}, "data.1", ".parquet"),
        ({"data": [{"path": "a.txt", "wieght": 2}]}, "data.0.wieght", "did you mean weight?"),
        ({"data": [{"path": "a.txt", "weight": 0}]}, "data.0.weight", "more than 0"),
        ({"data": [{"path": "a.txt", "subset": "en"}]}, "data.0.subset", "remove it"),
        ({"data": ["a.txt", "b.txt"], "eval_data": "b.txt"}, "eval_data", "trained on"),
        ({"columns": {"question": "prompt"}}, "columns", "comes first: {prompt: question}"),
        ({"chat_template": "chat_ml"}, "chat_template", "use chatml"),
        ({"chat_template": "{{ messages }}"}, "chat_template", ".jinja file"),
        ({"eval_data": "b.pdf"}, "eval_data", ".parquet"),
        ({"eval_data": "a/b:test[5]"}, "eval_data", "not a split"),
        ({"eval_data": "b.txt", "eval_fraction": 0.1}, "eval_fraction", "keep one"),
        ({"data": "a.txt", "eval_data": "./a.txt"}, "eval_data", "trained on"),
        ({"data": "a/b", "eval_data": "a/b:train[:9]"}, "eval_data", "trained on"),
        ({"eval_steps": 5}, "eval_steps", "eval_fraction"),
    ],
)
def test_keys_that_do_not_are_refused(tmp_path, keys, key, words):
    [problem] = problems_of(tmp_path, example(**keys))
    assert problem.path == f"runs.{RUN}.{key}"
    assert words in str(problem)
