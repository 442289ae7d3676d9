"""What some model types need beside smaller sizes."""

_MAMBA_HEADS = {"mamba_n_heads": 8, "mamba_d_head": 16}
_SHARED_KEYS = {
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_INDEXER |= {"indexer_budget": 16, "indexer_compress_ratio": 4}
_HYBRID = {"layers_block_type": ["linear_attention", "hybrid"] * 2}
_HYBRID |= {"attention_hidden_size": 128, "attention_head_dim": 32}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
CHANGES = {
    "bailing_hybrid": {"num_expert_group": 1},
    "bamba": _MAMBA_HEADS | {"attn_layer_indices": [2]},
    "blt": {
        "encoder_hash_byte_group_vocab": 128,
        **{f"{part}_config": {"hidden_size_global": 64} for part in ("encoder", "decoder")},
        "global_config": {"encoder_cross_output_size": 128},
    },
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {
        "n_input_layers": 1,
        "n_recurrent_layers": 2,
        "n_output_layers": 1,
        "layer_types": ["sliding_attention", "mlp", "full_attention", "mlp"],
    },
    "dots1": {"n_shared_experts": 1},
    "emu3": {
        "vocabulary_map": {"<image>": 120, "<|extra_200|>": 121},
        "vq_config": {"base_channels": 32, "codebook_size": 8, "channel_multiplier": [1, 2]},
    },
    "gemma3n_text": _SHARED_KEYS,
    "gemma4": {"text_config": _SHARED_KEYS},
    "gemma4_text": _SHARED_KEYS,
    "granitemoehybrid": _MAMBA_HEADS,
    "hrm_text": {"num_layers_per_stack": 1, "num_hidden_layers": 8},
    "kolibri1_1": {"index_layers": [3], "kv_source_layers": [0, 1, 2, 3]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "zamba": _HYBRID | {"mamba_dt_rank": 4},
    "zamba2": _HYBRID | {"mamba_headdim": 16, "hybrid_layer_ids": [1, 3], "kv_channels": 32},
    "zaya": {"num_experts_per_tok": 1},
}
