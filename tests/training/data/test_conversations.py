"""Random conversations on every template, checked against transformers' own inference prompts."""

import itertools
import json
import random
import re

import pytest
from chat_templates import OWN, control_tokens, public_names, template_named
from data_files import chat, contract_for, marked

from zerolab.training.contract.data_settings import DataEntry
from zerolab.training.data.encoding import Encoder
from zerolab.training.data.tokenizer import RunTokenizer
from zerolab.training.data.validate import Reading
from zerolab.training.errors import RunError

CONVERSATIONS = 40
PARAMETERS = {"type": "object", "properties": {"part": {"type": "string", "description": "It."}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "stock", "description": "zTOOLz", "parameters": PARAMETERS},
    }
]
WORD = re.compile(r"z[A-Z]+\d*z")
# What a note must say if a word of this kind is in no row.
NOTES = {"THOUGHT": "reasoning", "BESIDE": "text beside a tool call", "TOOL": "tool definitions"}


def conversation(draw):
    """Every text is a word of its own, which says what kind of part it is."""
    numbers, messages, has_tools = itertools.count(), [], draw.random() < 0.5

    def word(kind):
        return f"z{kind}{next(numbers)}z"

    def answer(content, **keys):
        if draw.random() < 0.4 and not (keys and content):  # which gpt-oss refuses
            keys["reasoning_content"] = word("THOUGHT")
        if draw.random() < 0.2:
            keys["weight"] = 0
        messages.append({"role": "assistant", "content": content, **keys})

    if draw.random() < 0.5:
        messages.append({"role": "system", "content": word("SYSTEM")})
    for _ in range(draw.randint(1, 3)):
        messages.append({"role": "user", "content": word("QUESTION")})
        for _ in range(draw.choice([0, 1, 1, 2]) * has_tools):
            name, function = (
                f"{next(numbers):09}",
                {"name": "stock", "arguments": {"part": word("ARGUMENT")}},
            )
            call = {"id": name, "type": "function", "function": function}
            answer(word("BESIDE") if draw.random() < 0.3 else "", tool_calls=[call])
            messages.append(
                {"role": "tool", "tool_call_id": name, "name": "stock", "content": word("REPLY")}
            )
        answer(draw.choice(["", "", "\n", "é "]) + word("ANSWER"))
    messages[-1].pop("weight", None)
    return {"messages": messages, **({"tools": TOOLS} if has_tools else {})}


def inference_prompts(tokenizer, record, index, **switch):
    """In each shape that a client may give a call: an object or text, with or without content."""
    for as_text, empty in itertools.product((False, True), ("", None)):
        messages = json.loads(json.dumps(record["messages"][:index]))
        for message in (message for message in messages if "tool_calls" in message):
            message["content"] = message["content"] or empty
            function = message["tool_calls"][0]["function"]
            if as_text:
                function["arguments"] = json.dumps(function["arguments"])
        try:
            yield tokenizer.apply_chat_template(
                messages, tools=record.get("tools"), add_generation_prompt=True, **switch
            )["input_ids"]
        except Exception:  # a template fails as it likes
            continue


def spans(rows):
    for row in rows:
        start = 0
        for is_learned, run in itertools.groupby(row.learned):
            end = start + len(list(run))
            if is_learned:
                yield row.ids[:start].tolist(), row.ids[start:end].tolist()
            start = end


def can_render(tokenizer, record):
    """Whether transformers writes the conversation's calls."""
    prompts = inference_prompts(tokenizer, record, len(record["messages"]))
    arguments = re.findall(r"zARGUMENT\d+z", json.dumps(record))
    return any(all(word in tokenizer.decode(ids) for word in arguments) for ids in prompts)


