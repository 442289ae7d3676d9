"""Release 0.1.0 trained these as another class, or with their towers. Its checkpoints resume."""

import json
import os
import subprocess
import sys

import pytest
from installs import release_source
from labs import write_stack
from reference import losses_in
from tiny_models import LETTERS, plain_model, tiny_config, write_model


@pytest.mark.parametrize(("family", "lora"), [("qwen3_5", None), ("gemma3", {"rank": 2})])
def test_it_goes_on_with_the_losses_that_the_release_had(tmp_path, family, lora):
    write_model(tmp_path / "base", plain_model(tiny_config(family)))
    (tmp_path / "rows.txt").write_text("".join(f"{LETTERS[at:][:20]}\n" for at in range(8)))

    def train(*arguments, env=None):
        run = {"model": "./base", "data": "rows.txt", "sequence_length": 32, "global_batch": 2}
        run |= {"steps": 4, "checkpoint_steps": 2, "learning_rate": 0.01, "lora": lora}
        write_stack(tmp_path, {"kubeconfig": "k", "runs": {"a": run}})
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
    (folder / "result.json").write_text('{"status": "stopped"}')
    resumed = train("--resume")
    assert "starts at step 3" in (tmp_path / resumed["log_path"]).read_text()
    expected = losses_in(whole["metrics_path"])
    assert losses_in(resumed["metrics_path"]) == pytest.approx(expected, abs=1e-4)
