import email.utils
import json
import os
import random
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter

import pytest
from fake_endpoint import endpoint, failure, usage_of
from lab_project import wait_until

from zerolab.errors import UnreachableError, UsageError
from zerolab.infer import Client
from zerolab.infer import endpoint as sending

KEY = "sk-0123456789-secret"
PROMPTS = [f"prompt {number}" for number in range(1000)]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setattr(sending, "_BACK_OFF", lambda _: 0)


def start(folder, url, prompts, *options, launcher=()):
    (folder / "in.txt").write_text("\n".join(prompts))
    command = ["infer", "in.txt", "--url", url, "--model", "m", "--out", "out.jsonl", *options]
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    env = {**os.environ, "HTTP_PROXY": "http://127.0.0.1:1", "NO_PROXY": ""}
    return subprocess.Popen(
        [*launcher, sys.executable, "-m", "zerolab", *command],
        cwd=folder,
        env=env,
        text=True,
        **pipes,
    )


def lines(folder):
    return list(map(json.loads, (folder / "out.jsonl").read_text().splitlines()))


def cost_of(prompts, price_in, price_out):
    tokens = sum((Counter(usage_of(prompt)) for prompt in prompts), Counter())
    return (tokens["prompt_tokens"] * price_in + tokens["completion_tokens"] * price_out) / 1e6


def at_random(prompt, attempt):
    faults = [failure(500), failure(503), failure(429, Retry_After=1), "stall", "drop"]
    faults.append((200, {}, b"<html>"))
    chance = random.Random(f"{prompt} {attempt}")
    return chance.choice(faults) if chance.random() < 0.3 else None


def test_a_thousand_prompts_survive_a_bad_server_and_a_kill_half_way(tmp_path):
    options = ("--concurrency", "64", "--timeout", "3", "--price-in", "2.5", "--price-out", "10")
    with endpoint(at_random) as seen:
        with start(tmp_path, seen.url, PROMPTS, *options) as process:
            wait_until(lambda: len(seen.answered) >= 500, "half of the answers")
            process.kill()
        kept = {line["input"]["prompt"] for line in lines(tmp_path)}
        assert 500 - 64 <= len(kept) < 1000
        with (tmp_path / "out.jsonl").open("a") as stream:
            stream.write('{"index": 7, "inp')
        with endpoint(at_random) as again:
            process = start(tmp_path, again.url, PROMPTS, *options, "--json", "--same-endpoint")
            summary = json.loads(process.communicate()[0])
    assert set(again.asked) == set(PROMPTS) - kept
    assert len(set(seen.asked) - kept) <= 64
    assert [line["response"] for line in lines(tmp_path)] == [prompt[::-1] for prompt in PROMPTS]
    assert (process.returncode, summary["requests"], summary["failed"]) == (0, 1000, 0)
    assert summary["prompt_tokens"] == sum(map(len, PROMPTS)) and summary["reused"] == len(kept)
    assert summary["cost"] == pytest.approx(cost_of(PROMPTS, 2.5, 10), rel=1e-12)


def test_no_more_than_the_concurrency_are_in_flight():
    gathered = threading.Barrier(5)

    def wait_for_five(*_):
        gathered.wait(60)

    with endpoint(wait_for_five) as seen:
        summary = Client(seen.url, "m", concurrency=5).run(PROMPTS[:20])
    assert (seen.most, summary.ok, summary.cost) == (5, True, None)


@pytest.mark.parametrize("as_date", [False, True])
def test_a_retry_waits_for_as_long_as_it_is_told(as_date):
    def once(_, attempt):
        wait = email.utils.formatdate(time.time() + 2, usegmt=True) if as_date else 0.9
        return None if attempt else failure(429, Retry_After=wait)

    with endpoint(once) as seen:
        [result] = Client(seen.url, "m").run(["ab"]).results
    assert (result.response, result.attempts) == ("ba", 2) and seen.times[1] - seen.times[0] >= 0.9


def test_the_rate_limit_counts_retries():
    with endpoint(lambda _, attempt: None if attempt else failure(500)) as seen:
        began = time.monotonic()
        Client(seen.url, "m", requests_per_minute=600).run(PROMPTS[:4])
    assert len(seen.times) == 8 and seen.times[-1] - began >= 0.69


