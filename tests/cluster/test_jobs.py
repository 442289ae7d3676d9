import json
import random
import re
import signal

import httpx
import pytest
from lab_project import kill, wait_until
from prometheus import prometheus
from reference import losses_in, output_difference, train_plainly


def ray_pods(lab):
    return lab.objects("pods", "-l", "ray.io/is-ray-node=yes")


def fetch(lab, path):
    lab.zerolab("get", "local", path, "fetched/", "--force")
    return lab.folder / "fetched" / path.rpartition("/")[2]


def beside(report, name):
    return report["metrics_path"].replace("metrics.jsonl", name)


def test_put_ls_and_get(lab):
    name, content = "a 'b' $(c).bin", random.Random(0).randbytes(9_000_000)
    (lab.folder / name).write_bytes(content)
    lab.zerolab("put", "local", name, "/shared/in/")
    [entry] = lab.report("ls", "local", "in")["entries"]
    assert (entry["name"], entry["size"]) == (name, len(content))
    assert fetch(lab, f"/shared/in/{name}").read_bytes() == content


def test_a_killed_put_leaves_nothing(lab):
    with (lab.folder / "huge").open("wb") as stream:
        stream.truncate(2**33)
    folder = lab.folder / ".zerolab/sandbox/local/exports/10.200.0.10/zerolab/shared/killed"
    with lab.start("zerolab", "put", "local", "huge", "killed/") as process:
        wait_until(lambda: any(file.stat().st_size for file in folder.glob(".*")), "the copy")
        kill(process)
    wait_until(lambda: not any(folder.iterdir()), "the draft to go", 60)


def test_missing_data_is_refused_before_a_job_exists(lab):
    assert "zerolab put local" in lab.zerolab("train", "local", "sharded", status=1).stderr
    assert lab.objects("rayjobs") == []


def test_zero_3_in_two_pods_matches_plain_pytorch_and_its_log_outlives_them(lab):
    lab.zerolab("put", "local", "rows.jsonl")
    report = lab.report("train", "local", "sharded")
    assert (report["status"], report["steps"]) == ("succeeded", 6)
    losses, model = train_plainly(lab.folder / "tiny", lab.folder / "rows.jsonl")
    assert losses_in(fetch(lab, report["metrics_path"])) == pytest.approx(losses, abs=1e-4)
    assert output_difference(fetch(lab, report["model_path"]), model) < 1e-4

    wait_until(lambda: not ray_pods(lab), "the pods to go")
    log = lab.zerolab("logs", "local", "sharded").stdout
    assert len(set(re.findall(r"rank \d of 2 on (\S+): ZeRO stage 3", log))) == 2


def test_a_model_on_shared_is_checked_at_submission(lab):
    lab.zerolab("put", "local", "tiny", "/shared/own/")
    run = "model: /shared/own/tiny\ndata: rows.jsonl\n"
    (lab.folder / "own.yaml").write_text(run)
    planned = lab.report("submit", "own.yaml", "--lab", "local", "--dry-run")["runs"]["own"]
    assert (planned["memory_checked"], planned["sequence_length"]) == (True, 32)
    (lab.folder / "large.json").write_text('{"model_type": "llama"}')
    lab.zerolab("put", "local", "large.json", "/shared/own/tiny/")
    (lab.folder / "own.yaml").write_text(run.replace("tiny", "tiny/large.json"))
    assert "does not fit" in lab.zerolab("submit", "own.yaml", "--lab", "local", status=1).stderr


@pytest.mark.before_long
def test_a_hub_model_is_uploaded_and_learns(lab):
    report = lab.report("train", "local", "demo")
    losses = losses_in(fetch(lab, report["metrics_path"]))
    assert losses[-1] < losses[0] - 1
    assert [e["name"] for e in lab.report("ls", "local", "models")["entries"]] == [
        "distilbert--distilgpt2"
    ]
    memory = json.loads(fetch(lab, beside(report, "memory.json")).read_text())
    for rank in memory["ranks"]:
        assert rank["host_bytes"] == pytest.approx(memory["predicted"]["host_bytes"], rel=0.35)


@pytest.mark.long
def test_lora_trains_under_a_file_of_the_users_own(lab):
    lab.zerolab("put", "local", "rows.jsonl", "--force")
    report = lab.report("train", "local", "adapters")
    assert (report["status"], report["steps"]) == ("succeeded", 6)
    adapter = json.loads(fetch(lab, beside(report, "adapter/adapter_config.json")).read_text())
    assert adapter["r"] == 4


def test_a_report_has_the_run_and_its_ranks(lab):
    lab.zerolab("report", "local", "sharded", "--output", "sharded.html")
    page = (lab.folder / "sharded.html").read_text()
    assert "succeeded" in page.lower() and "<svg" in page and "balanced" in page


