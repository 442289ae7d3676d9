"""A tiny config of each of transformers' model types, made from the type's own defaults."""

import copy
import string

import tokenizers
import torch
import transformers
from tiny_changes import CHANGES
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

CAUSAL_TYPES = tuple(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
LAYERS = 4
LETTERS = string.ascii_letters

_DEPTHS = (
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth num_blocks"
)
_SIZES = {
    64: "hidden_size d_model n_embd emb_dim embed_dim embedding_size embedding_dim dim "
    "word_embed_proj_dim out_hidden_size attention_hidden_size lru_width input_embedding_size "
    "output_embedding_size projection_dim",
    96: "intermediate_size ffn_dim ffn_hidden_size n_inner dff d_inner dim_ff decoder_ffn_dim "
    "encoder_ffn_dim intermediate_size_mlp dense_intermediate_size feed_forward_size mlp_dim "
    "prefix_dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank "
    "o_lora_rank expert_intermediate_size",
    16: "head_dim dim_head d_head kv_channels v_head_dim qk_head_dim global_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim swa_head_dim swa_v_head_dim "
    "index_head_dim hidden_size_per_layer_input state_size mamba_d_state ssm_state_size chunk_size "
    "mamba_chunk_size sliding_window attention_window_size index_topk",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim num_experts num_local_experts "
    "n_routed_experts moe_num_experts zero_expert_num",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads linear_num_key_heads linear_num_value_heads linear_num_heads "
    "index_n_heads swa_num_attention_heads",
    2: "num_experts_per_tok moe_topk moe_k moe_top_k top_k_experts num_experts_per_token o_groups",
    1: "n_group topk_group first_k_dense_replace n_groups mamba_n_groups",
    256: "max_position_embeddings n_positions model_max_length",
    128: "vocab_size unpadded_vocab_size vocab_size_per_layer_input",
}
_BY_KEY = {key: size for size, keys in _SIZES.items() for key in keys.split()}
_BY_KEY |= dict.fromkeys(_DEPTHS.split(), LAYERS)
# Some types leave these open, and then fail.
_NEEDED = "head_dim num_key_value_heads num_experts_per_tok n_routed_experts "
_NEEDED += "index_head_dim index_topk index_n_heads"


def _shrunk(keys, sizes):
    layers = next((keys[key] for key in _DEPTHS.split() if keys.get(key)), None)
    found = {}
    for key, value in keys.items():
        found[key] = value
        if key == "per_layer_config":
            del found[key]
        elif isinstance(value, dict) and key.endswith("config"):
            found[key] = _shrunk(value, sizes)
        elif type(value) is int and value > 0 and key in sizes:
            found[key] = sizes[key]
        elif (value or key in _NEEDED.split()) and key.endswith(
            ("key_value_heads", "num_kv_heads")
        ):
            found[key] = 4 if value in (None, keys.get("num_attention_heads")) else 2
        elif value is None and key in _NEEDED.split():
            found[key] = sizes[key]
        elif key.endswith(("token_id", "token_index")) and value is not None:
            found[key] = {"pad": 0, "bos": 1, "eos": 1}.get(key[:3], 100 + len(key) % 28)
        elif isinstance(value, float) and ("drop" in key or "jitter" in key):
            found[key] = 0.0
        elif isinstance(value, list | tuple) and len(value) == layers:
            # Each kind of layer stays.
            kinds = [each for at, each in enumerate(value) if each not in value[:at]]
            found[key] = (kinds[:1] * LAYERS + kinds[1:])[-LAYERS:]
        elif key == "mrope_section":
            del found[key]
    if keys.get("head_dim") and keys["head_dim"] == keys.get("qk_rope_head_dim"):
        found["head_dim"] = sizes["qk_rope_head_dim"]
    if isinstance(rope := found.get("rope_parameters"), dict) and "mrope_section" in rope:
        half = int(sizes["head_dim"] * rope.get("partial_rotary_factor", 1)) // 2
        found["rope_parameters"] = rope | {
            "mrope_section": [half - half // 3 * 2, *[half // 3] * 2]
        }
    return found


def _merged(keys, changes):
    return keys | {
        key: _merged(keys[key], value) if isinstance(value, dict) and keys.get(key) else value
        for key, value in changes.items()
    }


def tiny_config(family, **sizes):
    """As in a config.json. `sizes` replace the tiny ones, wherever their keys stand."""
    keys = transformers.AutoConfig.for_model(family)
    shrunk = _shrunk(keys.to_dict(), _BY_KEY | sizes)
    return _merged(shrunk, CHANGES.get(family, {})) | {"model_type": family}


def plain_model(keys):
    """As transformers' own Auto classes make it: for a multimodal type, the whole model."""
    config = transformers.AutoConfig.for_model(**copy.deepcopy(keys))
    torch.manual_seed(0)
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def write_model(folder, model):
    """With a tokenizer of one token for each of `LETTERS`, which any type's own class can read."""
    vocabulary = {token: index for index, token in enumerate(["<pad>", "<end>", *LETTERS])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")
    wrapped.save_pretrained(folder)
    model.save_pretrained(folder)
    return folder
