"""A base model without a template is tuned on chat, on two ranks, and then stops by itself."""

import json

import peft
import pytest
import torch
import transformers
from data_files import as_lines, chat, write_tokenizer
from labs import plan_of
from reference import losses_in
from served import in_this_process

from zerolab.training.contract.records import Submission
from zerolab.training.contract.vocabulary import Vocabulary

CHATML = {"chat_template": "chatml", "special_tokens": ["<note>"]}
LORA = {"lora": {"rank": 4}}
SHORT = {"steps": 4}
RUNS = {
    "full": {"model": "./untied", "zero": {"stage": 3}, **CHATML},
    "lora": {"model": "./untied", "zero": {"stage": 2}, **CHATML, **LORA},
    "lora-3": {"model": "./untied", "zero": {"stage": 3}, **CHATML, **LORA, **SHORT},
    "tied": {"model": "./tied", "zero": {"stage": 1}, **CHATML, **LORA, **SHORT},
    "tied-3": {"model": "./tied", "zero": {"stage": 3}, **CHATML, **LORA, **SHORT},
    "trained-rows": {"model": "./instruct", **LORA, **SHORT},
    "zero-row": {"model": "./zero-row", "zero": {"stage": 3}, **LORA, **SHORT},
    "other-stop": {"model": "./other-stop", **LORA, **SHORT},
}
ROWS = [chat(f"<note>{letter}", "ok") for letter in "abcdefgh"]
END_OF_TURN, USER, ASSISTANT = 258, 259, 260


def write_model(folder, tied=False, stops=257, zero_row=None, **tokenizer):
    size = len(write_tokenizer(folder, **tokenizer))
    config = transformers.LlamaConfig(
        vocab_size=size, hidden_size=32, intermediate_size=64, num_hidden_layers=1,
        num_attention_heads=4, tie_word_embeddings=tied, bos_token_id=256, eos_token_id=stops,
        initializer_range=0.2,
    )  # fmt: skip
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    if zero_row:
        model.model.embed_tokens.weight.data[zero_row] = 0
    model.save_pretrained(folder)


@pytest.fixture(scope="module")
def work(tmp_path_factory, two_ranks):
    work = tmp_path_factory.mktemp("vocabulary")
    write_model(work / "untied", template=None)
    write_model(work / "tied", tied=True, template=None)
    write_model(work / "instruct", stops=[END_OF_TURN])
    write_model(work / "zero-row", stops=[END_OF_TURN], zero_row=USER)
    write_model(work / "other-stop")
    (work / "rows.jsonl").write_text(as_lines(ROWS))
    usual = {"data": "rows.jsonl", "workers": 2, "global_batch": 8, "sequence_length": 64}
    usual |= {"steps": 30, "learning_rate": 0.02, "eval_fraction": 0.2}
    usual |= {"warmup_steps": 0, "decay": "constant"}
    runs = {name: usual | keys for name, keys in RUNS.items()}
    for name, run in plan_of(work, {"kubeconfig": "k", "runs": runs}).runs.items():
        paths = {
            "data_path": str(work / "rows.jsonl"),
            "model_path": str(work / RUNS[name]["model"]),
        }
        submission = Submission(id=name, folder=str(work / f"run-{name}"), **paths)
        run.contract.with_run(submission=submission).write(work / f"run-{name}/contract")
    two_ranks(work, [work / f"run-{name}/contract" for name in RUNS])
    return work


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values()), report
    return model, transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("name", ["full", "lora"])
def test_the_export_ends_its_answer_in_plain_transformers(work, name):
    model, tokenizer = load(work / f"run-{name}/model")
    asked = tokenizer.apply_chat_template(
        ROWS[0]["messages"][:1], add_generation_prompt=True, return_tensors="pt"
    )
    [tokens] = model.generate(**asked, max_new_tokens=9, do_sample=False, pad_token_id=0)
    assert tokenizer.convert_ids_to_tokens(tokens[-4:]) == ["Ċ", "o", "k", "<|im_end|>"]
    assert len(tokenizer.tokenize("<note>")) == 1


def test_the_server_stops_an_adapter_that_has_new_tokens(work):
    with in_this_process(work / "untied", adapter_path=str(work / "run-lora/adapter")) as server:
        [choice] = server.chat("<note>a", max_tokens=9, temperature=0).choices
    assert (choice.message.content, choice.finish_reason) == ("ok", "stop")


@pytest.mark.parametrize("name", ["lora-3", "tied", "tied-3"])
def test_pefts_reading_of_the_adapter_is_the_model_that_was_trained(work, name):
    folder, base = work / f"run-{name}", load(work / RUNS[name]["model"])[0]
    merged, tokenizer = load(folder / "model")
    old = base.get_output_embeddings().weight.detach().clone()
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    adapted = peft.PeftModel.from_pretrained(base, folder / "adapter")
    tokens = torch.arange(len(tokenizer))[None, -40:]
    assert torch.allclose(adapted(tokens).logits, merged(tokens).logits, atol=1e-4)
    new = merged.get_output_embeddings().weight
    assert torch.equal(new[: len(old)], old)
    assert (new[tokenizer.convert_tokens_to_ids("<|im_end|>")] - old[257]).abs().max() > 0.02

    def loss_of(messages):
        ids = tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"][:, :-1]
        labels = ids.masked_fill(torch.arange(ids.size(1)) < ids.size(1) - 3, -100)
        return merged(ids, labels=labels).loss.item()

    held_out = losses_in(folder / "evaluation.jsonl")[-1]
    losses = [loss_of(row["messages"]) for row in ROWS]
    assert min(abs((a + b) / 2 - held_out) for a in losses for b in losses) < 1e-4


@pytest.mark.parametrize(("one", "other"), [("lora", "lora-3"), ("tied", "tied-3")])
def test_the_stage_does_not_change_what_the_rows_learn(work, one, other):
    first, second = (losses_in(work / f"run-{name}/metrics.jsonl")[:4] for name in (one, other))
    assert first == pytest.approx(second, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "tokens"),
    [("trained-rows", None), ("zero-row", [USER]), ("other-stop", [END_OF_TURN, USER, ASSISTANT])],
)
def test_only_tokens_that_were_never_trained_get_rows(work, name, tokens):
    config = json.loads((work / f"run-{name}/adapter/adapter_config.json").read_text())
    assert (config["trainable_token_indices"] or {}).get("lm_head") == tokens
    assert Vocabulary.read(work / f"run-{name}/tokens").added == ()
    assert END_OF_TURN in load(work / f"run-{name}/model")[0].generation_config.eos_token_id
