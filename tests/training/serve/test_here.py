"""`zerolab serve --here`."""

import ipaddress
import json
import os
import socket
import subprocess
import sys

import httpx
import psutil
import pytest
import torch
from lab_project import wait_until
from labs import write_stack, write_tiny_model
from served import announced, plainly
from transformers import AutoModelForCausalLM, AutoTokenizer

from zerolab.training.contract.jobs import Train
from zerolab.training.contract.records import ModelSource, Submission
from zerolab.training.contract.results import Result
from zerolab.training.contract.settings import Lora
from zerolab.training.contract.spec import Contract

KEY = "a key of my own"


def start(folder, *arguments):
    return subprocess.Popen(
        [sys.executable, "-m", "zerolab", "serve", "lab", *arguments, "--here", "--json"],
        cwd=folder,
        env={**os.environ, "ZEROLAB_API_KEY": KEY},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def report(folder, *arguments):
    process = start(folder, *arguments)
    return json.loads(process.communicate()[0]), process.returncode


def write_submission(project, name, status):
    folder = project / "runs/tuned" / name
    run = Train(
        name="tuned", model=ModelSource(name="./base", kind="folder"), data="rows.jsonl",
        workers=1, accelerator="cpu", sequence_length=32, epochs=1, steps=1, seed=0,
        checkpoint_steps=1, pods=None, lora=Lora(rank=4, alpha=8, merge=False),
        submission=Submission(
            id=name, folder=str(folder), data_path="", model_path=str(project / "base")
        ),
    )  # fmt: skip
    Contract(run, {}).write(folder / "contract")
    (folder / "result.json").write_text(Result(status=status, export="adapter").model_dump_json())
    return folder


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """With a LoRA run that kept only its adapter, and a later submission of it that failed."""
    import peft

    folder = tmp_path_factory.mktemp("my lab")
    write_stack(folder, {})
    write_tiny_model(folder / "base", max_position_embeddings=2**15, initializer_range=0.4)
    torch.manual_seed(1)
    adapters = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(folder / "base"), adapters)
    model.save_pretrained(write_submission(folder, "20260101-000000-0000", "succeeded") / "adapter")
    write_submission(folder, "20260102-000000-0000", "failed")
    model.merge_and_unload().save_pretrained(folder / "merged")
    AutoTokenizer.from_pretrained(folder / "base").save_pretrained(folder / "merged")
    return folder


def test_an_adapter_is_served_on_loopback_alone_until_ctrl_c(project):
    prompts = ["w1 w2 w3", "w9"]
    expected = plainly(project / "merged", prompts, 12)
    assert expected != plainly(project / "base", prompts, 12)
    process = start(project, "tuned", "--port", "0", "--context", "32000", "--max-batch", "2")
    with announced(process, KEY) as server:
        reply = server.complete(prompts, max_tokens=12, temperature=0)
        assert [choice.text for choice in reply.choices] == expected
        chunks = server.chat("w9", max_tokens=12, temperature=0, stream=True)
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected[1]

        endless = {"model": "tuned", "prompt": "w1", "max_tokens": 31_000, "logit_bias": {1: -100}}
        with pytest.raises(httpx.ReadTimeout):
            server.http.post("/v1/completions", json=endless, timeout=1)
        with server.http.stream("POST", "/v1/completions", json={**endless, "stream": True}):
            pass
        wait_until(lambda: not server.metric("batch_size"), "both to be cancelled", 60)
        assert server.metric('tokens_total{kind="completion"}') < 31_000
        assert server.http.post("/v1/completions", content=b" " * 2**22).status_code == 413

        family = psutil.Process(process.pid).children(recursive=True)
        listening = [c for p in family for c in p.net_connections() if c.status == "LISTEN"]
        hosts = {ipaddress.ip_address(c.laddr.ip.removeprefix("::ffff:")) for c in listening}
        assert hosts and all(host.is_loopback for host in hosts)
    wait_until(
        lambda: not any(p.is_running() and p.status() != "zombie" for p in family), "its end", 60
    )
    stored = [file.read_text() for file in project.glob("runs/tuned-server/**/*") if file.is_file()]
    assert stored and KEY not in json.dumps([stored, server.told])


def test_a_dry_run_plans_a_models_own_folder(project):
    plan, code = report(project, "./merged", "--dry-run")
    assert (code, plan["name"], plan["context"], plan["cache_tokens"]) == (0, "merged", 4096, 2**16)


@pytest.mark.parametrize(
    ("which", "code", "words"),
    [
        ("tund", 2, "tuned"),
        ("20260102-000000-0000", 1, "has succeeded"),
        ("runs/tuned/20260101-000000-0000/adapter", 2, "name its run"),
    ],
)
def test_what_has_no_model_is_refused(project, which, code, words):
    refusal, status = report(project, which)
    assert status == code and words in str(refusal["problems"])


def test_a_port_that_is_taken_is_refused_before_it_starts(project):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refusal, code = report(project, "tuned", "--port", str(taken.getsockname()[1]))
    assert code == 2 and "--port" in refusal["problems"][0]["fix"]


def test_an_idle_server_stops_by_itself_and_says_why(project):
    with start(project, "tuned", "--with", "base", "--port", "0", "--idle", "1s") as process:
        out, err = process.communicate()
    assert (process.returncode, json.loads(out)["models"]) == (0, ["tuned", "base"])
    assert "The server stopped. It had no request for 1 s" in err


@pytest.mark.parametrize(
    ("options", "code", "words"),
    [
        (("--idle", "5"), 2, "write 5m"),
        (("--gpus", "2"), 2, "need a GPU"),
        (("--engine", "vllm"), 1, "vLLM is not installed"),
        (("--engine", "transformers", "--tool-parser", "hermes"), 2, "--tool-parser needs vLLM"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(project, options, code, words):
    refusal, status = report(project, "tuned", *options)
    assert status == code and words in str(refusal["problems"])
