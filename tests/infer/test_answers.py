"""What counts as an answer, and which stored ones a rerun takes."""

import json
import shutil
from pathlib import Path

import pytest
from fake_endpoint import endpoint, failure, reply

from zerolab.errors import UsageError
from zerolab.infer import Client

CALLS = [{"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}]
PARTS = [{"type": "text", "text": "one "}, {"type": "text", "text": "two"}]
THOUGHT = reply("length", content=None, reasoning="Hm")
PRICES = {"price_in": 1e6, "price_out": 1e6}
STORED = Path(__file__).with_name("results-0.1.0.jsonl")
"""Written by that release."""


@pytest.fixture
def out(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    return tmp_path / "out.jsonl"


def lines(file):
    return list(map(json.loads, file.read_text().splitlines()))


@pytest.mark.parametrize(
    ("sent", "words", "kept"),
    [
        (reply("error", content=""), "ended in error", {}),
        (reply("abort", content="Half"), "ended in abort", {"partial_response": "Half"}),
        (reply("content_filter", content="Half"), "content_filter", {"partial_response": "Half"}),
        (reply("error", tool_calls=CALLS), "ended in error", {"tool_calls": CALLS}),
        (THOUGHT, "on reasoning; raise --max-tokens", {"reasoning": "Hm"}),
        (reply(content="\n\n", reasoning_content="Hm"), "on reasoning", {"reasoning": "Hm"}),
        (reply(content="", reasoning_tokens=20), "on reasoning", {}),
        (reply("length", content=""), "no text; raise --max-tokens", {}),
        (reply("tool_calls", tool_calls=[]), "no text (finish_reason: tool_calls)", {}),
        ((200, {}, {"choices": [{"message": None}]}), "no text (finish_reason: none)", {}),
        (
            (200, {}, {"choices": [{"error": {"message": "sk-secret is busy"}}]}),
            "ended in error: [key] is busy",
            {},
        ),
    ],
)
def test_a_reply_that_is_no_answer_fails_once_and_a_rerun_retries_it(out, sent, words, kept):
    with endpoint(lambda _, attempt: None if attempt else sent) as seen:
        first = Client(seen.url, "m").run(["ab"], out)
        [line] = lines(out)
        assert (first.ok, first.failed, len(seen.asked)) == (False, 1, 1)
        assert "response" not in line and words in line["error"] and kept.items() <= line.items()
        second = Client(seen.url, "m").run(["ab"], out)
    [line] = lines(out)
    assert (second.ok, second.reused, line["response"]) == (True, 0, "ba")
    assert line.keys().isdisjoint({"error", *kept})


@pytest.mark.parametrize(
    ("sent", "kept"),
    [
        (
            reply("tool_calls", content=None, tool_calls=CALLS),
            {"response": "", "tool_calls": CALLS},
        ),
        (
            reply(tool_calls=CALLS, reasoning="Hm"),
            {"response": "", "tool_calls": CALLS, "reasoning": "Hm"},
        ),
        (reply(content="a", reasoning_content="Hm"), {"response": "a", "reasoning": "Hm"}),
        (
            reply(content="a", reasoning="Hm", reasoning_content="Hm", tool_calls=[]),
            {"response": "a", "reasoning": "Hm"},
        ),
        (reply(content=PARTS), {"response": "one two"}),
        (
            reply(content=[{"type": "thinking", "thinking": PARTS}, PARTS[1]]),
            {"response": "two", "reasoning": "one two"},
        ),
        (reply("length", content="Half"), {"response": "Half"}),
        (reply("length", content="\n"), {"response": "\n"}),
        (reply(content=None, refusal="No."), {"response": "No."}),
        (reply(content=""), {"response": ""}),
    ],
)
def test_an_answer_is_kept_whole_and_not_sent_again(out, sent, kept):
    with endpoint(lambda *_: sent) as seen:
        summaries = [Client(seen.url, "m").run(["ab"], out) for _ in range(2)]
    assert [(each.ok, each.reused) for each in summaries] == [(True, 0), (True, 1)]
    [line] = lines(out)
    keys = line.keys() & {"response", "error", "reasoning", "tool_calls"}
    assert ({key: line[key] for key in keys}, len(seen.asked)) == (kept, 1)


def test_failed_replies_count_in_the_cost_and_the_budget_of_every_rerun(out):
    with endpoint(lambda *_: THOUGHT) as seen:
        client = Client(seen.url, "m", budget=90, **PRICES)
        summaries = [client.run(["a", "b"], out) for _ in range(3)]
    assert [(each.cost, each.failed) for each in summaries] == [(60, 2), (90, 2), (90, 2)]
    assert len(seen.asked) == 3 and "budget of 90 is spent" in summaries[2].stopped.message
    assert (summaries[2].prompt_tokens, summaries[2].completion_tokens) == (30, 60)


def test_uncounted_reasoning_is_not_taken_for_free(out):
    with endpoint(lambda *_: reply("length", usage=None, reasoning="Hm")) as seen:
        summary = Client(seen.url, "m", budget=90, **PRICES).run(["a", "b"])
    assert len(seen.asked) == 1 and "does not count tokens" in summary.stopped.message


def test_progress_starts_from_the_answers_and_not_from_the_failures(out):
    told = []
    with endpoint(lambda prompt, _: THOUGHT if prompt == "b" else None) as seen:
        Client(seen.url, "m").run(["a", "b"], out)
        Client(seen.url, "m").run(["a", "b"], out, progress=lambda *counts: told.append(counts))
    assert told == [(1, 2), (2, 2)]


def test_answers_from_another_url_are_neither_reused_nor_dropped_unasked(out):
    with endpoint() as first, endpoint() as second:
        Client(first.url, "m").run(["ab"], out)
        assert Client(f"{first.url}/chat/completions", "m").run(["ab"], out).reused == 1
        before = out.read_bytes()
        with pytest.raises(UsageError, match=f"(?s)1 answer.* from {first.url}.*--same-endpoint"):
            Client(second.url, "m").run(["ab"], out)
        assert (out.read_bytes(), second.asked) == (before, [])
        assert Client(second.url, "m").run(["ab"], out, force=True).reused == 0
    assert (second.asked, lines(out)[0]["url"]) == (["ab"], second.url)


def test_an_endpoint_that_has_moved_keeps_its_answers(out):
    with endpoint() as first, endpoint() as second:
        Client(first.url, "m").run(["ab"], out)
        with pytest.raises(UsageError, match="another model"):
            Client(second.url, "n").run(["ab"], out, same_endpoint=True)
        assert Client(second.url, "m").run(["ab", "cd"], out, same_endpoint=True).reused == 1
        assert Client(second.url, "m").run(["ab", "cd"], out).reused == 2
    assert second.asked == ["cd"]


def test_failures_at_a_wrong_url_do_not_stand_in_the_way(out):
    with endpoint(lambda *_: failure(400)) as wrong, endpoint() as right:
        assert Client(wrong.url, "m").run(["ab"], out).failed == 1
        assert Client(right.url, "m").run(["ab"], out).ok


def test_a_file_of_the_release_keeps_its_answers_and_has_the_rest_sent_again(out, caplog):
    stored = lines(shutil.copy(STORED, out))
    prompts = [line["input"]["prompt"] for line in stored]
    with endpoint() as seen:
        summary = Client(seen.url, "m", concurrency=1).run(prompts, out)
    assert seen.asked == ["filtered", "thought", "called", "mused", "refused"]
    assert (summary.ok, summary.reused, lines(out)[:2]) == (True, 2, stored[:2])
    assert "4 empty or cut-off" in caplog.text and "2 answer(s) with no URL" in caplog.text


def test_a_file_of_the_release_loses_nothing_to_a_rerun_that_is_stopped(out):
    stored = lines(shutil.copy(STORED, out))
    with endpoint(lambda *_: failure(401)) as seen:
        summary = Client(seen.url, "m").run([line["input"] for line in stored], out)
    assert (summary.reused, summary.failed) == (2, 5)
    for before, after in zip(stored, lines(out), strict=True):
        assert before.pop("response", "") == after.get(
            "response", after.get("partial_response", "")
        )
        assert before.items() <= after.items()
