"""One lab for all of these tests: from the wheel, without torch, outside the checkout.

Files run in the order of their names, and test_teardown.py ends the lab.
"""

import shutil
import tempfile
from pathlib import Path

import pytest
import yaml
from installs import install_without_torch, portable_python
from lab_project import UP, Project
from labs import write_rows, write_tiny_model
from members import Member
from reference import SETTINGS


def write_project(project):
    project.zerolab("init", ".")
    write_tiny_model(project.folder / "tiny")
    write_rows(project.folder / "rows.jsonl")
    stack = yaml.safe_load(project.stack_file().read_text())
    users = {"ada": {}, "ben": {"storage": "1Gi", "high_priority": True}}
    stack["config"]["zerolab:lab"] |= {"users": users, "queue": {"time_limit": "2h"}}
    runs = stack["config"]["zerolab:lab"]["runs"]
    runs["demo"]["steps"] = 4
    tiny = {"model": "./tiny", "data": "/shared/data/rows.jsonl", "micro_batch": 2, **SETTINGS}
    runs["sharded"] = {**tiny, "zero": {"stage": 3}}
    runs["endless"] = {**tiny, "data": "rows.jsonl", "steps": 10**6, "checkpoint_steps": 50}
    runs["mortal"] = {**runs["endless"], "checkpoint_steps": 5, "zero": {"stage": 2}}
    # Only a pause saves its checkpoints, and a restart that counted would end it.
    runs["drained"] = {**runs["endless"], "checkpoint_steps": 10**6, "max_restarts": 0}
    runs["alone"] = {**runs["mortal"], "workers": 1}
    runs["starved"] = {**runs["alone"], "memory_per_worker": "2Gi", "check_memory": False}
    runs["starved"] |= {"model": "distilbert/distilgpt2", "max_restarts": 0}
    runs["broken"] = {**tiny, "data": "/shared/data/broken.jsonl", "workers": 1}
    runs["adapters"] = {**tiny, "lora": {"rank": 4}, "deepspeed_config": "mine.json"}
    zero = '{"stage": 3, "reduce_bucket_size": "auto"}'
    (project.folder / "mine.json").write_text(f'{{"zero_optimization": {zero}}} // mine')
    project.stack_file().write_text(yaml.safe_dump(stack))


@pytest.fixture(scope="session")
def lab():
    work = Path(tempfile.mkdtemp(prefix="zerolab-test-"))
    project = Project(work / "my lab, v1", install_without_torch(work, portable_python()))
    write_project(project)
    try:
        project.zerolab("sandbox", "up")
        project.pulumi("stack", "init")
        project.pulumi(
            "config", "set", "--secret", "zerolab:hf_token", project.secrets["hub token"]
        )
        # So every test also shows that an up which was killed, power and all, is completed.
        project.kill_up_during_kubeadm_init()
        project.zerolab("sandbox", "down")
        project.zerolab("sandbox", "up")
        project.pulumi(*UP)
        yield project
    finally:
        project.zerolab("sandbox", "down", "--delete")
        shutil.rmtree(work)


@pytest.fixture(scope="session")
def ada(lab):
    return Member(lab, "ada")


@pytest.fixture(scope="session")
def ben(lab):
    return Member(lab, "ben")
