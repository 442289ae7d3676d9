"""memory.json, and contracts from before it existed."""

import json
import subprocess
import sys
import time

import pytest
from data_files import run_spec

from zerolab.training.contract.records import Peaks
from zerolab.training.contract.results import Memory
from zerolab.training.contract.spec import Contract
from zerolab.training.telemetry import peaks

GIB = 2**30
GROWING_RANK = """
import pathlib, sys
from zerolab.training.contract.spec import Contract
from zerolab.training.telemetry.peaks import Recorder
with Recorder(Contract.read(pathlib.Path(sys.argv[1])), 0, lambda: (None, None)) as recorder:
    b"x" * 2**28
    recorder.step = 7
    input()
"""


@pytest.fixture
def contract(tmp_path):
    submission = {"id": "1", "folder": str(tmp_path), "data_path": "d.txt", "model_path": None}
    Contract(run_spec(workers=2, accelerator="gpu", submission=submission), {}).write(tmp_path)
    return Contract.read(tmp_path)


def record(contract, rank, step, gpu_bytes):
    with peaks.Recorder(contract, rank, lambda: (gpu_bytes, 2 * gpu_bytes)) as recorder:
        recorder.step = step


def test_a_rank_that_is_killed_has_left_its_peak(contract, tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", GROWING_RANK, tmp_path], stdin=subprocess.PIPE
    ) as rank:
        file = tmp_path / "memory.json"
        while not file.exists() or json.loads(file.read_text())["step"] != 7:
            assert rank.poll() is None
            time.sleep(0.1)
        rank.kill()
    assert 2**28 < Memory.model_validate_json(file.read_text()).ranks[0].host_bytes < 2**29


def test_peaks_outlive_a_restart_and_the_line_gives_the_highest(contract):
    contract = contract.with_run(predicted=Peaks(gpu_allocated_bytes=4 * GIB, host_bytes=GIB))
    record(contract, 0, 4, GIB)
    record(contract, 1, 3, 3 * GIB)
    peaks.merge(contract)
    record(contract, 1, 6, 2 * GIB)
    record(contract, 0, 5, 2 * GIB)
    memory = peaks.merge(contract)
    assert [rank.gpu_reserved_bytes // GIB for rank in memory.ranks] == [4, 6]
    assert "step 5: GPU 3.00 GiB (75% of the predicted 4.00), host " in peaks.comparison(memory)


def test_a_released_contract_has_peaks_and_no_prediction(contract):
    assert peaks.merge(contract) is None
    record(contract, 0, 1, GIB)
    assert "GPU 1.00 GiB, host " in peaks.comparison(peaks.merge(contract))