@pytest.mark.long
def test_the_bench_times_settings_on_the_lab(lab):
    lab.zerolab("put", "local", "rows.jsonl", "--force")
    variants = lab.report("bench", "local", "sharded", "--variants", "no-zero,stage3")["variants"]
    assert [(v["status"], v["stage"]) for v in variants] == [("succeeded", 0), ("succeeded", 3)]
    assert variants[0]["ratio"] == 1 and variants[1]["tokens_per_s"] > 0
    assert variants[0]["loss"] == pytest.approx(variants[1]["loss"], abs=1e-4)


def test_a_run_that_fails_exits_1_with_its_reason(lab):
    (lab.folder / "broken.jsonl").write_text('{"text": "w1 w2"}\nw3\n')
    lab.zerolab("put", "local", "broken.jsonl")
    report = lab.report("train", "local", "broken", status=1)
    assert report["status"] == "failed"
    assert "broken.jsonl, line 2" in report["message"]


class TestALongRun:
    @pytest.fixture(scope="class")
    @staticmethod
    def detached(lab):
        with lab.start("zerolab", "train", "local", "endless") as process:
            assert any(line.startswith("step ") for line in process.stderr)
            process.send_signal(signal.SIGINT)
            return process.stderr.read(), process.wait()

    def test_ctrl_c_detaches_and_says_how_to_come_back(self, lab, detached):
        state = lab.report("status", "local", "endless")["submissions"][-1]
        assert (state["status"], detached[1]) == ("running", 130)
        assert f"zerolab train local {state['submission']} --attach" in detached[0]

    def test_the_jobs_api_needs_the_token(self, lab, detached):
        with lab.start(
            "zerolab", "dashboard", "local", "endless", "--port", "0", "--json"
        ) as process:
            try:
                opened = json.loads("".join(iter(process.stdout.readline, "}\n")) + "}")
                lab.secrets["ray token"] = opened["token"]
                with httpx.Client(base_url=opened["url"], trust_env=False, timeout=60) as client:
                    assert client.get("/api/jobs/").status_code == 401
                    assert client.post("/api/jobs/", json={"entrypoint": "true"}).status_code == 401
                    assert (
                        client.get("/api/jobs/", headers={"Authorization": "Bearer x"}).status_code
                        == 403
                    )
                    jobs = client.get(
                        "/api/jobs/", headers={"Authorization": f"Bearer {opened['token']}"}
                    )
            finally:
                kill(process)
        assert [job["status"] for job in jobs.json()] == ["RUNNING"]

    def test_pods_have_the_contract_the_hub_token_and_no_reason_to_ask_for_metadata(
        self, lab, detached
    ):
        workers = lab.objects("pods", "-l", "ray.io/node-type=worker")
        assert {pod["spec"]["nodeName"] for pod in workers} == {"cp-1", "worker-1"}
        script = 'ls /opt/deepspeed-config; cat ~/ray_bootstrap_config.yaml; echo " $HF_TOKEN"'
        seen = lab.kubectl(
            "exec", workers[0]["metadata"]["name"], "--", "sh", "-c", script, secret=True
        )
        expected = {
            "ds_config.json",
            "run.json",
            "zero_stage3.json",
            "{}",
            lab.secrets["hub token"],
        }
        assert expected < set(seen.stdout.split())

    def test_a_run_for_which_the_quota_has_no_room_waits_without_pods(self, lab, detached):
        waiting = lab.report("train", "local", "sharded", "--detach")["submission"]

        def state():
            return lab.report("status", "local", waiting)["submissions"][0]

        wait_until(lambda: "other jobs hold the" in state()["message"], "Kueue's answer", 60)
        assert (state()["status"], state()["queued"]) == ("queued", True)
        assert lab.objects("pods", "-l", f"zerolab.io/submission={waiting}") == []
        assert lab.report("stop", "local", waiting)["status"] == "stopped"

    def test_kueue_knows_that_its_pods_are_ready_and_so_will_not_take_them_back(
        self, lab, detached
    ):
        [workload] = [w for w in lab.objects("workloads") if "endless" in w["metadata"]["name"]]
        conditions = {c["type"]: c["status"] for c in workload["status"]["conditions"]}
        assert conditions["PodsReady"] == "True"

    def test_a_real_prometheus_scrapes_ray_and_the_queue(self, lab, detached):
        file = lab.report("access", "local", "--prometheus", "--force")["path"]
        with prometheus(file) as query:
            wait_until(lambda: query('ray_node_cpu_count{run="endless",user="admin"}'), "Ray's")
            [admitted] = wait_until(lambda: query("kueue_admitted_active_workloads"), "Kueue's")
        assert admitted["value"][1] == "1"

    def test_stop_frees_the_pods_and_keeps_the_record(self, lab, detached):
        stopped = lab.report("stop", "local", "endless")
        wait_until(lambda: not ray_pods(lab), "the pods to go")
        again = lab.report("train", "local", stopped["submission"], "--attach", status=1)
        assert (stopped["status"], again["status"]) == ("stopped", "stopped")
        assert "step 1/" in lab.zerolab("logs", "local", "endless").stdout
        saved = lab.report("checkpoints", "local", stopped["submission"])["checkpoints"]
        assert max(each["step"] for each in saved) == again["steps"]
