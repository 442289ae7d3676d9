"""What the unmodified `openai` client must get of a server of `recited`'s model."""

import json

import pytest
from recited import CALL, TEXTS, TOOL, by_peft

GREEDY = {"temperature": 0, "max_tokens": 120}


def answers_in_any_script(server):
    for question, answer in TEXTS.items():
        whole = server.chat(question, **GREEDY).choices[0]
        pieces = [
            c.choices[0].delta.content or "" for c in server.chat(question, stream=True, **GREEDY)
        ]
        assert (whole.message.content, whole.finish_reason) == (answer, "stop")
        assert "".join(pieces) == answer and len(list(filter(None, pieces))) > 2


def calls_a_tool_after_reasoning(server):
    [choice] = server.chat("rain?", tools=[TOOL], **GREEDY).choices
    [call] = choice.message.tool_calls
    assert {"name": call.function.name, "arguments": json.loads(call.function.arguments)} == CALL
    assert (choice.finish_reason, choice.message.reasoning) == ("tool_calls", "hm")
    deltas = [c.choices[0].delta for c in server.chat("rain?", tools=[TOOL], stream=True, **GREEDY)]
    parts = (each.function.arguments or "" for delta in deltas for each in delta.tool_calls or [])
    assert json.loads("".join(parts)) == CALL["arguments"]

    result = {"role": "tool", "tool_call_id": call.id, "content": "dry"}
    turns = [{"role": "user", "content": "rain?"}, choice.message, result]
    again = server.client.chat.completions.create(
        model=server.model, messages=turns, tools=[TOOL], max_tokens=1
    )
    first = server.chat("rain?", tools=[TOOL], max_tokens=1)
    assert again.usage.prompt_tokens > first.usage.prompt_tokens + len(json.dumps(CALL))


def follows_a_json_schema(server):
    schema = {"type": "object", "properties": {"a": {"enum": ["x", "y"]}}, "required": ["a"]}
    schema["additionalProperties"] = False
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    reply = server.chat("zh", response_format=wanted, **GREEDY)
    assert json.loads(reply.choices[0].message.content) in ({"a": "x"}, {"a": "y"})


def answers_as_peft_does(server, base, adapters):
    """`adapters` has each served name's folder, or None for the base."""
    prompt, seen = list(range(270, 282)), set()
    for name, adapter in adapters.items():
        tokens, logprobs = by_peft(base, adapter, prompt, 8)
        options = {"max_tokens": 8, "temperature": 0, "logprobs": 1}
        more = {"return_token_ids": True, "ignore_eos": True}
        reply = server.client.completions.create(
            model=name, prompt=prompt, extra_body=more, **options
        )
        assert reply.choices[0].token_ids == tokens
        assert reply.choices[0].logprobs.token_logprobs == pytest.approx(logprobs, abs=1e-3)
        seen.add(round(sum(logprobs), 2))
    assert len(seen) == len(adapters)
