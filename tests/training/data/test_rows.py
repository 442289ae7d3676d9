"""The files in `rows/`, each in the shape of a public data set that is easily misread."""

import re
from pathlib import Path

import pytest
from chat_templates import control_tokens, template_named

from zerolab.errors import UsageError
from zerolab.infer.prompts import read_prompts
from zerolab.training.errors import RunError

ROWS = Path(__file__).with_name("rows")
NEMO, SMALL = "mistralai-Mistral-Nemo-Instruct-2407", "Mistral-Small-3.2-24B-Instruct-2506"
R1, GEMMA = "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "google-gemma-4-31B-it"
CALL = r"(?s).*stock.*part.*bolt.*"


def rows_of(bench, file, template=None, **run):
    text = template and template_named(template)
    bench.use(text, control_tokens(text) if text else ())
    return bench.trained(ROWS / file, sequence_length=8192, **run)


def learned(rows):
    return sorted(part for row in rows for part in re.findall("(?s)«(.*?)»", row))


def assert_learned(rows, *patterns):
    answers = learned(rows)
    assert len(answers) == len(patterns), answers
    for pattern in patterns:
        assert any(re.fullmatch(pattern, answer) for answer in answers), (pattern, answers)


def test_a_bad_label_is_honoured(bench):
    assert learned(rows_of(bench, "labelled-bad.jsonl", "tools")) == ["Canberra.<|eot|>"]
    assert bench.report.dropped == {"masked": 1}


def test_a_spreadsheets_yes_and_no_are_honoured_but_not_as_a_label(bench, tmp_path):
    (file := tmp_path / "rows.csv").write_text("prompt,completion,ok\nA?,Good.,Yes\nB?,Bad.,no\n")
    assert learned(rows_of(bench, file, "tools", columns={"train": "ok"})) == ["Good.<|eot|>"]
    with pytest.raises(RunError, match="unclear whether"):
        rows_of(bench, file, "tools", columns={"label": "ok"})


def test_the_chosen_answer_can_be_learned_after_its_history(bench):
    rows = rows_of(
        bench, "preference-with-history.jsonl", "tools", columns={"completion": "chosen"}
    )
    assert learned(rows) == ["Canberra.<|eot|>"]


def test_flagged_turns_are_seen_and_not_learned(bench):
    rows = rows_of(bench, "turn-flags.jsonl", "tools")
    assert learned(rows) == ["No: Canberra.<|eot|>"] * 2
    assert all("Sydney." in row for row in rows)


@pytest.mark.parametrize("template", [None, "tools"])
@pytest.mark.parametrize(
    ("file", "context", "answer"),
    [
        ("dolly.jsonl", "The shop is open from 9 to 17.", "At 17."),
        ("capital-key.jsonl", "The lab has two nodes", "Two nodes"),
        ("short-row.csv", "What is a rank?", "One worker"),
    ],
)
def test_the_context_is_seen(bench, template, file, context, answer):
    [row] = rows_of(bench, file, template)
    assert context in row.partition("«")[0]
    assert learned([row]) == [answer + ("<|eot|>" if template else "</s>")]
    assert ('not read: "category"' in bench.notes) == (file == "dolly.jsonl")


@pytest.mark.parametrize("template", ["tools", "qwen2_5"])
def test_older_calls_are_learned(bench, template):
    [row] = rows_of(bench, "old-function-call.jsonl", template)
    assert_learned([row], r"(?s)One moment\..*stock.*part.*bolt.*")
    assert "Counts a part." in row
    [row] = rows_of(bench, "sharegpt-tools.jsonl", template)
    assert_learned([row], CALL, r"Twelve\..*")
    assert "12" in row.split("»")[1].partition("«")[0]


@pytest.mark.parametrize("file", ["call-with-text.jsonl", "call-with-reasoning.jsonl"])
@pytest.mark.parametrize(
    "template", ["channels", "arguments-as-text", "gptoss", GEMMA, "deepseekv3"]
)
def test_a_call_is_learned_whatever_stands_beside_it(bench, file, template):
    rows = rows_of(bench, file, template)
    assert_learned(rows, CALL, r"(?s).*Twelve\..*")
    beside = "One moment." if "text" in file else "I should look it up."
    has_no_place = (template, file) == ("arguments-as-text", "call-with-reasoning.jsonl")
    assert any(beside in answer for answer in learned(rows)) != has_no_place
    assert not any('\\"' in row for row in learned(rows))


