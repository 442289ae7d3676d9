"""Two LoRA runs and their base, by real vLLM, through the queue and the gate."""

import json

import pytest
import served_checks
import vllm_on_cpu
from lab_project import wait_until
from recited import write_reciter
from served import announced

from zerolab import versions

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(3000)]


def test_vllm_serves_two_runs_and_their_base(lab, ada):
    archive = lab.folder / ".zerolab/sandbox/local/exports/10.200.0.10/zerolab/shared/vllm.tar"
    vllm_on_cpu.write_image(archive)
    lab.on("cp-1", "ctr", "--namespace=k8s.io", "images", "import", "/srv/zerolab/shared/vllm.tar")
    archive.unlink()

    base, adapters = write_reciter(ada.folder / "reciter", with_tools=True), {"base": None}
    for name in "one", "two":
        turns = [{"role": "user", "content": "zh"}, {"role": "assistant", "content": name}]
        data = ada.write(f"{name}.jsonl", json.dumps({"messages": turns}) + "\n")
        run = {"model": "./reciter", "data": data, "lora": {"rank": 4}, "learning_rate": 0.01}
        run |= {"workers": 1, "steps": 4, "global_batch": 1, "sequence_length": 64}
        trained = ada.report("submit", ada.write(f"{name}.yaml", run))
        ada.zerolab("get", trained["model_path"].replace("/model", "/adapter"), name)
        adapters[name] = ada.folder / name

    options = "--with", "two", "--engine", "vllm", "--node", "cp-1", "--port", "0", "--json"
    with announced(ada.start("zerolab", "serve", "one", *options)) as server:
        [pod] = lab.objects("pods", "-A", "-l", "zerolab.io/run=one-server")
        assert pod["spec"]["containers"][0]["image"] == versions.VLLM_CPU_IMAGE
        assert [entry["run"] for entry in ada.report("status")["queue"]] == ["one-server"]
        assert server.told["models"] == ["one", "two", "base"]
        server.model = "base"
        served_checks.answers_in_any_script(server)
        served_checks.calls_a_tool_after_reasoning(server)
        served_checks.follows_a_json_schema(server)
        served_checks.answers_as_peft_does(server, base, adapters)
    wait_until(lambda: not lab.objects("pods", "-A", "-l", "zerolab.io/run=one-server"), "its end")
