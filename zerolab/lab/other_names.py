"""What Axolotl, the Hugging Face Trainer, TRL, LLaMA-Factory and Slurm call our keys."""

from collections.abc import Collection

# Our key, as it is to be written, and theirs.
_NAMES = {
    "model": "base_model model_name model_name_or_path model_id",
    "revision": "revision_of_model model_revision",
    "data": "dataset datasets dataset_name train_file train_dataset",
    "data_subset": "dataset_config",
    "eval_data": "test_datasets eval_dataset validation_file",
    "eval_fraction": "val_set_size val_size test_size",
    "eval_steps": "eval_strategy evaluation_strategy",
    "method": "rl",
    "beta": "rl_beta dpo_beta pref_beta orpo_alpha",
    "undesirable_weight": "kto_undesirable_weight kto_desirable_weight desirable_weight "
    "kto_rejected_weight",
    "learning_rate": "lr",
    "decay": "lr_scheduler lr_scheduler_type scheduler",
    "optimizer": "optim",
    "gradient_clipping": "max_grad_norm",
    "epochs": "num_epochs num_train_epochs n_epochs",
    "steps": "max_steps",
    "global_batch": "batch_size train_batch_size global_batch_size",
    "micro_batch": "micro_batch_size per_device_train_batch_size",
    "sequence_length": "sequence_len max_length max_seq_length seq_len cutoff_len block_size",
    "long_rows": "excess_length_strategy truncation_mode",
    "packing": "sample_packing neat_packing",
    "chat_template": "template chat_template_jinja",
    "special_tokens": "tokens add_special_tokens",
    "precision": "torch_dtype dtype mixed_precision",
    "precision: bf16": "bf16 bfloat16",
    "precision: fp16": "fp16 float16",
    "quantization: nf4": "quantization_bit qlora quantisation bits",
    "deepspeed_config": "deepspeed",
    "gradient_checkpointing": "checkpointing activation_checkpointing",
    "fused_kernels": "use_liger_kernel enable_liger_kernel flash_attention flash_attn",
    "checkpoint_steps": "save_steps save_strategy",
    "keep_checkpoints": "save_total_limit",
    "keep_best": "load_best_model_at_end metric_for_best_model",
    "early_stopping": "early_stopping_patience early_stopping_steps",
    "report_to: wandb": "wandb_project use_wandb wandb",
    "report_to: mlflow": "mlflow_tracking_uri use_mlflow mlflow mlflow_experiment_name",
    "lora: true": "use_peft finetuning_type lora_target_linear",
    "lora: {rank: ...}": "lora_r lora_rank",
    "lora: {alpha: ...}": "lora_alpha",
    "lora: {dropout: ...}": "lora_dropout",
    "lora: {target_modules: ...}": "lora_target_modules lora_target",
    "lora: {dora: true}": "peft_use_dora use_dora",
    "lora: {rslora: true}": "peft_use_rslora use_rslora",
    "lora: {adapter: ...}": "lora_model_dir adapter_name_or_path",
    "lora: true, and for QLoRA also quantization: nf4": "adapter",
    "workers": "gpus num_gpus nproc_per_node",
    "workdir": "working_dir",
    "pip": "requirements",
    "time_limit": "time",
    "rank": "r lora_r lora_rank",
    "alpha": "lora_alpha",
    "dropout": "lora_dropout",
    "dora": "use_dora",
    "rslora": "use_rslora",
    "memory": "vram",
    "nodes": "node",
    "users": "members",
}
# Those that a run has no key for, or whose value cannot be copied.
_OTHERWISE = {
    "output_dir": "remove it: results go under runs/, and `zerolab export` copies a model",
    "resume_from_checkpoint": "remove it, and train with --resume",
    "hub_model_id": "remove it, and use `zerolab export --push`",
    "push_to_hub": "remove it, and use `zerolab export --push`",
    "train_on_inputs": "remove it: only answers are learned, and all of a `text` row",
    "gradient_accumulation_steps": "set global_batch to this x the micro-batch x the GPUs",
    "evals_per_epoch": "set eval_steps, which is the steps between two evaluations",
    "saves_per_epoch": "set checkpoint_steps, which is the steps between two checkpoints",
    "load_in_4bit": "remove it, and if it is true set quantization: nf4",
    "load_in_8bit": "remove it: the base is unquantised, or with quantization: nf4 in 4 bits",
    "model_type": "remove it: the model's config says that",
    "tokenizer_type": "remove it: the model's files say that",
    "logging_steps": "remove it: every step is recorded",
}


def our_key(theirs: str, keys: Collection[str]) -> str:
    """The fix for an unknown key in a section that has `keys`, or nothing."""
    if theirs in _OTHERWISE and "model" in keys and "data" in keys:
        return _OTHERWISE[theirs]
    for ours, names in _NAMES.items():
        if theirs in names.split() and ours.partition(":")[0] in keys:
            return f"did you mean {ours}?"
    return ""
