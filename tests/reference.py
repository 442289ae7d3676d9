"""One process of plain PyTorch, which shares no code with the entrypoint."""

import json
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

SETTINGS = {
    "global_batch": 8,
    "sequence_length": 16,
    "long_rows": "cut",
    "learning_rate": 0.003,
    "weight_decay": 0.1,
    "seed": 3,
    "warmup_steps": 0,
    "decay": "constant",
}


def texts_in(data):
    """Each row's text, and how many of its words are a prompt."""
    rows = map(json.loads, data.read_text().splitlines())
    parts = ((row.get("prompt", ""), row.get("text") or row["completion"]) for row in rows)
    return [(f"{prompt}{rest} <end>", len(prompt.split())) for prompt, rest in parts]


def loss_of(model, tokenizer, rows):
    batch = tokenizer(
        [text for text, _ in rows],
        padding=True,
        truncation=True,
        max_length=SETTINGS["sequence_length"],
        return_tensors="pt",
    )
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    for row, (_, prompt) in zip(labels, rows, strict=True):
        row[:prompt] = -100
    return model(batch.input_ids, attention_mask=batch.attention_mask, labels=labels).loss


def train_plainly(model_folder, data, norms=None, model=None):
    """One epoch with SETTINGS. Returns the losses and the model, and adds to the list `norms`."""
    model = (model or AutoModelForCausalLM.from_pretrained(model_folder)).train()
    tokenizer = AutoTokenizer.from_pretrained(model_folder, pad_token="<unk>")
    texts = texts_in(data)
    order = np.random.default_rng([SETTINGS["seed"], 0]).permutation(len(texts))
    optimizer = torch.optim.AdamW(
        model.parameters(), SETTINGS["learning_rate"], weight_decay=SETTINGS["weight_decay"]
    )
    losses = []
    for start in range(0, len(texts), SETTINGS["global_batch"]):
        rows = [texts[index] for index in order[start : start + SETTINGS["global_batch"]]]
        loss = loss_of(model, tokenizer, rows)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if norms is not None:
            norms.append(norm.item())
    return losses, model


def evaluate_plainly(model, model_folder, data):
    tokenizer = AutoTokenizer.from_pretrained(model_folder, pad_token="<unk>")
    return loss_of(model.eval(), tokenizer, texts_in(data)).item()


def lines_in(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def losses_in(metrics):
    return [line["loss"] for line in lines_in(metrics)]


def output_difference(folder, model):
    """Between an export and `model`. Outputs and not weights: Adam blows up rounding errors in
    weights that have no effect, such as attention's key bias."""
    exported, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    tokens = torch.arange(64).reshape(4, 16)
    return (exported(tokens).logits - model.eval()(tokens).logits).abs().max().item()
