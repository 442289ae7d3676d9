"""Loads an export, and puts the server together around it."""

import asyncio
from pathlib import Path
from typing import Any

import torch
import transformers

from zerolab.training.contract.serving import Serving
from zerolab.training.model.architecture import model_class
from zerolab.training.serve.adapters import with_adapter
from zerolab.training.serve.answers import Answerer
from zerolab.training.serve.engine import Engine, start_engine
from zerolab.training.serve.routes import Routes
from zerolab.training.serve.text import Prompter

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def _load(settings: Serving, device: str) -> tuple[Any, Any]:
    transformers.logging.disable_progress_bar()
    # The class that was trained, since an adapter names its layers.
    kind = model_class(transformers.AutoConfig.from_pretrained(settings.model_path))
    model = kind.from_pretrained(
        settings.model_path, dtype=_DTYPES[settings.precision], device_map=device, use_kernels=False
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings.model_path)
    if settings.adapter_path:
        model, tokenizer = with_adapter(model, tokenizer, Path(settings.adapter_path))
    return model.eval(), tokenizer


async def open_server(settings: Serving, device: str) -> tuple[Routes, Engine]:
    model, tokenizer = await asyncio.to_thread(_load, settings, device)
    vocabulary = model.get_input_embeddings().num_embeddings
    named = model.generation_config.eos_token_id
    # Training ends each row with the tokenizer's, which the model's own list may lack.
    ends = {tokenizer.eos_token_id, *(named if isinstance(named, list) else [named])}
    known = sorted(end for end in ends if end is not None and 0 <= end < vocabulary)
    engine = await start_engine(model, settings, known)
    prompter = Prompter(tokenizer, vocabulary, settings.context)
    return Routes(settings, prompter, Answerer(engine, tokenizer, settings)), engine
