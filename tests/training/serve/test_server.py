"""The routes and the real engine, as the official client sees them."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from lab_project import wait_until
from labs import WORDS, write_tiny_model
from recited import by_peft, write_adapter, write_reciter
from served import in_this_process, plainly
from served_checks import answers_in_any_script

from zerolab.training.serve.transformers_engine.sampling import Sampler
from zerolab.training.serve.transformers_engine.text import Answer, Prompt

PROMPTS = [" ".join(WORDS[start : start + size]) for start, size in enumerate(range(1, 48, 4))]
ENDLESS = {"logit_bias": {1: -100}}


def lively_model(folder, family="llama", length=128):
    """With weights so large that each token depends on all before it."""
    return write_tiny_model(folder, family, max_position_embeddings=length, initializer_range=0.4)


def together(call, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(call, items))


def generator_of(server):
    return server.routes.engine.models["tiny"].generator


def text_of(reply):
    return reply.choices[0].text


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return lively_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(folder):
    with in_this_process(folder, max_wait_ms=100, latency_target_ms=10**6) as server:
        yield server


@pytest.mark.parametrize(
    ("family", "continuous"), [("llama", True), ("gpt2", True), ("gpt_neox", False)]
)
def test_a_batch_of_unequal_prompts_answers_as_transformers_does_one_at_a_time(
    tmp_path, family, continuous
):
    folder, passes = lively_model(tmp_path, family), []
    lengths = [24 - index for index in range(len(PROMPTS))]
    expected = [plainly(folder, [p], most)[0] for p, most in zip(PROMPTS, lengths, strict=True)]
    assert len(set(expected)) > len(PROMPTS) / 2
    options = {"max_batch": len(PROMPTS), "max_wait_ms": 60_000, "latency_target_ms": 10**6}
    with in_this_process(folder, **options) as server:
        batcher = generator_of(server)._batcher
        model = batcher._manager.model if continuous else batcher._model
        model.register_forward_hook(lambda *_: passes.append(1))
        replies = together(
            lambda case: server.complete(case[0], max_tokens=case[1], temperature=0),
            list(zip(PROMPTS, lengths, strict=True)),
        )
    assert generator_of(server).is_continuous == continuous
    assert list(map(text_of, replies)) == expected
    assert len(passes) < sum(reply.usage.completion_tokens for reply in replies) / 2


def test_a_stream_is_the_whole_answer_in_pieces_with_its_usage(server):
    options = {"max_tokens": 9, "temperature": 0, **ENDLESS}
    whole = server.chat("w3 w4", **options)
    *chunks, last = server.chat(
        "w3 w4", stream=True, stream_options={"include_usage": True}, **options
    )
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert "".join(delta.content for delta in deltas) == whole.choices[0].message.content
    assert (deltas[0].role, deltas[1].role) == ("assistant", None)
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert last.usage == whole.usage and last.choices == []
    assert (whole.usage.prompt_tokens, whole.usage.total_tokens) == (2, 11)
    assert (whole.object, last.object) == ("chat.completion", "chat.completion.chunk")
    pieces = server.complete("w3 w4", stream=True, **options)
    assert "".join(map(text_of, pieces)) == whole.choices[0].message.content


def test_each_request_keeps_its_own_settings_in_a_batch(server):
    cases = [
        {"temperature": 0},
        {"temperature": 2, "seed": 1},
        {"temperature": 2, "seed": 2},
        {"temperature": 2, "top_p": 0},
        {"temperature": 2, "extra_body": {"top_k": 1}},
        {"temperature": 0, "frequency_penalty": 2, "presence_penalty": 2},
        {"temperature": 0, "logit_bias": {7: 100}},
    ]

    def ask(case):
        return text_of(server.complete("w9", max_tokens=60, **{**ENDLESS, **case}))

    greedy, one, two, top_p, top_k, penalised, biased = batched = together(ask, cases)
    assert batched == list(map(ask, cases))
    assert greedy == top_p == top_k and len({greedy, one, two, penalised}) == 4
    assert biased == " w5" * 60


def test_sampling_draws_from_the_tempered_distribution():
    import torch

    from zerolab.training.serve.protocol import Sampling

    sampler, scores = Sampler(Sampling(temperature=0.5, seed=0)), torch.tensor([0.0, 0.5, 1.0])
    counts = torch.zeros(3)
    for _ in range(3000):
        sampler.apply(row := scores.clone(), [])
        counts[row.argmax()] += 1
    assert (counts / 3000).tolist() == pytest.approx((scores * 2).softmax(0).tolist(), abs=0.03)


def test_an_answer_ends_at_the_end_token_or_before_a_stop_text(server):
    ended = server.complete("w1", logit_bias={1: 100})
    assert (text_of(ended), ended.choices[0].finish_reason) == ("", "stop")
    whole = text_of(server.complete("w1", temperature=0, **ENDLESS))
    stop = whole[10:17]
    cut = server.complete("w1", temperature=0, stop=stop, **ENDLESS).choices[0]
    assert (cut.text, cut.finish_reason) == (whole[: whole.index(stop)], "stop")


def test_several_prompts_and_choices_come_in_order(server):
    reply = server.complete(["w1", "w2 w3"], n=2, seed=5, temperature=2, **ENDLESS)
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert len({choice.text for choice in reply.choices}) == 4
    assert reply.choices[2].text == text_of(
        server.complete([4, 5], seed=5, temperature=2, **ENDLESS)
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 64)


def test_chat_uses_the_models_template(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text(
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system') }}"
        "{% endif %}w50 {{ m.content }} {% endfor %}{% if add_generation_prompt %}w51{% endif %}"
    )
    with in_this_process(tmp_path) as server:
        reply = server.chat([{"type": "text", "text": "w1"}], max_tokens=8, temperature=0)
        with pytest.raises(openai.BadRequestError, match="no system"):
            server.client.chat.completions.create(
                model="tiny", messages=[{"role": "system", "content": "w1"}]
            )
    assert reply.choices[0].message.content == plainly(folder, ["w50 w1 w51"], 8)[0].lstrip()


@pytest.mark.parametrize(
    ("changes", "status", "param", "words"),
    [
        ({"model": "other"}, 404, "model", "use 'tiny'"),
        ({"prompt": "w1 " * 128}, 400, "prompt", "128 tokens, but the prompt has 128"),
        ({"max_tokens": 128}, 400, "prompt", "at most 127"),
        ({"prompt": ""}, 400, "prompt", "empty"),
        ({"prompt": [64]}, 400, "prompt", "the last is 63"),
        ({"prompt": None}, 400, "prompt", "required"),
        ({"prompt": "w1 " * 400_000}, 413, None, "1048576 bytes"),
        ({"logit_bias": {"64": 1}}, 400, "logit_bias", "the last is 63"),
        ({"temperature": -1}, 400, "temperature", "greater than or equal to 0"),
        ({"max_tokens": 0}, 400, "max_tokens", "greater than or equal to 1"),
        ({"priority": "urgent"}, 400, "priority", "low, normal, high"),
        ({"logprobs": 0}, 400, "logprobs", "--engine vllm"),
        ({"ignore_eos": True}, 400, "ignore_eos", "--engine vllm"),
        ({"tools": [{}]}, 400, "tools", "does not support"),
        ({"guided_choice": ["a"]}, 400, "guided_choice", "use structured_outputs"),
        ({"temprature": 0}, 400, "temprature", "use temperature"),
        ({"stream_options": {"usage": True}}, 400, "stream_options.usage", "not permitted"),
        ({"prompt": ["w1"] * 9, "n": 2}, 400, "n", "at most 16"),
    ],
)
def test_a_bad_request_gets_an_error_in_openais_shape(server, changes, status, param, words):
    reply = server.http.post("/v1/completions", json={"model": "tiny", "prompt": "w1", **changes})
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (status, param)
    assert error["type"] == "invalid_request_error" and words in error["message"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b"[" * 9999])
def test_a_body_that_is_no_request_is_refused(server, body):
    assert server.http.post("/v1/chat/completions", content=body).status_code == 400


def test_a_body_of_no_stated_length_is_cut_off_at_the_limit(server):
    body = (b" " * 2**16 for _ in range(17))
    assert server.http.post("/v1/completions", content=body).status_code == 413


@pytest.mark.parametrize("header", ["", "Bearer", "Bearer wrong", "Basic the-key"])
def test_only_health_and_metrics_need_no_key(server, header):
    def status(method, path):
        return server.http.request(method, path, headers={"Authorization": header}).status_code

    assert {status("POST", "/v1/completions"), status("POST", "/v1/chat/completions")} == {401}
    assert {status("GET", "/v1/models"), status("GET", "/v1/models/tiny")} == {401}
    assert {status("GET", "/health"), status("GET", "/metrics")} == {200}


def test_metrics_count_requests_and_tokens(server):
    names = ('requests_total{status="200"}', 'tokens_total{kind="completion"}')
    before = list(map(server.metric, names))
    server.complete("w1", max_tokens=5, **ENDLESS)
    assert list(map(server.metric, names)) == [before[0] + 1, before[1] + 5]


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_a_full_queue_answers_429_and_a_cancelled_request_harms_no_other(tmp_path, family):
    folder = lively_model(tmp_path, family, 2**15)
    sizes = {"context": 2**15, "cache_tokens": 2**16, "max_batch": 2, "max_queue": 1}
    with in_this_process(folder, latency_target_ms=10**6, **sizes) as server:
        endless = {"max_tokens": 30_000, "stream": True, **ENDLESS}
        first = server.complete("w1", **endless)
        with ThreadPoolExecutor() as pool:
            second = pool.submit(server.complete, "w2", **endless)
            wait_until(lambda: server.metric("batch_size") == 2, "the second", 60)
            third = pool.submit(server.complete, "w3", max_tokens=20, temperature=0)
            wait_until(lambda: server.metric("waiting"), "the third", 60)
            with pytest.raises(openai.RateLimitError) as refused:
                server.complete("w4", stream=True)
            first.close()
            second.result().close()
            assert [text_of(third.result())] == plainly(folder, ["w3"], 20)
        assert int(refused.value.response.headers["Retry-After"]) >= 1
        wait_until(lambda: not server.metric("batch_size"), "the batch to empty", 60)
        if generator_of(server).is_continuous:
            assert generator_of(server)._batcher._manager.output_router.result_handlers == {}


def test_an_engine_that_dies_answers_500_and_is_started_again(folder, monkeypatch):
    with in_this_process(folder) as server:
        first = server.routes.engine
        with monkeypatch.context() as patch, pytest.raises(openai.InternalServerError):
            patch.setattr(Sampler, "apply", lambda *_: 1 / 0)
            server.complete("w1")
        wait_until(lambda: server.routes.engine not in (first, None), "another engine", 60)
        assert [text_of(server.complete("w1", temperature=0))] == plainly(folder, ["w1"], 16)


def test_what_clients_send_by_default_is_taken(server):
    usual = {"user": "ada", "store": False, "tools": [], "tool_choice": "auto", "logprobs": False}
    assert server.chat("w1", max_tokens=2, **usual, **ENDLESS).usage.completion_tokens == 2


def test_a_client_that_leaves_is_no_error_of_the_server(tmp_path):
    folder = lively_model(tmp_path, length=2**15)
    body = {"model": "tiny", "prompt": "w1", "max_tokens": 30_000, **ENDLESS}
    with in_this_process(folder, context=2**15, cache_tokens=2**15) as server:
        with pytest.raises(httpx.ReadTimeout):
            server.http.post("/v1/completions", json=body, timeout=0.5)
        with server.http.stream("POST", "/v1/completions", json={**body, "stream": True}):
            pass
        wait_until(lambda: server.metric('requests_total{status="499"}') == 2, "both", 60)
        assert not server.metric('requests_total{status="500"}') + server.metric("batch_size")


def test_it_ends_when_it_is_idle_and_not_before(tmp_path):
    folder = lively_model(tmp_path, length=2**15)
    with in_this_process(folder, context=2**15, cache_tokens=2**15, idle_s=2) as server:
        stream = server.complete("w1", max_tokens=30_000, stream=True, **ENDLESS)
        with stream, pytest.raises(TimeoutError):
            server.running.result(3)
        wait_until(server.running.done, "the end", 60)
        assert server.running.result() is None


def test_a_byte_fallback_tokenizer(tmp_path):
    with in_this_process(write_reciter(tmp_path), context=512, cache_tokens=2048) as server:
        answers_in_any_script(server)


def test_adapters_beside_their_base(tmp_path):
    write_tiny_model(base := tmp_path / "base")
    adapters = {name: str(write_adapter(base, tmp_path / name, ord(name))) for name in "ab"}
    prompt = list(range(2, 14))
    with in_this_process(base, others=adapters) as server:
        texts = set()
        for name, adapter in {"tiny": None, **adapters}.items():
            tokens, _ = by_peft(base, adapter, prompt, 6)
            reply = server.client.completions.create(
                model=name, prompt=prompt, max_tokens=6, temperature=0
            )
            answer = Answer(
                server.routes.engine.models[name].served.tokenizer, Prompt(prompt, 6, True), []
            )
            used = tokens[: reply.usage.completion_tokens]
            assert text_of(reply) == "".join(map(answer.add, used)) + answer.rest()
            texts.add(text_of(reply))
        assert len(texts) == 3