@pytest.mark.parametrize("status", [401, 403])
def test_a_refused_key_stops_it_at_once_and_is_never_printed(tmp_path, status):
    with endpoint(lambda *_: failure(status, f"Incorrect key {KEY[:9]}***, {KEY}")) as seen:
        process = start(tmp_path, seen.url, PROMPTS, "--concurrency", "4")
        printed = "".join(process.communicate())
    assert (process.returncode, seen.bodies[0]["key"]) == (1, f"Bearer {KEY}")
    assert len(seen.asked) <= 4 and "OPENAI_API_KEY" in printed and KEY[:9] not in printed


@pytest.mark.parametrize(
    "fault", [failure(404), failure(402), failure(429, Retry_After=86400)], ids=str
)
def test_what_would_fail_every_prompt_stops_the_run(fault):
    with endpoint(lambda *_: fault) as seen:
        summary = Client(seen.url, "m", concurrency=1).run(PROMPTS)
    assert (len(seen.asked), summary.unsent, summary.ok) == (1, 1000, False)


def test_a_server_that_is_not_there_stops_the_run():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        summary = Client(f"http://127.0.0.1:{closed.getsockname()[1]}", "m").run(PROMPTS)
    assert isinstance(summary.stopped, UnreachableError) and summary.unsent == 1000


def test_a_failed_prompt_has_its_line_and_is_the_only_one_sent_again(tmp_path):
    faults = {"bad": failure(400, f"not with {KEY}"), "sick": failure(500)}
    prompts, out = ["a", "bad", "a", "sick"], tmp_path / "out.jsonl"
    with endpoint(lambda prompt, _: faults.get(prompt)) as seen:
        client = Client(seen.url, "m", retries=2)
        assert client.run(prompts, out).failed == 2
        assert Counter(seen.asked) == {"a": 2, "bad": 1, "sick": 3}
        assert [line.get("error") for line in lines(tmp_path)][:2] == [None, "400: not with [key]"]
        faults.clear()
        assert client.run(["new", *prompts], out).ok
    assert sorted(seen.asked[6:]) == ["bad", "new", "sick"]
    assert [line["response"] for line in lines(tmp_path)] == ["wen", "a", "dab", "a", "kcis"]
    assert [line["index"] for line in lines(tmp_path)] == [0, 1, 2, 3, 4]
    assert KEY not in repr(Client(seen.url, "m", api_key=KEY))


def test_a_budget_stops_within_one_request_and_covers_reruns(tmp_path):
    prompts, prices = PROMPTS[100:200], {"price_in": 1000, "price_out": 1000}
    each = cost_of(prompts[:1], 1000, 1000)
    with endpoint() as seen:
        for budget, answers in (20.5 * each, 21), (20.5 * each, 21), (1000, 100):
            client = Client(seen.url, "m", concurrency=32, budget=budget, **prices)
            summary = client.run(prompts, tmp_path / "out.jsonl")
            assert (summary.requests, len(seen.asked)) == (answers, answers)
            assert summary.ok or "budget" in summary.stopped.message


def test_an_endpoint_that_counts_no_tokens_is_not_taken_for_free():
    with endpoint(lambda *_: (200, {}, {"choices": [{"text": "a"}]})) as seen:
        summary = Client(seen.url, "m", budget=1, price_in=1, price_out=1).run(PROMPTS)
    assert (summary.requests, summary.without_usage) == (1, 1)
    assert "does not count tokens" in summary.stopped.message


def test_answers_that_were_paid_for_are_never_dropped_unasked(tmp_path):
    out = tmp_path / "out.jsonl"
    with endpoint() as seen:
        Client(seen.url, "m").run(["ab"], out)
        before = out.read_bytes()
        for other in Client(seen.url, "n"), Client(seen.url, "m", temperature=0):
            with pytest.raises(UsageError, match="1 answer"):
                other.run(["ab"], out)
        assert out.read_bytes() == before
        assert Client(seen.url, "n").run(["cd"], out, force=True).requests == 1


@pytest.mark.parametrize("content", ["my notes", '{"prompt": "a"}\n', "a\nb\n"])
def test_a_file_that_holds_something_else_is_left_alone(tmp_path, content):
    (file := tmp_path / "in.jsonl").write_text(content)
    with pytest.raises(UsageError, match="line 1, is not a result"):
        Client("http://127.0.0.1:1", "m").run(["a"], file, force=True)
    assert file.read_text() == content


