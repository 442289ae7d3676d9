"""Loads a model, with a run's adapter merged in and the tokens that the run has added."""

from typing import Any

import torch
import transformers

from zerolab.training.contract.serving import Serving
from zerolab.training.model.architecture import model_class
from zerolab.training.patches.offline_imports import import_bitsandbytes
from zerolab.training.serve.served_model import ServedModel

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def load(settings: Serving, served: ServedModel, device: str) -> Any:
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(settings.model_path)
    if served.adapter or hasattr(config, "quantization_config"):
        import_bitsandbytes()
    # The class that was trained, since an adapter names its layers.
    kind = model_class(config)
    model = kind.from_pretrained(
        settings.model_path, dtype=_DTYPES[settings.precision], device_map=device, use_kernels=False
    )
    if not served.adapter:
        return model.eval()
    import peft  # takes seconds

    if len(served.tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(served.tokenizer), mean_resizing=False)
    return peft.PeftModel.from_pretrained(model, served.adapter).merge_and_unload().eval()
