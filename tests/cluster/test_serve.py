"""The demo's model, which test_jobs.py has trained, served through the real queue."""

import json

import httpx
import pytest
from lab_project import wait_until
from prometheus import prometheus
from served import announced, plainly

PROMPTS = ["The lab", "Before you start a long run, check that", "Q: Who owns the GPUs?\nA:"]


def pods_in_use(lab):
    return int(lab.report("status", "local", "--limit", "1")["quota"]["used"]["pods"])


def test_a_member_serves_the_demos_model_and_ctrl_c_frees_the_quota(lab, ada, ben):
    model = lab.report("train", "local", "demo", "--attach")["model_path"]
    [model] = lab.report("share", "local", model, "demo")["files"]
    ada.zerolab("get", model, "demo-model", "--force")
    expected = plainly(ada.folder / "demo-model", PROMPTS, 12)
    with announced(ada.start("zerolab", "serve", model, "--port", "0", "--json")) as server:
        lab.secrets["api key"] = key = server.told["api_key"]
        reply = server.complete(PROMPTS, max_tokens=12, temperature=0)
        assert [choice.text for choice in reply.choices] == expected
        chunks = server.chat(PROMPTS[0], max_tokens=12, temperature=0, stream=True)
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected[0]
        assert httpx.get(f"{server.url}/models", trust_env=False).status_code == 401

        ada.write("prompts.txt", "\n".join(PROMPTS[:2]))
        options = ("--url", server.url, "--model", "demo", "--out", "answers.jsonl")
        command = ("zerolab", "infer", "prompts.txt", "--max-tokens=12", "--temperature=0")
        ada.run("env", f"OPENAI_API_KEY={key}", *command, *options)
        answers = map(json.loads, (ada.folder / "answers.jsonl").read_text().splitlines())
        assert [answer["response"] for answer in answers] == expected[:2]

        status = ada.report("status", "demo-server")
        assert [(entry["run"], entry["user"]) for entry in status["queue"]] == [
            ("demo-server", "ada")
        ]
        assert (status["submissions"][-1]["message"], pods_in_use(lab)) == ("serving", 2)
        namesake = "/shared/common/ben/demo"
        assert "not being served" in ada.zerolab("serve", namesake, "--attach", status=1).stderr
        for which in model, "demo":
            attach = ada.start("zerolab", "serve", which, "--attach", "--port", "0", "--json")
            with announced(attach, key) as attached:
                assert attached.told["submission"] == server.told["submission"]
        assert key not in lab.kubectl("get", "jobs,configmaps", "-Ao", "yaml", secret=True).stdout
        health = server.told["cluster_url"].replace("/v1", "/health")
        fetch = "import sys, urllib.request as r; print(r.urlopen(sys.argv[1]).read())"
        for namespace in "ai-training", ben.namespace:
            files = "exec", f"--namespace={namespace}", "deploy/zerolab-files", "--"
            assert "ok" in lab.kubectl(*files, "python", "-c", fetch, health).stdout
        with prometheus(lab.report("access", "local", "--prometheus", "--force")["path"]) as query:
            wait_until(
                lambda: query('zerolab_serve_tokens_total{run="demo-server"}'), "its metrics"
            )
    assert ada.state("demo-server")["status"] == "stopped"
    wait_until(lambda: pods_in_use(lab) == 1, "the quota to be free")


@pytest.mark.long
def test_a_detached_server_outlives_its_pod_and_stops_by_its_runs_name(lab):
    key = lab.report("serve", "local", "demo", "--detach", secret=True)["api_key"]
    attach = lab.start("zerolab", "serve", "local", "demo", "--attach", "--port", "0", "--json")
    with announced(attach, key) as server:
        before = server.complete(PROMPTS[0], temperature=0).choices[0].text
        lab.kubectl("delete", "pod", "-l", "zerolab.io/run=demo-server")

        def is_back():
            try:
                return server.http.get("/health").is_success
            except httpx.TransportError:
                return False

        wait_until(is_back, "the server to come back")
        assert server.complete(PROMPTS[0], temperature=0).choices[0].text == before
    assert lab.report("stop", "local", "demo")["run"] == "demo-server"
    wait_until(lambda: pods_in_use(lab) == 1, "the quota to be free")
