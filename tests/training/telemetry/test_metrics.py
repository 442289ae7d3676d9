"""The lines of rank 0, and their events as the real TensorBoard reads them."""

import json
import math
import shutil
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from zerolab.training.telemetry import metrics as module
from zerolab.training.telemetry.metrics import Metrics, Step


def opened(folder, done):
    folder.mkdir(exist_ok=True)
    return Metrics(SimpleNamespace(submission=SimpleNamespace(folder=str(folder))), done)


def train(metrics, steps, base=10):
    for step in steps:
        metrics.step(Step(step, 9, base + step, 100, 0.5, 2e-5, 1.5, (60, 40), (0.4, 0.25)))
        if step % 2 == 0:
            metrics.evaluation(step, base + step + 0.5)


def lines(file):
    return [json.loads(line, parse_constant=pytest.fail) for line in file.read_text().splitlines()]


def losses(file):
    return [(line["step"], line["loss"]) for line in lines(file)]


def board(folder):
    return EventAccumulator(str(folder / "tensorboard"), tensor_size_guidance={"scalars": 0})


def curve(events, tag="loss/train"):
    return [(e.step, e.tensor_proto.float_val[0]) for e in events.Reload().Tensors(tag)]


def test_a_step_has_the_released_keys_and_reaches_tensorboard(tmp_path):
    metrics = opened(tmp_path, 0)
    train(metrics, [1, 2])
    metrics.close()
    first = lines(tmp_path / "metrics.jsonl")[0]
    assert first.pop("time") > 0
    assert first == {
        "step": 1,
        "total_steps": 9,
        "loss": 11,
        "tokens": 100,
        "seconds": 0.5,
        "tokens_per_s": 200,
        "learning_rate": 2e-5,
        "grad_norm": 1.5,
        "rank_tokens": [60, 40],
        "rank_seconds": [0.4, 0.25],
    }
    events = board(tmp_path)
    assert curve(events) == [(1, 11), (2, 12)]
    assert curve(events, "loss/held_out") == [(2, 12.5)]
    assert curve(events, "rank_seconds/1") == [(1, 0.25), (2, 0.25)]


def test_a_methods_metrics_reach_the_line_and_the_board(tmp_path):
    metrics = opened(tmp_path, 0)
    metrics.step(Step(1, 1, 2.0, 10, 1.0, metrics={"margin": 0.5, "lost": math.nan}))
    metrics.close()
    assert lines(tmp_path / "metrics.jsonl")[0]["metrics"] == {"margin": 0.5, "lost": None}
    assert curve(board(tmp_path), "metrics/margin") == [(1, 0.5)]


def test_what_is_not_a_number_leaves_valid_json(tmp_path):
    metrics = opened(tmp_path, 0)
    metrics.step(Step(1, 1, math.nan, 0, 0.0, grad_norm=math.inf))
    metrics.evaluation(1, math.inf)
    metrics.close()
    [line] = lines(tmp_path / "metrics.jsonl")
    assert (line["loss"], line["tokens_per_s"], "grad_norm" in line) == (None, 0, False)
    assert losses(tmp_path / "evaluation.jsonl") == [(1, None)]


def test_a_restart_forgets_later_steps_even_if_the_kill_cut_each_file(tmp_path):
    metrics = opened(tmp_path, 0)
    train(metrics, range(1, 7))
    metrics.close()
    for file in [*tmp_path.glob("*.jsonl"), *tmp_path.glob("tensorboard/*")]:
        file.write_bytes(file.read_bytes()[:-9])
    watching = board(tmp_path)
    assert len(curve(watching)) == 6

    metrics = opened(tmp_path, 3)
    assert curve(watching) == [(1, 11), (2, 12), (3, 13)]
    train(metrics, [4], base=20)
    metrics.close()
    steps, held_out = [(1, 11), (2, 12), (3, 13), (4, 24)], [(2, 12.5), (4, 24.5)]
    assert losses(tmp_path / "metrics.jsonl") == steps
    assert losses(tmp_path / "evaluation.jsonl") == held_out
    for events in watching, board(tmp_path):
        assert (curve(events), curve(events, "loss/held_out")) == (steps, held_out)
    assert not list(tmp_path.glob(".partial-*"))


@pytest.mark.parametrize("done", [0, 2])
def test_a_step_that_is_evaluated_again_has_one_loss(tmp_path, done):
    for loss in 1, 2:
        metrics = opened(tmp_path, done)
        metrics.evaluation(done, loss)
        metrics.close()
    assert losses(tmp_path / "evaluation.jsonl") == [(done, 2)]
    assert curve(board(tmp_path), "loss/held_out") == [(done, 2)]


def test_a_resumed_run_shows_the_whole_curve_at_its_own_times(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    metrics = opened(old, 0)
    train(metrics, range(1, 4))
    metrics.close()
    shutil.copytree(old, new, ignore=shutil.ignore_patterns("tensorboard"))
    metrics = opened(new, 2)
    train(metrics, [3], base=20)
    metrics.close()
    events = board(new)
    assert curve(events) == [(1, 11), (2, 12), (3, 23)]
    assert events.Tensors("loss/train")[0].wall_time == lines(old / "metrics.jsonl")[0]["time"]


def test_a_long_past_of_the_first_release_is_thinned_only_in_tensorboard(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_MOST_REPLAYED", 10)
    rest = {"total_steps": 99, "loss": 1.0, "tokens": 8, "seconds": 1.0, "tokens_per_s": 8.0}
    past = "".join(json.dumps({"step": step, **rest}) + "\n" for step in range(1, 51))
    (tmp_path / "metrics.jsonl").write_text(past)
    opened(tmp_path, 50).close()
    assert (tmp_path / "metrics.jsonl").read_text() == past
    assert [step for step, _ in curve(board(tmp_path))] == list(range(1, 51, 5))
