"""Data sets by name, through `datasets`, from a stand-in for the hub."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    work, script = tmp_path_factory.mktemp("hub"), Path(__file__).with_name("hub_cases.py")
    env = {
        k: v for k, v in os.environ.items() if not k.startswith("HF_") and "proxy" not in k.lower()
    }
    env["PYTHONPATH"] = os.pathsep.join(map(str, script.parents[1:3]))
    subprocess.run([sys.executable, script], cwd=work, env=env, check=True)
    return work


@pytest.fixture(scope="module")
def seen(work):
    return json.loads((work / "seen.json").read_text())


@pytest.mark.parametrize(
    ("case", "trained", "held_out"),
    [
        ("whole", "abc", "t"),
        ("subset", "é", ""),
        ("sliced", "ab", "c"),
        ("mapped", ["words"], ""),
        ("listed", "até", ""),
    ],
)
def test_a_subset_and_a_split_choose_the_rows(seen, case, trained, held_out):
    assert seen[case].get("trained") == [f"<s>«{text}</s>»" for text in trained], seen[case]
    assert seen[case]["held_out"] == [f"<s>«{text}</s>»" for text in held_out]


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("no-subset", ["'en', 'fr'", "set data_subset"]),
        ("wrong-subset", ["'en', 'fr'", "set data_subset"]),
        ("wrong-split", ["has no split dev, only train, test"]),
        ("wrong-name", ["the hub has no data set lab/nothing", "HF_TOKEN"]),
        ("wrong-revision", ["no such revision"]),
        ("wrong-columns", ["row 1, has the keys ['body']"]),
        ("unreachable", ["could not read lab/chats from the hub", "to_parquet"]),
    ],
)
def test_a_failure_has_a_way_out(seen, case, words):
    assert all(word in seen[case]["error"] for word in words), seen[case]


def test_a_new_run_takes_the_newest_commit_and_a_resumed_one_needs_no_hub(seen):
    assert "«old<|eot|>»" in seen["first"]["trained"][0]
    assert "«new<|eot|>»" in seen["moved"]["trained"][0]
    assert seen["resumed"]["trained"] == seen["pinned"]["trained"] == seen["first"]["trained"]


def test_nothing_else_is_asked_and_nothing_else_is_kept(seen, work):
    assert seen["outside"] == []
    assert seen["file"] == {"trained": ["<s>«a</s>»"], "held_out": [], "requests": 0}
    assert list(work.glob("home/**/*")) == []
    assert {file.name for file in work.glob("cache/*/*")} == {
        "tokens",
        "offsets",
        "keys",
        "summary.json",
    }
