"""The swap folder, and reading and writing in it."""

import pytest
import torch

from zerolab.training.contract import scratch
from zerolab.training.contract.jobs import Train
from zerolab.training.contract.records import Pods, Submission
from zerolab.training.contract.spec import Contract
from zerolab.training.errors import RunError
from zerolab.training.patches import swap_io

ZERO = {"stage": 3, "offload_optimizer": {"device": "nvme", "nvme_path": "/theirs"}}


def in_pods(submission_id):
    run = Train.model_construct(
        name="big",
        pods=Pods(groups=(), rank_cpu_millis=1, rank_memory_bytes=1),
        submission=Submission(id=submission_id, folder="/shared/x", data_path="", model_path=None),
    )
    return Contract(run, {"zero_optimization": ZERO})


def test_a_folder_goes_with_its_last_rank_and_a_dead_runs_with_the_next_run(tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "SCRATCH_PATH", str(tmp_path))
    dead, mine, other = (scratch.swap_folder(in_pods(name)) for name in "abc")
    (dead / "rank0").mkdir(parents=True)
    (theirs := tmp_path / "not-ours").mkdir()
    with scratch.swapping(in_pods("c")), scratch.swapping(in_pods("b")) as own:
        assert own.ds_config["zero_optimization"]["offload_optimizer"]["nvme_path"] == str(mine)
        with scratch.swapping(in_pods("b")):
            pass
        assert set(tmp_path.iterdir()) == {mine, other, theirs}
    assert list(tmp_path.iterdir()) == [theirs]


def test_a_pod_without_a_scratch_disk_is_told_so(tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "SCRATCH_PATH", str(tmp_path / "absent"))
    refusal = pytest.raises(RunError, match=r"cannot write to .*absent: No such file")
    with refusal, scratch.swapping(in_pods("a")):
        pass


@pytest.mark.parametrize(("start", "count"), [(0, 2048), (0, 2**23 + 2048), (3, 1001)])
def test_a_buffer_comes_back_as_it_went(tmp_path, start, count):
    handle, file = swap_io.Handle(queue_depth=2), str(tmp_path / "swap")
    like = torch.zeros(1, dtype=torch.bfloat16)
    out, back = (handle.new_cpu_locked_tensor(start + count, like)[start:] for _ in "ab")
    assert handle.is_pinned(out)
    assert not handle.is_pinned(out.clone())
    assert (handle.async_pwrite(out.normal_(), file, 0), handle.wait()) == (0, 1)
    assert (handle.async_pread(back, file, 0), handle.wait()) == (0, 1)
    assert torch.equal(out, back)


def test_a_short_file_is_an_error_and_not_stale_numbers(tmp_path):
    (tmp_path / "swap").write_bytes(bytes(4096))
    handle = swap_io.Handle(queue_depth=1)
    handle.async_pread(torch.zeros(2048), str(tmp_path / "swap"), 0)
    with pytest.raises(RunError, match=r"could not read .*too short"):
        handle.wait()
