"""DeepSpeed's CPU Adam, really built, and checkpoints that pass between it and PyTorch's."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from labs import plan_of, write_rows, write_tiny_model
from reference import SETTINGS, losses_in, train_plainly
from transformers import AutoConfig, AutoModelForCausalLM

from zerolab.training.contract.records import Submission

ZEROS = {
    "stage2": {"stage": 2, "offload": "optimizer"},
    "stage3": {"stage": 3, "offload": "all"},
    "nvme": {"stage": 3, "offload": "nvme"},
}
# Whether steps 1 to 3, and then steps 4 to 6, may use DeepSpeed's.
ORDERS = {"from": (True, False), "to": (False, True)}


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    if not shutil.which("c++"):
        pytest.skip("there is no C++ compiler")
    work = tmp_path_factory.mktemp("adam")
    write_rows(work / "rows.jsonl")
    shape = AutoConfig.from_pretrained(write_tiny_model(work / "wide"), intermediate_size=16384)
    AutoModelForCausalLM.from_config(shape).save_pretrained(work / "wide")
    stale = work / f"ops/zerolab-{socket.gethostname()}/cpu_adam/lock"  # as a killed build leaves
    stale.parent.mkdir(parents=True)
    stale.touch()
    base = {
        "model": "./wide",
        "data": "rows.jsonl",
        "workers": 2,
        "checkpoint_steps": 3,
        **SETTINGS,
    }
    runs = {name: base | {"zero": zero} for name, zero in ZEROS.items()}
    folders = []
    for name, run in plan_of(work, {"kubeconfig": "k", "runs": runs}).runs.items():
        for order, switches in ORDERS.items():
            folder = work / f"{name}-{order}"
            paths = {"data_path": str(work / "rows.jsonl"), "model_path": str(work / "wide")}
            submission = Submission(id=order, folder=str(folder), **paths)
            for place, switch in zip((f"{folder}-interrupted", folder), switches, strict=True):
                contract = run.contract.with_run(submission=submission, fused_kernels=switch)
                contract.write(Path(place))
                folders.append(place)
    env = {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": "2", "CXX": "c++"}
    env |= {"OMP_NUM_THREADS": "1", "TORCH_EXTENSIONS_DIR": str(work / "ops")}
    script = Path(__file__).parent.parent / "training/ranks.py"
    with (work / "log").open("w") as log:
        ranks = [
            subprocess.Popen(
                [sys.executable, script, rank, work, *folders],
                env=os.environ | env | {"RANK": rank, "LOCAL_RANK": rank},
                stdout=log,
            )
            for rank in "01"
        ]
    try:
        assert [process.wait(1100) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    return work


def test_a_run_that_changes_its_adam_at_a_restart_matches_plain_pytorch(work):
    log, cases = (work / "log").read_text(), [f"{z}-{order}" for z in ZEROS for order in ORDERS]
    assert log.count("DeepSpeed's CPU Adam steps on 1 thread") == len(cases)
    assert log.count("starts at step 4") == 2 * len(cases)
    assert list(work.glob("nvme-to/checkpoints/step-6/offloaded_tensors/*/exp_avg-*.swp"))
    losses, _ = train_plainly(work / "wide", work / "rows.jsonl")
    for case in cases:
        assert losses_in(work / case / "metrics.jsonl") == pytest.approx(losses, abs=1e-4), case
