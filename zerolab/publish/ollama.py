"""What `ollama create` needs beside an export's own files.

Ollama ignores a model's chat template, and reads the rotary embedding's settings only under the
keys that transformers 4 wrote. Either alone makes it answer nonsense, without an error.
"""

import hashlib
import json
from collections.abc import Callable
from typing import Any

from zerolab.errors import ZerolabError
from zerolab.publish.go_template import UntranslatableError, go_template

MODELFILE = "Modelfile"
# Those that have been compared with transformers, and the kinds of rotary embedding it converts.
_ROPE_TYPES = {
    "LlamaForCausalLM": ("default", "linear", "llama3"),
    "Qwen2ForCausalLM": ("default",),
}
# Ollama knows a pre-tokenizer by the SHA-256 of its patterns: none, Llama 3's and Qwen 2's.
_PRE_TOKENIZERS = ("e3b0c44298fc", "d98f9631be1e", "1ff7f4106489")
_OTHER_LAYERS = ("attention_bias", "mlp_bias", "use_sliding_window")
_LEAST_CONTEXT = 4096


def files_for(read: Callable[[str], bytes], sequence_length: int) -> dict[str, str]:
    """Those to add to the export or replace in it, by name. `read` gives the export's files."""
    config, tokenizer, settings, generation = (
        json.loads(read(f"{name}.json") or "{}")
        for name in ("config", "tokenizer", "tokenizer_config", "generation_config")
    )
    rope = config.get("rope_parameters") or {}
    _require_convertible(config, rope, tokenizer)
    try:
        template = go_template(read("chat_template.jinja").decode(), settings, _start(tokenizer))
    except UntranslatableError as error:
        raise _cannot(f"its chat template {error}") from None
    ends, limit = generation.get("eos_token_id"), config["max_position_embeddings"]
    ends = ends if isinstance(ends, list) else [ends]
    stops = [token["content"] for token in tokenizer["added_tokens"] if token["id"] in ends]
    lines = [
        "FROM .",
        f'TEMPLATE """{template}"""',
        *(f'PARAMETER stop """{stop}"""' for stop in stops),
        f"PARAMETER num_ctx {min(limit, max(_LEAST_CONTEXT, sequence_length))}",
        f"PARAMETER repeat_penalty {generation.get('repetition_penalty', 1.0)}",
        *(f"PARAMETER {k} {generation[k]}" for k in ("temperature", "top_p") if k in generation),
    ]
    config["rope_theta"] = rope["rope_theta"]
    if rope["rope_type"] != "default":
        config["rope_scaling"] = rope | {"type": rope["rope_type"]}
    settings |= {"add_bos_token": False, "add_eos_token": False}  # the template writes them
    return {
        MODELFILE: "\n".join(lines) + "\n",
        "config.json": json.dumps(config, indent=2) + "\n",
        "tokenizer_config.json": json.dumps(settings, indent=2) + "\n",
    }


def _require_convertible(config: dict[str, Any], rope: dict[str, Any], tokenizer: Any) -> None:
    [architecture] = config["architectures"]
    if architecture not in _ROPE_TYPES:
        raise _cannot(f"it is a {architecture}, and only Llama and Qwen 2 are known to convert")
    if rope.get("rope_type") not in _ROPE_TYPES[architecture]:
        raise _cannot(f"Ollama would drop its rotary embedding's scaling, {rope.get('rope_type')}")
    usual_head = config["hidden_size"] // config["num_attention_heads"]
    unusual = [key for key in _OTHER_LAYERS if config.get(key)]
    if unusual := unusual + ["head_dim"] * (config.get("head_dim", usual_head) != usual_head):
        raise _cannot(f"Ollama would ignore its {unusual[0]}")
    if (tokenizer.get("decoder") or {}).get("type") != "ByteLevel":
        raise _cannot("Ollama converts only a byte-level tokenizer from tokenizer.json")
    parts = (tokenizer.get("pre_tokenizer") or {}).get("pretokenizers", ())
    patterns = "".join(part.get("pattern", {}).get("Regex", "") for part in parts)
    if not hashlib.sha256(patterns.encode()).hexdigest().startswith(_PRE_TOKENIZERS):
        raise _cannot("Ollama would split its text into other tokens")


def _start(tokenizer: dict[str, Any]) -> str:
    """What the tokenizer puts before a plain text."""
    processor = tokenizer.get("post_processor") or {}
    firsts = (
        each["single"][0] for each in processor.get("processors", [processor]) if "single" in each
    )
    return "".join(first["SpecialToken"]["id"] for first in firsts if "SpecialToken" in first)


def _cannot(reason: str) -> ZerolabError:
    return ZerolabError(
        f"zerolab cannot export this model for Ollama: {reason}",
        "export it without --format, and convert that with llama.cpp's convert_hf_to_gguf.py",
    )