@pytest.mark.parametrize("name", [*OWN, *public_names()])
def test_each_answer_follows_its_inference_prompt_and_nothing_is_lost_unsaid(bench, name):
    bench.use(template := template_named(name), control_tokens(template))
    contract = contract_for(bench.folder / "run", "d.jsonl", sequence_length=100_000)
    tokenizer, plain, draw = (
        RunTokenizer(contract, bench.folder / "model"),
        bench.tokenizer,
        random.Random(7),
    )
    checked = 0
    for record in (conversation(draw) for _ in range(CONVERSATIONS)):
        reading = Reading("d", DataEntry(path="d"))
        encoder = Encoder(tokenizer, contract.run, reading)
        try:
            [(_, rows)] = encoder.rows(reading.examples(iter([("line 1", record)])))
        except RunError:
            assert not can_render(plain, record), record
            continue
        notes, messages = "\n".join(reading.notes()), record["messages"]
        answers = [
            i for i, m in enumerate(messages) if m["role"] == "assistant" and "weight" not in m
        ]
        for index, (prompt, answer) in zip(answers, spans(rows), strict=True):
            is_switched = "enable_thinking=true" in notes and "reasoning_content" in messages[index]
            switch = {"enable_thinking": True} if is_switched else {}
            assert prompt in inference_prompts(plain, record, index, **switch), (record, index)
            *body, end = plain.convert_ids_to_tokens(answer)
            assert end in encoder.stops and end in plain.get_added_vocab() and end not in body
            learned, own = (
                WORD.findall(plain.decode(answer)),
                WORD.findall(json.dumps(messages[index])),
            )
            assert len(set(learned)) == len(learned) and set(learned) <= set(own)
            for lost in set(own) - set(learned):
                assert re.search(f"with {NOTES[lost.strip('z0123456789')]}", notes), (lost, notes)
            checked += 1
        seen = {word for row in rows for word in WORD.findall(plain.decode(row.ids))}
        for lost in set(WORD.findall(json.dumps(record))) - seen:
            assert f"with {NOTES[lost.strip('z0123456789')]}" in notes, (lost, notes)
    print(f"{name}: {checked} answers")
    assert checked > CONVERSATIONS / 2


def use(bench, name):
    bench.use(template := template_named(name), control_tokens(template))


def test_an_answer_shares_no_token_with_its_prompt(bench):
    bench.tokenizer.add_tokens(["\n\n"])
    bench.tokenizer.save_pretrained(bench.folder / "model")
    [row] = bench.prepare(bench.file([chat("Q", "\nA")]))[0].batch(1)[0].rows
    assert marked(bench.tokenizer, row).endswith("<|assistant|>\n«\nA<|eot|>»\n")


@pytest.mark.parametrize("name", ["forgets-reasoning", "opens-reasoning", "channels"])
def test_reasoning_is_the_same_in_a_key_a_part_or_the_text(bench, name):
    use(bench, name)
    question = {"role": "user", "content": "Q"}
    parts = [{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "A"}]
    answers = [
        {"content": "A", "thinking": "R"},
        {"content": parts},
        {"content": "<think>R</think>A"},
    ]
    rows = bench.trained([{"messages": [question, {"role": "assistant", **a}]} for a in answers])
    assert len(set(rows)) == 1 and re.search("(?s)«.*R.*A.*»", rows[0])


def test_long_ids_and_two_system_prompts_suit_a_template_that_takes_neither(bench):
    use(bench, "moves-context")
    call = {"id": "call_0123456789", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "developer", "content": "D"},
        {"role": "user", "content": "Q"},
        {"role": "assistant", "tool_calls": [call]},
    ]
    rows = bench.trained([{"system": "S", "messages": messages}])
    assert rows == ["<s>[INST]S\n\nD Q[/INST]«<call>f {}</call></s>»"]


def test_a_greeting_a_last_question_and_unknown_keys_are_named(bench):
    record = chat("Q", "A", "Anything else?")
    record["messages"][0]["name"] = "first"
    record["messages"].insert(0, {"role": "assistant", "content": "Hello"})
    [row] = bench.trained([record])
    assert row == "<s><|assistant|>\nHello<|eot|>\n<|user|>\nQ<|eot|>\n<|assistant|>\n«A<|eot|>»\n"
    for words in "a greeting", "turns after the last learned answer", 'the message key "name"':
        assert f"1 with {words}" in bench.notes
