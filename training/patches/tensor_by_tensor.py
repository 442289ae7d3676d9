"""Lets zerolab quantise and shard each tensor as transformers loads it.

transformers' own quantiser turns off sharded loading, so every rank would hold the whole model.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from transformers import core_model_loading


def after_each_tensor(callback: Callable[[Any, str], None]) -> AbstractContextManager[object]:
    """Around loading. `callback` gets the model, and the name of the tensor that it has got."""
    put = core_model_loading.set_param_for_module

    def put_and_call(model: Any, name: str, *others: Any) -> None:
        put(model, name, *others)
        callback(model, name)

    return mock.patch.object(core_model_loading, put.__name__, put_and_call)


def mark_loaded(*parts: Any) -> None:
    """Or transformers would initialise these modules or tensors once it has loaded the rest."""
    for part in parts:
        part._is_hf_initialized = True


def tied_names(model: Any) -> set[str]:
    """Of the tensors that transformers will tie to each other once they are loaded."""
    return {name for pair in model.all_tied_weights_keys.items() for name in pair}
