"""A tiny chat model that has learned a few answers by heart. Its tokenizer falls back to bytes."""

import json

import tokenizers
import torch
import transformers
from tokenizers import decoders, normalizers
from torch.nn.functional import cross_entropy

from zerolab.training.data import chatml

TEXTS = {"zh": "你好，世界。", "hi": "नमस्ते दुनिया", "emoji": "a 😀👍🏽 b"}  # noqa: RUF001
TOOL = {"type": "function", "function": {"name": "sky", "parameters": {"type": "object"}}}
CALL = {"name": "sky", "arguments": {"city": "Oslo"}}
_THINKING = (
    "{%- if add_generation_prompt and enable_thinking is false -%}<think></think>{%- endif -%}"
)
_SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
_MARKS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]


def byte_fallback_tokenizer():
    """Built like Llama 2's, but with only ASCII for its pieces."""
    pieces = [
        *_SPECIAL,
        *(f"<0x{byte:02X}>" for byte in range(256)),
        "▁",
        *map(chr, range(33, 127)),
    ]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.add_tokens(_MARKS)
    names = dict(zip(("unk_token", "bos_token", "eos_token"), _SPECIAL, strict=False))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names)


def write_reciter(folder, with_tools=False):
    """Its turns end with a token that only generation_config.json names."""
    tokenizer = byte_fallback_tokenizer()
    tokenizer.chat_template = chatml.TEMPLATE.text + _THINKING * with_tools
    thought = "<think>hm</think>" * with_tools
    cases = [(question, thought + answer, {}) for question, answer in TEXTS.items()]
    if with_tools:
        call = f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"
        cases.append(("rain?", thought + call, {"tools": [TOOL]}))
        cases.append(("zh", "ok", {"enable_thinking": False}))
    rows = []
    for question, answer, options in cases:
        turns = [{"role": "user", "content": question}]
        options |= {"tokenize": False, "add_generation_prompt": True}
        prompt = tokenizer.encode(tokenizer.apply_chat_template(turns, **options))
        rest = tokenizer.encode(f"{answer}<|im_end|>")
        rows.append((torch.tensor([prompt + rest]), torch.tensor([[-100] * len(prompt) + rest])))
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "max_position_embeddings": 512}
    config = transformers.LlamaConfig(vocab_size=384, bos_token_id=1, eos_token_id=2, **sizes)
    model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(600):
        losses = torch.cat(
            [
                cross_entropy(model(tokens).logits[0, :-1], labels[0, 1:], reduction="none")
                for tokens, labels in rows
            ]
        )
        if losses.max() < 0.1:
            break
        optimizer.zero_grad()
        losses.sum().backward()
        optimizer.step()
    assert losses.max() < 0.5
    model.generation_config.eos_token_id = [2, 4]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write_adapter(base, folder, seed, rank=4):
    """With random weights."""
    import peft

    torch.manual_seed(seed)
    settings = peft.LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    peft.get_peft_model(model, settings).save_pretrained(folder)
    return folder


def by_peft(base, adapter, prompt, count):
    """The tokens that follow at temperature 0, and the log-probability of each."""
    import peft

    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model = peft.PeftModel.from_pretrained(model, adapter) if adapter else model
    tokens, logprobs = list(prompt), []
    for _ in range(count):
        best = model(torch.tensor([tokens])).logits[0, -1].log_softmax(0).max(0)
        tokens.append(best.indices.item())
        logprobs.append(best.values.item())
    return tokens[len(prompt) :], logprobs
