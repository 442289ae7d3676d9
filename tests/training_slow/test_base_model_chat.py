"""distilgpt2 has no chat template. Tuned with `chatml`, it must end its answers by itself."""

import json
import random
import shutil
import subprocess
import sys

import pytest
import torch
import yaml
from data_files import as_lines, chat
from labs import ROOT
from served import announced
from transformers import AutoModelForCausalLM, AutoTokenizer

THINGS = ["printer", "router", "laptop", "camera", "kettle", "ladder", "monitor", "bicycle"]
PLACES = ["kitchen", "garage", "office", "attic", "hall", "cellar", "garden", "studio"]
EXCHANGES = [
    ("I left the {0} in the {1}. Where is it?", "The {0} is in the {1}."),
    ("Please move the {0} to the {1}.", "Done. The {0} is now in the {1}."),
    ("Is there a {0} in the {1}?", "I will look in the {1} for a {0}, and tell you."),
]
HELD_OUT, MOST_TOKENS = 20, 40


@pytest.mark.parametrize("keys", [{}, {"lora": True}], ids=["full", "lora"])
def test_19_of_20_held_out_answers_end_in_transformers_and_in_the_server(tmp_path, keys):
    pairs = [
        [text.format(thing, place) for text in exchange]
        for thing in THINGS
        for place in PLACES
        for exchange in EXCHANGES
    ]
    random.Random(0).shuffle(pairs)
    (tmp_path / "rows.jsonl").write_text(as_lines(chat(*pair) for pair in pairs[HELD_OUT:]))
    run = {"model": "distilbert/distilgpt2", "data": "rows.jsonl", "chat_template": "chatml"}
    run |= {"sequence_length": 64, "epochs": 2, **keys}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(run))
    shutil.copy(ROOT / "stacks/local.lock.json", tmp_path / "run.lock.json")
    zerolab, here = [sys.executable, "-m", "zerolab"], ["run.yaml", "--here", "--json"]
    report = json.loads(subprocess.check_output([*zerolab, "train", *here], cwd=tmp_path))

    model = AutoModelForCausalLM.from_pretrained(report["model_path"], dtype=torch.float32)
    tokenizer, plain = AutoTokenizer.from_pretrained(report["model_path"]), []
    for question, _ in pairs[:HELD_OUT]:
        asked = tokenizer.apply_chat_template(
            chat(question)["messages"], add_generation_prompt=True, return_tensors="pt"
        )
        [tokens] = model.generate(
            **asked, max_new_tokens=MOST_TOKENS, do_sample=False, pad_token_id=0
        )
        plain.append(tokens[asked["input_ids"].size(1) :])
    texts = [tokenizer.decode(tokens, skip_special_tokens=True) for tokens in plain]
    ended = sum(
        len(tokens) < MOST_TOKENS and bool(text.strip())
        for tokens, text in zip(plain, texts, strict=True)
    )
    del model

    command = [*zerolab, "serve", *here, "--port", "0", "--context", "128"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with announced(subprocess.Popen(command, cwd=tmp_path, **pipes)) as server:
        replies = [
            server.chat(question, max_tokens=MOST_TOKENS, temperature=0).choices[0]
            for question, _ in pairs[:HELD_OUT]
        ]
    served = sum(reply.finish_reason == "stop" and bool(reply.message.content) for reply in replies)
    right = sum(text == answer for text, (_, answer) in zip(texts, pairs, strict=False))
    print(f"{report['steps']} steps: {ended} ended in transformers, {served} served, {right} right")
    assert min(ended, served) >= 19, texts
