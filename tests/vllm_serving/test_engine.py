"""Real vLLM behind the gate, on this computer."""

import ipaddress
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import peers
import psutil
import pytest
import served_checks
import vllm_on_cpu
from lab_project import wait_until
from recited import TOOL, write_adapter, write_reciter
from served import in_this_process

from zerolab.training.errors import RunError

VLLM = {"engine": "vllm", "context": 512, "cache_bytes": 2**25, "latency_target_ms": 10**6}
ENDLESS = {"max_tokens": 500, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module", autouse=True)
def on_path():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in vllm_on_cpu.variables().items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_reciter(tmp_path_factory.mktemp("a=b, c"), with_tools=True)


@pytest.fixture(scope="module")
def adapters(base):
    made = {
        name: write_adapter(base, base / name, rank, rank) for name, rank in (("a", 4), ("b", 12))
    }
    (made["b"] / "chat_template.jinja").write_text(
        f"own{(base / 'chat_template.jinja').read_text()}"
    )
    for name in "tokenizer.json", "tokenizer_config.json":
        (made["b"] / name).write_bytes((base / name).read_bytes())
    return {name: str(folder) for name, folder in made.items()}


@pytest.fixture(scope="module")
def server(base, adapters):
    with in_this_process(base, others=adapters, max_batch=4, max_queue=2, **VLLM) as server:
        yield server


@pytest.mark.parametrize(
    "check", ["answers_in_any_script", "calls_a_tool_after_reasoning", "follows_a_json_schema"]
)
def test_it(server, check):
    getattr(served_checks, check)(server)


def test_two_adapters_and_their_base_answer_as_peft_does(server, base, adapters):
    served_checks.answers_as_peft_does(server, base, {"tiny": None, **adapters})


def test_an_adapter_is_asked_with_its_own_template(server):
    turns = [{"role": "user", "content": "zh"}]
    plain, own = (
        server.client.chat.completions.create(model=name, messages=turns, max_tokens=1)
        for name in ("a", "b")
    )
    assert own.usage.prompt_tokens == plain.usage.prompt_tokens + len("own")


def test_thinking_can_be_turned_off(server):
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    assert server.chat("zh", temperature=0, extra_body=off).choices[0].message.content == "ok"


def test_the_parameters_of_both_engines_work(server):
    def text(**options):
        options = {"max_tokens": 12, "temperature": 2, "extra_body": {"ignore_eos": True}} | options
        return [choice.text for choice in server.complete("abc", **options).choices]

    assert text(seed=-1) == text(seed=-1) != text(seed=2)
    assert text(top_p=0, stop=[""], user="ada") == text(temperature=0)
    assert text(logit_bias={300: 100}, n=2) == ["G" * 12] * 2
    assert server.complete("abc", extra_body={"ignore_eos": True}).usage.completion_tokens == 16
    choice = {"structured_outputs": {"choice": ["yes"]}}
    assert server.chat("zh", temperature=0, extra_body=choice).choices[0].message.content == "yes"
    with pytest.raises(openai.BadRequestError, match="--reasoning-parser none"):
        text(extra_body=choice)
    [echoed] = server.complete("abc", echo=True, logprobs=1, max_tokens=0).choices
    assert (echoed.text, len(echoed.logprobs.token_logprobs)) == ("abc", 3)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"guided_choice": ["a"]}, "use structured_outputs"),
        ({"temprature": 1}, "use temperature"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "no setting"),
        ({"reasoning_effort": "low"}, "reasoning_effort"),
        ({"max_tokens": 600}, "512"),
        ({"logit_bias": {"9999": 1}}, "9999"),
        ({"min_p": 7}, "min_p"),
        ({"tools": [TOOL], "tool_choice": "some"}, "tool_choice"),
        ({"structured_outputs": {"regex": "("}}, "regex"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only parts"),
    ],
)
def test_what_it_will_not_honour_gets_a_400_that_names_it(server, changes, words, stream):
    body = {"model": "tiny", "messages": [{"role": "user", "content": "zh"}], "stream": stream}
    reply = server.http.post("/v1/chat/completions", json=body | changes)
    assert reply.status_code == 400 and words in reply.json()["error"]["message"]


