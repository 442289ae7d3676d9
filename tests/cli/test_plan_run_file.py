"""`zerolab plan run.yaml`, for this computer or for cards that are only named."""

import json
import os
import re

import pytest
import yaml
from sized_labs import MODELS
from typer.testing import CliRunner

from zerolab import computer
from zerolab.cli.main import app

GIB = 2**30
RTX_4090 = "0, GPU-aa11, NVIDIA GeForce RTX 4090, 24564, 24210, 8.9"
T4 = "1, GPU-bb22, Tesla T4, 15360, 14913, 7.5"
LAPTOP = "0, GPU-cc33, NVIDIA GeForce RTX 4090 Laptop GPU, 16376, 12288, 8.9"
V100 = "0, GPU-dd44, Tesla V100-PCIE-32GB, 32768, 32500, 7.0"


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """Gives this computer a memory limit, and an `nvidia-smi` that prints those lines."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(computer, "_MEMORY_LIMITS", [tmp_path / "memory.max"])

    def machine(*lines, memory="max", status=0):
        (tmp_path / "memory.max").write_text(f"{memory}\n")
        printing = "".join(f"echo '{line}'\n" for line in lines)
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{printing}exit {status}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return machine


def zerolab(*options, size="0.1b", **keys):
    with open("model.json", "w") as model, open("run.yaml", "w") as run:
        json.dump(MODELS[size], model)
        yaml.safe_dump({"model": "model.json", "data": "/shared/a.txt", **keys}, run)
    return CliRunner().invoke(app, ["plan", "run.yaml", *options], catch_exceptions=False)


def plan(*options, **keys):
    return json.loads(zerolab(*options, "--json", **keys).stdout)


def test_without_a_gpu_it_is_one_process_in_this_computers_memory(machine):
    machine(memory=9 * GIB)
    report = plan(sequence_length=128)
    run, node = report["runs"]["run"], report["nodes"]["computer"]
    assert (run["workers"], run["precision"], run["pods"]) == (1, "fp32", None)
    assert (node["cores"], node["memory_bytes"]) == (len(os.sched_getaffinity(0)), 9 * GIB)
    assert run["memory_checked"] and run["memory"]["ram"]["room_bytes"] == 6 * GIB


def test_a_refusal_names_the_ram_that_would_do_and_no_key_of_a_lab(machine):
    machine(memory=7 * GIB)
    result = zerolab(size="1b")
    assert result.exit_code == 1
    assert not re.search(r"nodes|quota|runs\.|enabled", result.stderr)
    needed = int(re.search(r"^ +(?:or )?use a computer with (\d+)Gi", result.stderr, re.M)[1])
    assert plan("--memory", f"{needed}Gi", size="1b")["ok"]
    assert not plan("--memory", f"{needed - 1}Gi", size="1b")["ok"]


@pytest.mark.parametrize(
    ("cards", "visible", "workers", "precision", "card_gib"),
    [
        ([RTX_4090], None, 1, "bf16", 23.5),
        ([RTX_4090, T4], None, 2, "fp16", 14.6),
        ([RTX_4090, T4], "0", 1, "bf16", 23.5),
        ([RTX_4090, T4], "GPU-bb", 1, "fp16", 14.6),
        ([LAPTOP], None, 1, "bf16", 12.0),
    ],
)
def test_it_is_planned_for_the_free_memory_of_the_visible_cards(
    machine, monkeypatch, cards, visible, workers, precision, card_gib
):
    machine(*cards)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    run = plan("--memory", "64Gi")["runs"]["run"]
    assert (run["workers"], run["precision"]) == (workers, precision)
    assert round(run["memory"]["gpu"]["room_bytes"] / GIB, 1) == card_gib


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [(V100, 0, "needs Turing"), ("Failed to initialize NVML", 18, "failed: Failed to initialize")],
)
def test_a_gpu_that_cannot_be_used_is_named(machine, line, status, words):
    machine(line, status=status)
    report = plan("--memory", "64Gi")
    assert report["runs"]["run"]["precision"] == "fp32"
    assert words in report["notes"][0]


def test_cards_that_one_thinks_of_buying():
    run = plan("--gpu", "4090", "--gpus", "2", size="8b", lora=True)["runs"]["run"]
    assert (run["workers"], run["precision"], run["fits"]) == (2, "bf16", True)
    assert run["memory"]["gpu"]["room_bytes"] == 23.5 * GIB
    [problem] = plan("--gpu", "4090", workers=2)["problems"]
    assert problem["path"] == "workers" and problem["message"].endswith("the computer has 1")


def test_a_file_that_was_written_for_a_lab_is_planned_here_too():
    report = plan("--gpu", "h100", nodes=["gpu-1"], memory_per_worker="1Gi", time_limit="2h")
    assert report["ok"]
    assert "Only a lab uses nodes, memory_per_worker, time_limit." in report["notes"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--gpus", "2"], "--gpus needs --gpu"),
        (["--gpu", "a100"], "a100-40gb or a100-80gb"),
        (["--gpu", "v100-32gb"], "Turing"),
        (["--memory", "64"], "64Gi"),
    ],
)
def test_wrong_options_are_named(options, words):
    result = zerolab(*options)
    assert (result.exit_code, words in result.stderr) == (2, True), result.stderr
