"""A sweep is planned as a run for each combination, and its problems are the file's."""

import pytest
from labs import example, plan_of, problems_of

from zerolab.plan.published import config_maps
from zerolab.report.comparable import why_losses_differ

RUN = "optimization-run"


@pytest.mark.parametrize("ranks", [{"lora.rank": [8, 32]}, {"lora": {"rank": [8, 32]}}])
def test_each_combination_is_planned_and_published(tmp_path, ranks):
    lab = example(lora={"dropout": 0.1}, sweep={"learning_rate": ["1e-4", 0.0002], **ranks})
    plan = plan_of(tmp_path, lab)
    found = [
        (run.contract.ds_config["optimizer"]["params"]["lr"], run.training.lora.rank)
        for run in plan.runs.values()
    ]
    assert found == [(1e-4, 8), (1e-4, 32), (2e-4, 8), (2e-4, 32)]
    assert list(plan.runs) == [f"{RUN}-{number}" for number in range(1, 5)]
    last = plan.runs[f"{RUN}-4"].contract.run
    assert (last.sweep.of, str(last.sweep)) == (RUN, "learning_rate: 0.0002, lora.rank: 32")
    assert last.lora.dropout == 0.1 and f"run-{RUN}-4" in config_maps(plan)


@pytest.mark.parametrize(
    ("keys", "path", "words"),
    [
        ({"sweep": {"seed": [1, -1]}}, "sweep.seed", "-1 is too small"),
        ({"sweep": {"lr": [0.1, 0.2]}}, "sweep.lr", "did you mean learning_rate?"),
        ({"sweep": {"lora.rnk": [1, 2]}}, "sweep.lora.rnk", "did you mean rank?"),
        ({"sweep": {"seed": 3}}, "sweep", "has no list of values for seed"),
        ({"sweep": [1, 2]}, "sweep", "write it like"),
        ({"sweep": {"seed": [1, 1]}}, "sweep", "twice"),
        ({"sweep": {"seed": list(range(65))}}, "sweep", "has 65 combinations"),
        ({"sweep": {"seed": [1, 2]}, "decay": "soon"}, "decay", "not one of its values"),
        ({"sweep": {"seed": [1, 2]}, "beta": 0.2}, "beta", ": is for learning"),
        ({"sweep": {"global_batch": [8, 10]}}, "global_batch", "with global_batch: 10: 10 does"),
    ],
)
def test_a_problem_is_reported_once_where_it_is_written(tmp_path, keys, path, words):
    [problem] = problems_of(tmp_path, example(**keys))
    assert problem.path == f"runs.{RUN}.{path}" and words in str(problem) and problem.line


def test_a_combination_may_not_take_another_runs_name(tmp_path):
    lab = example()
    lab["runs"] = {"a": lab["runs"][RUN] | {"sweep": {"seed": [1, 2]}}, "a-2": lab["runs"][RUN]}
    [problem] = problems_of(tmp_path, lab)
    assert (problem.path, problem.message) == (
        "runs.a.sweep",
        "makes a run a-2, and there is one already",
    )


@pytest.mark.parametrize(
    ("sweep", "unlike"),
    [
        ({"learning_rate": [0.1, 0.2], "lora.rank": [4, 8]}, ""),
        ({"learning_rate": [0.1, 0.2], "beta": [0.05, 0.5]}, "beta."),
        ({"seed": [1, 2]}, "seed."),
    ],
)
def test_losses_compare_only_if_they_measure_the_same(tmp_path, sweep, unlike):
    lab = example(method="dpo", data="pairs.jsonl", eval_fraction=0.1, sweep=sweep)
    runs = [run.training for run in plan_of(tmp_path, lab).runs.values()]
    assert why_losses_differ(runs).rpartition(": ")[2] == unlike
