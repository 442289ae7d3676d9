import json
import statistics

import pytest
from labs import ROOT
from memory_data import LLAMA_7B, rows_of
from typer.testing import CliRunner

from zerolab.cli.main import app

MEASURED = ROOT / "benchmarks/gpu-memory"
SMALL = "--gpus 4 --stage 2 --micro-batch 1 --sequence-length 512"


def estimate(model, options):
    arguments = ["estimate", "--model", str(model), *options.split()]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


@pytest.fixture
def model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_7B))
    return tmp_path


def report_for(row):
    keys = ("gpus", "stage", "offload", "micro_batch", "sequence_length", "accumulation")
    options = [f"--{key} {row[key]}" for key in (*keys, "lora_rank", "bucket_size") if row[key]]
    options += [f"--{key}" for key in ("checkpointing", "fused_loss") if row[key] == "1"]
    model = MEASURED / f"models/{row['model']}.json"
    return json.loads(
        estimate(model, " ".join(options).replace("_", "-") + " --loop transformers --json").stdout
    )


@pytest.mark.parametrize("file", ["measured.csv", "zero3-lora.csv"])
def test_measured_runs_are_predicted_and_never_need_more_than_is_required(file):
    errors = []
    for row in rows_of(MEASURED / file):
        report = report_for(row)
        gpu, host = float(row["gpu_allocated_gib"]), float(row["host_gib_per_rank"])
        errors.append(abs(report["gpu_allocated_gib"] / gpu - 1))
        assert report["parameters"] == int(row["parameters"])
        assert report["gpu_required_gib"] >= gpu + 1.3, row  # what lay outside the allocator
        assert report["host_required_gib_per_rank"] >= host, row
        if row["offload"] != "none":
            assert report["host_gib_per_rank"] == pytest.approx(host, rel=0.25), row
    assert statistics.median(errors) <= 0.03
    assert max(errors) <= 0.15


def test_the_terms_add_up_and_no_card_means_no_verdict(model):
    result = estimate(model, f"{SMALL} --json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["fits"], report["parameters"]) == (0, None, 6_738_415_616)
    total = sum(report["gpu_terms_gib"].values())
    assert total == pytest.approx(report["gpu_allocated_gib"], abs=0.05)
    total += sum(report["gpu_overhead_gib"].values())
    assert total == pytest.approx(report["gpu_required_gib"], abs=0.05)


@pytest.mark.parametrize(
    ("options", "code", "words"),
    [
        ("--gpu 3090", 1, "does not fit rtx-3090"),
        ("--gpu 3090 --lora-rank 16", 0, "fits rtx-3090"),
        ("--gpu-memory 96GB", 0, "fits the card"),
        ("--gpu 3090 --gpu-memory 96Gi", 0, "fits the card"),
        ("--gpu v100-32gb --lora-rank 16", 0, "fp16"),
    ],
)
def test_a_card_decides_the_exit_code_and_the_bar_shows_what_spills(model, options, code, words):
    result = estimate(model, f"{SMALL} {options}")
    assert (result.exit_code, "█" in result.stdout, "▒" in result.stdout) == (
        code,
        True,
        bool(code),
    )
    assert words in result.stdout
    assert json.loads(estimate(model, f"{SMALL} {options} --json").stdout)["fits"] == (not code)


def test_every_wrong_option_is_named_at_once(model):
    wrong = "--gpus 0 --offload all --bucket-size 0.5 --gpu 3099 --gpu-memory 24 --precision int8"
    result = estimate(model, f"{SMALL} {wrong} --json")
    problems = {problem["path"]: problem for problem in json.loads(result.stdout)["problems"]}
    assert result.exit_code == 2
    assert problems.keys() == set(wrong.split()[::2])
    assert "--stage 3" in problems["--offload"]["fix"]
    assert "--gpu-memory" in problems["--gpu"]["fix"]


def test_an_unreadable_model_exits_2_one_that_cannot_be_known_3_and_one_that_is_refused_1(tmp_path):
    assert estimate(tmp_path / "absent.json", SMALL).exit_code == 2
    assert estimate("acme/offline", SMALL).exit_code == 3
    (tmp_path / "m.json").write_text(json.dumps(LLAMA_7B | {"quantization_config": {"bits": 4}}))
    result = estimate(tmp_path / "m.json", SMALL)
    assert (result.exit_code, "quantised" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("card", "gpus", "keys"),
    [
        ("4090", 1, "lora: true\nsequence_length: 2048"),
        ("t4", 4, "lora: true\nzero: {stage: 3}"),
        ("h100", 2, "zero: {offload: optimizer}\nmicro_batch: 4"),
    ],
)
def test_it_gives_the_answer_of_the_plan(model, card, gpus, keys):
    (file := model / "run.yaml").write_text(
        f"model: config.json\ndata: d.txt\ngradient_checkpointing: true\n{keys}"
    )
    arguments = f"plan {file} --gpu {card} --gpus {gpus} --memory 1Ti --json"
    run = json.loads(CliRunner().invoke(app, arguments.split()).stdout)["runs"]["run"]
    same = ("stage", "offload", "micro_batch", "sequence_length", "accumulation")
    options = " ".join(f"--{key.replace('_', '-')} {run[key]}" for key in same)
    options += f" --gpu {card} --gpus {gpus} --checkpointing --json"
    report = json.loads(estimate(model, options + " --lora-rank 16" * bool(run["lora"])).stdout)
    assert report["gpu_required_gib"] == round(run["memory"]["gpu"]["needed_bytes"] / 2**30, 2)