@pytest.mark.parametrize("template", ["moves-context", NEMO, SMALL])
def test_a_call_and_both_answers_are_learned_with_the_tools_in_sight(bench, template):
    rows = rows_of(bench, "call-then-question.jsonl", template)
    assert_learned(rows, CALL, r"Twelve\.</s>", r"Yes\.</s>")
    assert all("Counts a part." in row.partition("«")[0] for row in rows)


@pytest.mark.parametrize(
    ("file", "template"),
    [
        *(("system-prompt.jsonl", name) for name in ("moves-context", NEMO)),
        *(("developer-role.jsonl", name) for name in ("tools", "qwen2_5", "qwen3")),
    ],
)
def test_the_system_prompt_is_seen_before_the_answer(bench, file, template):
    [row] = rows_of(bench, file, template)
    before, _, answer = row.partition("«")
    assert "Answer in French." in before and "Bleu." in answer


@pytest.mark.parametrize(
    "template", ["opens-reasoning", R1, "Qwen-QwQ-32B", "HuggingFaceTB-SmolLM3-3B"]
)
def test_reasoning_is_learned(bench, template):
    [row] = rows_of(bench, "reasoning.jsonl", template)
    assert re.search(r"(«<think>\n|<think>\n«)Six sevens are 42\.\n</think>\n\n42<[^<]+>»", row)


@pytest.mark.parametrize("template", [None, "tools", "qwen2_5"])
def test_reasoning_is_counted_for_a_model_that_has_none(bench, template):
    bench.use(template and template_named(template))
    bench.trained([{"prompt": "6 x 7?", "completion": "42", "reasoning": "Six sevens."}])
    assert re.search("1 with reasoning, which .* (leaves|left) out.*: line 1", bench.notes)
    if template:
        assert "Six sevens" not in rows_of(bench, "reasoning.jsonl", template)[0]
        assert "1 with reasoning, which the chat template leaves out: line 1" in bench.notes


@pytest.mark.parametrize("template", ["forgets-reasoning", "qwen3", "glm4moe"])
def test_each_answer_has_its_own_reasoning_and_not_the_earlier_one(bench, template):
    rows = rows_of(bench, "reasoning-two-turns.jsonl", template)
    thought = r"\s*<think>\s*{}\.\s*</think>\s*{}<[^<]+>"
    assert_learned(
        rows, thought.format("Six sevens are 42", 42), thought.format("42 over 2 is 21", 21)
    )
    assert [row.count("Six sevens") for row in rows if "half" in row] == [0]


@pytest.mark.parametrize("template", ["tools", "llama3_1"])
def test_a_text_with_its_start_token_gets_no_second(bench, template):
    from tokenizers.processors import TemplateProcessing

    start = "<|begin_of_text|>"
    bench.use(text := template_named(template), [start, *control_tokens(text)])
    pair = start, bench.tokenizer.convert_tokens_to_ids(start)
    bench.tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        f"{start} $A", None, [pair]
    )
    bench.tokenizer.bos_token = start
    bench.tokenizer.save_pretrained(bench.folder / "model")
    assert bench.trained([{"text": "a"}]) == [f"{start}«a</s>»"]
    assert bench.trained(ROWS / "templated-text.jsonl")[0].count(start) == 1


def test_numbers_and_truth_are_learned_as_they_are_spelled(bench):
    assert learned(rows_of(bench, "number-answers.jsonl")) == ["0.5</s>", "4</s>", "true</s>"]
    assert learned(bench.trained('{"prompt": "Q", "completion": 1.10}')) == ["1.10</s>"]


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("preference-with-history.jsonl", "line 1, .* it is preference data"),
        ("cell-named-text.csv", "line 1, .* has no known column; .* columns: {prompt: question"),
        ("stray-quotes.tsv", "line 2, has a quote that joins 3 lines"),
        ("json-lines.txt", r"line 1, is JSON, but this is read as text; name the file \*\.jsonl"),
        ("comment-above.json", "line 1, is not JSON, which has no comments; remove this one"),
    ],
)
def test_a_refusal_names_the_cause_once(bench, file, words):
    with pytest.raises(RunError, match=words) as caught:
        rows_of(bench, file, "tools")
    assert "\n" not in str(caught.value)


def test_infer_takes_no_header_from_the_data_and_none_from_a_title():
    with pytest.raises(
        UsageError, match="line 1, is 'id,question,kind', which has no known column"
    ):
        read_prompts(ROWS / "cell-named-prompt.csv")
    prompts = read_prompts(ROWS / "title-named-prompt.csv")
    assert [p.messages[0]["content"] for p in prompts] == ["What is a rank?", "What is a step?"]
