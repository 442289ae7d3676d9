"""SmolLM2 from a run file to Ollama: a sweep, the best checkpoint, DPO on it, `eval` and MLflow."""

import json
import os
import subprocess
from pathlib import Path

import httpx
import peers
import pytest
import torch
import yaml
from data_files import as_lines
from reference import losses_in
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
THINGS = [
    "oven",
    "laser",
    "pump",
    "scale",
    "camera",
    "printer",
    "freezer",
    "router",
    "drill",
    "lamp",
    "fan",
    "clock",
]
ASKED = ("Where is the {}?", "I need the {}.", "Find the {} for me.", "Have you seen the {}?")
COMMON = {"eval_fraction": 0.15, "global_batch": 8, "sequence_length": 96}
OTHER_PROMPTS = [
    *("What is the capital of France?", "Name three colours.", "Write one line about rain."),
    *("What is 12 + 30?", "Say hello in Spanish.", "Who wrote Hamlet?", "Is ice cold?"),
    *("Translate 'good night' to German.", "Give me a synonym for big.", "What is a GPU?"),
]


def pairs():
    for thing in THINGS:
        for asked in ASKED:
            good, bad = f"The {thing} is in the north lab.", f"I do not know about the {thing}."
            yield {"prompt": asked.format(thing), "chosen": good, "rejected": bad}


def zerolab(folder, *arguments, **variables):
    command = ["zerolab", *arguments, "--here", "--json"]
    env = os.environ | variables
    ended = subprocess.run(command, cwd=folder, env=env, stdout=subprocess.PIPE, check=False)
    assert not ended.returncode, ended.stdout
    return json.loads(ended.stdout)


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    with peers.serving_mlflow(tmp_path_factory.mktemp("mlflow")) as address:
        yield address


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with peers.serving_ollama(tmp_path_factory.mktemp("ollama")) as address:
        yield address


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    (folder / "pairs.jsonl").write_text(as_lines(pairs()))
    return folder


@pytest.fixture(scope="module")
def swept(folder):
    from zerolab.training.contract.records import ModelSource
    from zerolab.training.model.download import download

    base = download(ModelSource(name=MODEL, kind="hub"))
    run = {"model": str(base), "data": "pairs.jsonl", "columns": {"completion": "chosen"}}
    run |= {"lora": {"rank": 8}, "steps": 10, "eval_steps": 2, "keep_best": True, **COMMON}
    (folder / "sft.yaml").write_text(
        yaml.safe_dump(run | {"sweep": {"learning_rate": [2e-5, 2e-3]}})
    )
    return zerolab(folder, "train", "sft.yaml")


@pytest.fixture(scope="module")
def preferred(folder, swept, mlflow):
    best = zerolab(folder, "export", swept["best"])["model_path"]
    run = {"model": best, "data": "pairs.jsonl", "method": "dpo", "steps": 4, "eval_steps": 4}
    run |= {"lora": {"rank": 8}, "learning_rate": 1e-4, "report_to": ["mlflow", "wandb"], **COMMON}
    (folder / "dpo.yaml").write_text(yaml.safe_dump(run))
    return zerolab(folder, "train", "dpo.yaml", MLFLOW_TRACKING_URI=mlflow, WANDB_MODE="offline")


def test_the_sweeps_best_run_answers_better_than_its_base(folder, swept):
    scores = zerolab(folder, "eval", swept["best"])
    print(scores["base"], scores["tuned"], *scores["samples"][:2], sep="\n")
    assert swept["best"] == "sft-2"
    assert scores["tuned"]["loss"] == pytest.approx(swept["runs"][1]["held_out_loss"], abs=1e-3)
    assert scores["base"]["exact_match"] == 0 and scores["tuned"]["exact_match"] > 0.5


def test_dpo_on_top_of_it_widens_the_margin_and_lm_eval_scores_a_task(folder, preferred):
    assert preferred["metrics"]["margin"] > 0 and preferred["metrics"]["accuracy"] == 1
    (tasks := folder / "tasks").mkdir()
    (tasks / "rows.jsonl").write_text(as_lines(list(pairs())[:4]))
    task = {"task": "lab", "dataset_path": "json", "dataset_kwargs": {"data_files": "rows.jsonl"}}
    task |= {"output_type": "multiple_choice", "test_split": "train", "doc_to_text": "prompt"}
    task |= {"doc_to_choice": "{{[chosen, rejected]}}", "doc_to_target": 0}
    (tasks / "lab.yaml").write_text(yaml.safe_dump(task))
    options = "--tasks", "lab", "--task-folder", "tasks", "--rows", "2"
    scores = zerolab(folder, "eval", "dpo.yaml", *options, **peers.lm_eval())
    print(scores["base"], scores["tuned"], scores["tasks"], sep="\n")
    assert scores["tuned"]["prefers_chosen"] == 1
    assert scores["tasks"]["lab"].keys() == {"base", "tuned"}
    assert scores["tasks"]["lab"]["tuned"]["acc"] == 1