def test_metrics_count_as_with_the_other_engine(server):
    names = [
        'tokens_total{kind="prompt"}',
        'tokens_total{kind="completion"}',
        "token_seconds_count",
    ]
    names += [f"{name}_seconds_count" for name in ("queue", "first_token", "answer")]
    before = list(map(server.metric, names))
    server.complete("abc", max_tokens=5, extra_body={"ignore_eos": True})
    grown = [server.metric(name) - old for name, old in zip(names, before, strict=True)]
    assert grown == [3, 5, 4, 1, 1, 1]


def test_a_full_queue_answers_429_and_clients_that_leave_end_their_work(server):
    tokens = 'tokens_total{kind="completion"}'
    before = server.metric(tokens)
    body = {"model": "tiny", "prompt": "a", "max_tokens": 500, "ignore_eos": True, "n": 4}
    with server.complete("a", stream=True, n=4, **ENDLESS), ThreadPoolExecutor() as pool:
        waiting = [
            pool.submit(server.http.post, "/v1/completions", json=body, timeout=1) for _ in "ab"
        ]
        while server.metric("waiting") < 2:
            assert not waiting[0].done()
        with pytest.raises(openai.RateLimitError):
            server.complete("a")
    assert all(isinstance(each.exception(), httpx.ReadTimeout) for each in waiting)
    wait_until(lambda: not server.metric("batch_size"), "the batch to empty", 60)
    server.complete("a")
    assert server.metric(tokens) - before < 4 * 500
    assert server.metric('requests_total{status="499"}') >= 2
    assert not server.metric('requests_total{status="500"}')


def test_only_the_gate_can_be_reached(server):
    family = psutil.Process().children(recursive=True)
    listening = [c for p in family for c in p.net_connections() if c.status == "LISTEN"]
    assert family and all(ipaddress.ip_address(c.laddr.ip).is_loopback for c in listening)
    for path in "/tokenize", "/v1/load_lora_adapter", "/v1/responses":
        assert server.http.post(path, json={}).status_code == 404


def test_lm_eval_scores_through_it_as_it_does_with_transformers(server, base, tmp_path):
    rows = [{"q": f"line {n} ", "a": "abcdefg"[: n + 1]} for n in range(6)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    task = {"task": "mine", "dataset_path": "json", "test_split": "train"}
    task |= {"dataset_kwargs": {"data_files": "rows.jsonl"}, "output_type": "loglikelihood"}
    task |= {"doc_to_text": "q", "doc_to_target": "a", "metric_list": [{"metric": "perplexity"}]}
    (tmp_path / "mine.yaml").write_text(json.dumps(task))
    program = """if True:
        import json, sys, lm_eval, lm_eval.tasks
        tasks = lm_eval.tasks.TaskManager(include_path=".", include_defaults=False)
        for kind, options in json.loads(sys.argv[1]).items():
            scores = lm_eval.simple_evaluate(
                kind, options, ["mine"], task_manager=tasks, device="cpu", bootstrap_iters=0
            )
            print("score", scores["results"]["mine"]["perplexity,none"])
    """
    served = {"model": "tiny", "base_url": f"{server.url}/completions", "tokenizer": str(base)}
    models = {"hf": {"pretrained": str(base)}, "local-completions": served}
    env = os.environ | peers.lm_eval() | {"OPENAI_API_KEY": "the-key", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", program, json.dumps(models)]
    lines = subprocess.check_output(command, cwd=tmp_path, env=env, text=True).splitlines()
    direct, through = (float(line.split()[1]) for line in lines if line.startswith("score"))
    assert through == pytest.approx(direct, rel=1e-3)


def test_an_engine_that_is_killed_is_started_again(server):
    [engine] = (p for p in psutil.Process().children() if "serve" in p.cmdline())
    engine.kill()
    wait_until(lambda: server.http.get("/health").status_code == 503, "the health", 60)
    assert (
        server.http.post("/v1/completions", json={"model": "a", "prompt": "a"}).status_code == 503
    )
    wait_until(lambda: server.http.get("/health").is_success, "the new engine")
    served_checks.answers_in_any_script(server)


def test_an_engine_that_does_not_start_says_why(base):
    with (
        pytest.raises(RunError, match=r"invalid tool call parser: hermez.*--engine transformers"),
        in_this_process(base, tool_parser="hermez", **VLLM),
    ):
        pass
