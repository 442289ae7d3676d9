"""`zerolab bench` with the real planner, on a lab whose trials are made up."""

import json
import re
import signal

import pytest
from fake_jobs import ADMINISTRATOR, job_at, path_of_job
from labs import example, write_stack
from recorded import shared_at, step_line, write_lines, write_memory, write_result
from sized_labs import MODELS
from typer.testing import CliRunner

from zerolab.cli.main import app
from zerolab.errors import UnreachableError, ZerolabError
from zerolab.jobs.backends.cluster import connect, submit
from zerolab.jobs.backends.cluster.job_objects import job_name
from zerolab.jobs.submissions import Ref, new_id
from zerolab.kube import ApiError
from zerolab.lab.fields import MAX_NAME_LENGTH
from zerolab.plan.variants import VARIANTS, trial_name

RUN = "optimization-run"


class Lab:
    """A trial ends as `endings` has it for its variant. Its steps take 1 s + its stage."""

    def __init__(self, folder):
        self.folder, self.contracts, self.endings, self.deleted = folder, [], {}, []
        self.raises = []

    def submit(self, kube, stack, contract, *_):
        ref = Ref(contract.run.name, f"id-{len(self.contracts)}")
        ending = next((v for k, v in self.endings.items() if trial_name(RUN, k) == ref.run), None)
        if isinstance(ending, Exception):
            raise ending
        self.contracts.append(contract)
        folder, steps = self.folder / "runs" / ref.run / ref.id, contract.run.steps
        contract.write(folder / "contract")
        seconds = [50.0, 50.0] + [1.0 + contract.ds_config["zero_optimization"]["stage"]] * (
            steps - 2
        )
        lines = [step_line(n, steps, (s, s)) for n, s in enumerate(seconds, 1)]
        write_lines(folder / "metrics.jsonl", lines)
        write_memory(folder, contract, steps)
        if isinstance(ending, list):
            self.raises = ending
        else:
            write_result(folder, *(ending or ["succeeded"]))
        return ref

    def find(self, path, method="GET", **_):
        if self.raises:
            raise self.raises.pop(0)
        self.deleted += [path] * (method == "DELETE")
        return job_at(path)

    def call(self, *_):
        return ADMINISTRATOR

    def items(self, *_):
        return []