def test_a_full_disk_stops_it_and_loses_nothing_that_was_written(tmp_path):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with endpoint() as seen:
        with start(tmp_path, seen.url, PROMPTS[:100]) as process:
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (5000, before[1]))
            assert "cannot write" in process.communicate()[1] and process.returncode == 2
        kept = (tmp_path / "out.jsonl").read_text().count("\n")
        summary = Client(seen.url, "m").run(PROMPTS[:100], tmp_path / "out.jsonl")
    assert summary.ok and summary.reused == kept > 10
    assert sorted(file.name for file in tmp_path.iterdir()) == ["in.txt", "out.jsonl"]


def test_a_second_run_is_kept_out_and_ctrl_c_leaves_the_file_in_order(tmp_path):
    with endpoint(lambda prompt, _: "stall" if prompt == PROMPTS[3] else None) as seen:
        process = start(tmp_path, seen.url, PROMPTS[:20])
        wait_until(lambda: len(seen.answered) == 19 and len(lines(tmp_path)) == 19, "the answers")
        with pytest.raises(UsageError, match="another run"):
            Client(seen.url, "m").run(PROMPTS[:20], tmp_path / "out.jsonl")
        process.send_signal(signal.SIGINT)
        process.communicate()
    assert process.returncode == 130
    assert [line["index"] for line in lines(tmp_path)] == [n for n in range(20) if n != 3]


def test_sigterm_stops_a_background_job_and_keeps_its_answers(tmp_path):
    in_background = ("sh", "-c", 'trap "" INT; exec "$@"', "sh")
    with (
        endpoint(lambda prompt, _: None if prompt in PROMPTS[:5] else "stall") as seen,
        start(tmp_path, seen.url, PROMPTS, launcher=in_background) as process,
    ):
        try:
            wait_until(lambda: len(seen.asked) == 5 + 8, "every worker to wait")
            process.terminate()
            printed = process.communicate(timeout=30)[1]
        finally:
            process.kill()
    assert (process.returncode, len(seen.asked)) == (130, 5 + 8) and "Stopped." in printed
    assert [line["response"] for line in lines(tmp_path)] == [p[::-1] for p in PROMPTS[:5]]


def test_an_endpoints_escape_codes_are_stored_and_never_printed(tmp_path):
    faults = {"a": failure(400, "\x1b[2Jbad"), "b": failure(404, "\x1b[2Jgone")}
    with endpoint(lambda prompt, _: faults[prompt]) as seen:
        printed = "".join(start(tmp_path, seen.url, faults, "--concurrency", "1").communicate())
    assert r"\x1b[2Jbad" in printed and r"\x1b[2Jgone" in printed and "\x1b" not in printed
    assert lines(tmp_path)[0]["error"] == "400: \x1b[2Jbad"


@pytest.mark.parametrize("ending", ["", "/", "/v1/", "/v1/chat/completions"])
def test_settings_reach_the_route_however_its_address_is_typed(ending):
    with endpoint() as seen:
        url = seen.url.removesuffix("/v1") + ending
        Client(url, "m", system="be brief", max_tokens=5, extra={"priority": "low"}).run(["a"])
        Client(url, "m", completions=True, temperature=0).run(["a"])
    chat, plain = seen.bodies
    assert (chat["path"], chat["max_tokens"], chat["priority"]) == (
        "/v1/chat/completions",
        5,
        "low",
    )
    assert chat["messages"][0] == {"role": "system", "content": "be brief"}
    assert (plain["path"], plain["prompt"], plain["temperature"]) == ("/v1/completions", "a", 0)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"url": "localhost:8000"}, "--url"),
        ({"system": "caf\udce9"}, "--system is not UTF-8"),
        ({"concurrency": 0}, "--concurrency is 0"),
        ({"price_in": float("nan")}, "--price-in is nan"),
        ({"budget": 1, "price_in": 1}, "needs prices"),
        ({"extra": {"stream": True}}, "may not set stream"),
    ],
)
def test_a_bad_setting_is_refused_by_name(settings, words):
    with pytest.raises(UsageError, match=words):
        Client(**{"url": "http://127.0.0.1:1", "model": "m", **settings})