def test_mlflow_shows_the_run_and_wandb_has_recorded_it(preferred, mlflow):
    api = f"{mlflow}/api/2.0/mlflow"
    found = httpx.get(f"{api}/experiments/get-by-name?experiment_name=zerolab").json()
    asked = {"experiment_ids": [found["experiment"]["experiment_id"]]}
    [run] = httpx.post(f"{api}/runs/search", json=asked).json()["runs"]
    assert (run["info"]["status"], run["info"]["run_name"]) == (
        "FINISHED",
        f"dpo {preferred['submission']}",
    )
    assert {"key": "method", "value": "dpo"} in run["data"]["params"]
    assert {"loss/held_out", "metrics/margin"} <= {each["key"] for each in run["data"]["metrics"]}
    history = httpx.get(
        f"{api}/metrics/get-history?run_id={run['info']['run_id']}&metric_key=loss/train"
    )
    assert [point["value"] for point in history.json()["metrics"]] == losses_in(
        preferred["metrics_path"]
    )
    [recorded] = Path(preferred["log_path"]).parent.glob("trackers/wandb/offline-*/*.wandb")
    assert b"metrics/margin" in recorded.read_bytes()


def same_answers(ollama, name, exported, hf_folder, conversations, most):
    command = [peers.ollama(), "create", name, "-f", Path(exported, "Modelfile")]
    subprocess.run(
        command, env=os.environ | {"OLLAMA_HOST": ollama}, check=True, capture_output=True
    )
    model = AutoModelForCausalLM.from_pretrained(hf_folder)
    tokenizer = AutoTokenizer.from_pretrained(hf_folder)
    for messages in conversations:
        ids = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        count = ids["input_ids"].shape[1]
        tokens = model.generate(**ids, max_new_tokens=most, do_sample=False)[0, count:]
        asked = {"model": name, "messages": messages, "stream": False}
        asked["options"] = {"temperature": 0, "num_predict": most}
        said = httpx.post(f"{ollama}/api/chat", json=asked, timeout=300).json()
        expected = tokenizer.decode(tokens, skip_special_tokens=True)
        print(count, said["prompt_eval_count"], repr(expected), repr(said["message"]["content"]))
        yield said["message"]["content"].strip() == expected.strip()


def user(content):
    return {"role": "user", "content": content}


def test_ollama_gives_the_greedy_answers_of_transformers(folder, preferred, ollama):
    exported = zerolab(folder, "export", "dpo.yaml", "--format", "ollama")["model_path"]
    conversations = [[user(prompt)] for prompt in OTHER_PROMPTS]
    conversations += [[user(pair["prompt"])] for pair in list(pairs())[::6]]
    conversations += [
        [{"role": "system", "content": "You are terse."}, user("Where is the oven?")],
        [user("Hello"), {"role": "assistant", "content": "Hi."}, user("I need the lamp.")],
    ]
    same = list(same_answers(ollama, "tuned", exported, preferred["model_path"], conversations, 24))
    print(f"{sum(same)} of {len(same)} are the same")
    assert len(same) == 20 and sum(same) >= 18


LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_type": "llama3"}


@pytest.mark.parametrize(
    ("family", "rope"),
    [
        ("qwen2", {"rope_type": "default"}),
        ("llama", LLAMA_3 | {"original_max_position_embeddings": 16}),
        ("llama", {"rope_type": "linear", "factor": 4.0}),
    ],
)
def test_the_other_kinds_convert_too(tmp_path, ollama, family, rope):
    """With random weights, large enough for the answers to depend on the positions."""
    from zerolab.publish.ollama import files_for

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": len(tokenizer)}
    rope = rope | {"rope_theta": 50.0}
    config = AutoConfig.for_model(
        family, rope_parameters=rope, initializer_range=0.15, eos_token_id=2, **sizes
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    for place in "hf", "ollama":
        model.save_pretrained(tmp_path / place)
        tokenizer.save_pretrained(tmp_path / place)
    for name, text in files_for(lambda name: (tmp_path / "hf" / name).read_bytes(), 512).items():
        (tmp_path / "ollama" / name).write_text(text)
    conversations = [[user(f"where is the {thing}")] for thing in THINGS[:10]]
    name = f"{family}-{rope['rope_type']}"
    assert (
        sum(same_answers(ollama, name, tmp_path / "ollama", tmp_path / "hf", conversations, 2)) >= 8
    )
