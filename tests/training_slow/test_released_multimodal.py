"""Release 0.1.0 trained these as another class, or with their towers. Its checkpoints resume."""

import json
import os
import subprocess
import sys

import pytest
from installs import release_source
from labs import edited, example, write_stack
from reference import losses_in
from tiny_models import LETTERS, plain_model, tiny_config, write_model

LORA = {"lora": {"rank": 2}}
CASES = {
    "full": ("qwen3_5", {}),
    "lora": ("gemma3", LORA),
    "stage-0": ("gemma3", {"zero": {"stage": 0}}),
    "stage-0-bf16": ("qwen3_5", {"zero": {"stage": 0}, "precision": "bf16", **LORA}),
    "nvme": ("gemma3", {"deepspeed_config": "nvme.json", "workers": 1, "precision": "fp32"}),
}
SWAPPED = {"device": "nvme", "nvme_path": "/scratch"}
NVME = {"stage": 3, "sub_group_size": 400_000, "offload_optimizer": SWAPPED}


@pytest.mark.parametrize("case", CASES)
def test_it_goes_on_with_the_losses_that_the_release_had(tmp_path, case):
    family, keys = CASES[case]
    sizes = {"intermediate_size": 8192} if case == "nvme" else {}  # or nothing is swapped
    write_model(tmp_path / "base", plain_model(tiny_config(family, **sizes)))
    (tmp_path / "nvme.json").write_text(json.dumps({"zero_optimization": NVME}))
    (tmp_path / "rows.txt").write_text("".join(f"{LETTERS[at:][:20]}\n" for at in range(8)))

    def train(*arguments, env=None):
        run = {"model": "./base", "data": "rows.txt", "sequence_length": 32, "global_batch": 2}
        run |= {"steps": 4, "checkpoint_steps": 2, "learning_rate": 0.01, **keys}
        lab = {"kubeconfig": "k"}
        if case == "nvme":  # which only Proxmox VMs have a disk for
            lab = edited(
                example(), {"nodes.gpu-1.scratch": "100Gi", "nodes.gpu-2.scratch": "100Gi"}
            )
        write_stack(tmp_path, lab | {"runs": {"a": run}})
        command = [sys.executable, "-m", "zerolab", "train", "lab", "a", "--here", "--json"]
        ended = subprocess.run(
            [*command, *arguments], cwd=tmp_path, env=env, stdout=subprocess.PIPE, check=False
        )
        report = json.loads(ended.stdout)
        assert report["status"] == "succeeded", report
        return report

    whole = train(env={**os.environ, "PYTHONPATH": str(release_source())})
    # As if it had been stopped after its first checkpoint.
    folder = tmp_path / "runs/a" / whole["submission"]
    (folder / "checkpoints/step-4/complete").unlink()
    assert bool(list(folder.glob("checkpoints/step-2/*/*/exp_avg-*.swp"))) == (case == "nvme")
    (folder / "result.json").write_text('{"status": "stopped"}')
    resumed = train("--resume")
    assert "starts at step 3" in (tmp_path / resumed["log_path"]).read_text()
    expected = losses_in(whole["metrics_path"])
    assert losses_in(resumed["metrics_path"]) == pytest.approx(
        expected, abs=1e-3 if "bf16" in case else 1e-4
    )
