"""Merges a run's adapter into its base, with the tokens that the run has added."""

from pathlib import Path
from typing import Any

import transformers

from zerolab.training.patches.offline_imports import import_bitsandbytes


def with_adapter(model: Any, tokenizer: Any, folder: Path) -> tuple[Any, Any]:
    """Returns the model, and the tokenizer that it was trained with."""
    import peft  # takes seconds

    import_bitsandbytes()
    if (folder / "tokenizer_config.json").exists():
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = peft.PeftModel.from_pretrained(model, folder).merge_and_unload()
    if (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model, tokenizer