@pytest.fixture
def lab(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_stack(tmp_path, example(model="small.json", sequence_length=128))
    (tmp_path / "small.json").write_text(json.dumps(MODELS["0.1b"]))
    lab = Lab(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(connect, "connect", lambda stack: lab)
    monkeypatch.setattr(submit, "check_deployed", lambda *_: None)
    monkeypatch.setattr(submit, "read_limits", lambda _: None)
    monkeypatch.setattr(submit, "submit_run", lab.submit)
    for module in connect, submit:
        monkeypatch.setattr(module, "open_files", lambda kube: shared_at(tmp_path))
    return lab


def zerolab(*arguments):
    return CliRunner().invoke(app, ["bench", "lab", RUN, *arguments], catch_exceptions=False)


def bench(*arguments):
    result = zerolab(*arguments, "--json")
    return result.exit_code, {row["variant"]: row for row in json.loads(result.stdout)["variants"]}


def statuses(rows):
    return [row["status"] for row in rows.values()]


def test_five_variants_train_alike_and_are_timed_without_the_warm_up(lab):
    code, rows = bench("--steps", "5")
    assert (code, list(rows)) == (0, ["no-zero", "stage1", "stage2", "stage3", "offload"])
    assert [row["ratio"] for row in rows.values()][:4] == pytest.approx([1, 1 / 2, 1 / 3, 1 / 4])
    assert rows["no-zero"]["tokens_per_s"] == 1000
    zeros = [contract.ds_config["zero_optimization"] for contract in lab.contracts]
    assert [zero["stage"] for zero in zeros][:4] == [0, 1, 2, 3]
    assert ["offload_optimizer" in zero for zero in zeros] == [False] * 4 + [True]
    alike = {(c.run.steps, c.run.workers, c.ds_config["train_batch_size"]) for c in lab.contracts}
    assert alike == {(5, 4, 64)}
    predicted = [row["predicted"]["gpu_allocated_bytes"] for row in rows.values()]
    assert predicted == [contract.run.predicted.gpu_allocated_bytes for contract in lab.contracts]
    assert len(set(predicted)) > 1


def test_one_that_does_not_fit_or_fails_leaves_the_rest(tmp_path, lab):
    (tmp_path / "small.json").write_text(json.dumps(MODELS["1b"]))
    write_stack(tmp_path, example(model="small.json", precision="fp32", sequence_length=2048))
    lab.endings = {"stage2": ("failed", "out of GPU memory")}
    result = zerolab("--variants", "nvme, stage2", "--variants", "Stage3")
    assert result.exit_code == 1
    assert [c.ds_config["zero_optimization"]["stage"] for c in lab.contracts] == [2, 3]
    assert re.search(r"\nnvme: does not fit: it needs .* of scratch disk", result.stdout)
    assert "stage2: out of GPU memory\n  Log: zerolab logs lab id-0" in result.stdout
    assert re.search(r"\nstage3 +250 +- +10.00 \(\d", result.stdout)


def test_an_own_file_gives_its_batch_and_precision_to_the_trials(tmp_path, lab):
    own = {"train_batch_size": 24, "fp16": {"enabled": True}, "zero_optimization": {"stage": 3}}
    (tmp_path / "ds.json").write_text(json.dumps(own))
    run = example(model="small.json", deepspeed_config="ds.json", global_batch=None, epochs=3)
    write_stack(tmp_path, run)
    assert "in place of ds.json" in zerolab("--variants", "stage1").stderr
    [config] = [contract.ds_config for contract in lab.contracts]
    assert (config["train_batch_size"], config["fp16"]["enabled"]) == (24, True)
    assert config["zero_optimization"]["stage"] == 1


def test_ctrl_c_stops_the_trial_in_flight_and_keeps_the_figures_so_far(tmp_path, lab):
    lab.endings = {"stage1": [KeyboardInterrupt()]}
    code, rows = bench()
    assert (code, statuses(rows)) == (130, ["succeeded", "stopped", *["skipped"] * 3])
    assert lab.deleted == [path_of_job(Ref(trial_name(RUN, "stage1"), "id-1"))]
    assert "stopped" in next(tmp_path.glob("runs/*/id-1/result.json")).read_text()


def test_a_trial_that_cannot_be_stopped_is_named_and_none_starts_beside_it(lab):
    lab.endings = {"no-zero": [KeyboardInterrupt(), UnreachableError("no answer")]}
    code, rows = bench()
    assert (code, statuses(rows)) == (1, ["failed", *["skipped"] * 4])
    assert "zerolab stop lab id-0" in rows["no-zero"]["message"]


def test_a_refusal_ends_the_bench_only_before_the_first_trial(lab):
    lab.endings = {"stage1": ApiError(403, "no room")}
    code, rows = bench("--variants", "no-zero,stage1,stage2")
    assert (code, statuses(rows)) == (1, ["succeeded", "failed", "succeeded"])
    lab.endings = {"no-zero": ZerolabError(f"runs.{RUN}.data: line 2")}
    result = zerolab()
    assert (result.exit_code, result.stderr) == (1, f"runs.{RUN}.data: line 2\n")


def test_a_trials_bad_data_is_named_by_the_runs_own_key(lab):
    result = zerolab("--here")
    assert result.exit_code == 1
    assert result.stderr.startswith(f"runs.{RUN}.data: ")


@pytest.mark.parametrize("arguments", [["--variants", "stage4"], ["--steps", "2"]])
def test_wrong_usage_starts_nothing(lab, arguments):
    assert (zerolab(*arguments).exit_code, lab.contracts) == (2, [])


@pytest.mark.parametrize("length", [1, 25, 38, MAX_NAME_LENGTH])
def test_a_trials_name_suits_kubernetes_and_no_run_can_have_it(length):
    names = {trial_name("a" * length, variant) for variant in VARIANTS}
    assert len(names) == len(VARIANTS)
    assert min(map(len, names)) > MAX_NAME_LENGTH
    for name in [*names, *(job_name(name, new_id()) for name in names)]:
        assert re.fullmatch(r"[a-z][a-z0-9-]{0,61}[a-z0-9]", name)
