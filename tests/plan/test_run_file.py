"""A member's run file, against what the stack publishes."""

import shutil

import pytest
import yaml
from labs import ROOT, TINYLLAMA, edited, example, plan_of, problems_of

from zerolab.errors import UsageError, ZerolabError
from zerolab.lab.problems import InvalidLabError
from zerolab.lab.run_file import RunFile
from zerolab.plan import published
from zerolab.plan.run_file import Limits, load_run

RUN = {"model": TINYLLAMA, "data": "/shared/data/train.jsonl", "global_batch": 64}
SHARED = {"users": {"ada": {"gpus": 2}, "ben": None}, "queue": {"time_limit": "1d"}}


def limits_text(folder, lab):
    return published.config_maps(plan_of(folder, lab))[published.LIMITS_MAP][published.LIMITS_FILE]


@pytest.fixture
def load(tmp_path):
    def load(content, user="ben", name="mine.yaml", lab=None, **options):
        limits = Limits.parse(limits_text(tmp_path, lab or example() | SHARED))
        text = content if isinstance(content, str) else yaml.safe_dump(content)
        (file := tmp_path / name).write_text(text)
        shutil.copy(ROOT / "stacks/four-gpus.lock.json", file.with_suffix(".lock.json"))
        return load_run(RunFile("lab", file, tmp_path), limits, user, options)[0][0]

    return load


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"nodes.gpu-1.memory": "50000Mi", "nodes.gpu-2.gpus.memory": "12GB", "quota.cpu": "7500m"},
        {"network.link_gbps": 100, "nvidia.p2p": True, "storage.size": "2Ti"},
        {"nodes.gpu-1.scratch": "1Ti", "nodes.gpu-2.scratch": "1Ti", "queue": False},
    ],
)
def test_it_gets_the_plan_that_it_would_have_in_the_lab_file(tmp_path, load, changes):
    lab = edited({**example(), "runs": {"mine": RUN}}, changes)
    assert load(RUN, lab=lab).contract == plan_of(tmp_path, lab).runs["mine"].contract


def test_what_is_published_says_nothing_of_how_machines_are_reached(tmp_path):
    lab = edited(example(), {"network.jump_host": "me@gate.example.org"})
    text = limits_text(tmp_path, lab)
    assert "gate.example.org" not in text and "local-lvm" not in text


def test_a_members_limit_is_the_default_and_the_most(load):
    assert [load(RUN, user).batch.workers for user in ("ada", "ben", "admin")] == [2, 4, 4]
    with pytest.raises(InvalidLabError, match=r"workers \(line 4\): .* your limit is 2"):
        load({**RUN, "workers": 4}, "ada")


def test_the_labs_time_limit_is_the_default_and_the_most(load):
    assert load(RUN).contract.run.time_limit_s == 86400
    assert load({**RUN, "time_limit": "1h 30 min"}).contract.run.time_limit_s == 5400
    for written, words in ("25h", "more than the lab's 1d"), (12, "no unit"), ("1:30", "90m"):
        with pytest.raises(InvalidLabError, match=words):
            load({**RUN, "time_limit": written})


def test_every_problem_has_its_own_key_and_line(load):
    with pytest.raises(InvalidLabError) as caught:
        load("name: My $(run)\nscript: a.py\nlr: 0.1\nseed: 1\nseed: 2\n")
    found = [(p.path, p.line) for p in caught.value.problems]
    assert found == [("name", 1), ("lr", 3), ("seed", 5)]
    assert caught.value.problems[0].fix == "write name: my-run"


def test_the_name_is_the_files_unless_it_is_given(load):
    assert load(RUN).contract.run.name == "mine"
    assert load({**RUN, "name": "other"}, name="My run.yaml").contract.run.name == "other"
    assert load(RUN, name="Llama_v1.2 final.yaml").contract.run.name == "llama-v1-2-final"


@pytest.mark.parametrize("text", ["", "- a", "runs: {a: {}}", "config: {}"])
def test_a_file_that_is_not_one_run_is_refused(load, text):
    with pytest.raises(UsageError, match="left margin"):
        load(text)


@pytest.mark.parametrize(
    "written",
    ["[--lr, 1e-4, 1.10, true, 'a b', $(c)]", "--lr 1e-4 1.10 true 'a b' $(c)"],
)
def test_arguments_stay_as_they_were_typed(load, written):
    script = load(f"script: a.py\nargs: {written}\n").contract.run.code
    assert script.args == ("--lr", "1e-4", "1.10", "true", "a b", "$(c)")


@pytest.mark.parametrize(
    ("run", "path"),
    [
        ({"script": "a.py --steps 3"}, "script"),
        ({"script": "a.py", "pip": ["--index-url=x"]}, "pip.0"),
        ({"script": "a.py", "args": "'a"}, "args"),
        ({**RUN, "pip": "einops"}, "pip"),
        ({"data": "a.txt"}, "model"),
        ({**RUN, "enabled": False}, "enabled"),
        ({**RUN, "priority": "urgent"}, "priority"),
    ],
)
def test_a_bad_key_is_named(load, run, path):
    with pytest.raises(InvalidLabError) as caught:
        load(run)
    assert [problem.path for problem in caught.value.problems] == [path]


def test_a_lab_of_another_release_is_refused(tmp_path):
    with pytest.raises(ZerolabError, match="another release"):
        Limits.parse(limits_text(tmp_path, example()).replace("training-code-", "training-code-0"))


@pytest.mark.parametrize("users", [["ada", "ben"], "ada, ben", {"ada": None, "ben": {}}])
def test_users_may_be_names_alone(tmp_path, users):
    lab = plan_of(tmp_path, {**example(), "users": users, "queue": {"gpus_per_member": 1}}).lab
    assert [lab.gpu_limit(name) for name in ("ada", "ben", "admin")] == [1, 1, None]


@pytest.mark.parametrize(
    ("keys", "path"),
    [
        ({"users": ["Ada Lovelace"]}, "users.Ada Lovelace"),
        ({"users": ["admin"]}, "users.admin"),
        ({"users": [f"student-{number}" for number in range(400)]}, "users"),
        ({"users": [{"name": "ada"}]}, "users"),
        ({"users": {"ada": {"gpus": 5}}}, "users.ada.gpus"),
        ({"users": {"ada": {"gpu": 1}}}, "users.ada.gpu"),
        ({"users": ["ada"], "queue": False}, "users"),
        ({"queue": {"gpus_per_member": 5}}, "queue.gpus_per_member"),
    ],
)
def test_bad_members_are_named(tmp_path, keys, path):
    assert [problem.path for problem in problems_of(tmp_path, example() | keys)] == [path]


def test_a_low_run_may_ask_for_more_than_its_members_limit_and_takes_no_more_unasked(load):
    low = {**RUN, "priority": "low"}
    assert load(low, "ada").batch.workers == 2
    assert load({**low, "workers": 4}, "ada").batch.workers == 4
