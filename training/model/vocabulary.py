"""Fits a model to the run's tokenizer, and has its exports stop where training's answers end."""

import copy
import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import deepspeed
import torch
from safetensors.torch import load_file, save_file

from zerolab.training.contract.vocabulary import Vocabulary
from zerolab.training.model import token_rows
from zerolab.training.model.architecture import inside_peft
from zerolab.training.model.weights import shape_of

_CHUNK_ROWS = 4096
# A row that no gradient has singled out is nearly zero, or nearly the same as other such rows.
_LEAST_NORM = 0.1
"""Of the median row's."""
_MOST_SIMILARITY = 0.99


def add_tokens(model: Any, vocabulary: Vocabulary) -> None:
    """New rows are the mean of the old ones. One that ends answers starts as end-of-text, which
    the model can already predict, so that even a short run teaches it to stop."""
    if not (added := list(vocabulary.added)):
        return
    weight = model.get_input_embeddings().weight
    size = shape_of(weight)[0]
    if added[-1] >= size:  # many models have spare rows
        model.resize_token_embeddings(added[-1] + 1, mean_resizing=False)
    stops = [token for token in added if token in vocabulary.stops]
    for module in token_rows.matrices(model):
        with torch.no_grad(), deepspeed.zero.GatheredParameters([module.weight], modifier_rank=0):
            old = module.weight[: min(size, added[0])]
            total = torch.stack([part.float().sum(0) for part in old.split(_CHUNK_ROWS)]).sum(0)
            module.weight[added] = (total / len(old)).to(old.dtype)
            if vocabulary.end_of_text in range(len(old)):
                module.weight[stops] = old[vocabulary.end_of_text].clone()


def train_new_rows(model: Any, vocabulary: Vocabulary, also: Iterable[int] = ()) -> None:
    """For a model with adapters. Every rank must call this."""
    plain = model.get_base_model()
    tokens = {*vocabulary.untrained, *also}
    if doubtful := sorted(set(vocabulary.controls) - tokens):
        for module in token_rows.matrices(plain):
            with torch.no_grad(), deepspeed.zero.GatheredParameters([module.weight]):
                tokens.update(_never_trained(module.weight, doubtful))
        torch.distributed.broadcast_object_list(agreed := [tokens])
        [tokens] = agreed
    if tokens:
        token_rows.make_trainable(plain, sorted(tokens))
        if torch.distributed.get_rank() == 0:
            print(f"training the embedding rows of {len(tokens)} new token(s)", flush=True)


def _never_trained(weight: torch.Tensor, tokens: list[int]) -> list[int]:
    tokens = [token for token in tokens if token < len(weight)]
    rows = torch.nn.functional.normalize(weight[tokens].float())
    norms, similar = [], torch.zeros(len(tokens), dtype=torch.int64, device=weight.device)
    for part in weight.split(_CHUNK_ROWS):
        norms.append(part.float().norm(dim=1))
        similar += (rows @ torch.nn.functional.normalize(part.float()).T > _MOST_SIMILARITY).sum(1)
    norm = torch.cat(norms)
    # Each row is similar to itself.
    is_untrained = (norm[tokens] < _LEAST_NORM * norm.median()) | (similar > 1)
    return [token for token, flag in zip(tokens, is_untrained.tolist(), strict=True) if flag]


class _TrainedRows:
    """Moves the rows' changes into the weights, after the last step. Every rank must do this."""

    def __init__(self, model: Any) -> None:
        self._tokens: list[int] = []
        self._by_module: dict[str, torch.Tensor] = {}
        if not hasattr(model.get_input_embeddings(), "row_changes"):
            return
        names = {module: name for name, module in model.named_modules()}
        for module in token_rows.matrices(model):
            both = [module.weight, module.row_changes]
            with torch.no_grad(), deepspeed.zero.GatheredParameters(both, modifier_rank=0):
                module.weight[module.row_ids] += module.row_changes
                self._by_module[names[module]] = module.weight[module.row_ids].cpu()
            self._tokens = module.row_ids.tolist()
        for module in model.get_input_embeddings(), model.get_output_embeddings():
            del module.row_changes, module.forward

    def add_to_adapter(self, folder: Path) -> None:
        if not self._tokens:
            return
        tensors = load_file(file := folder / "adapter_model.safetensors")
        for name, rows in self._by_module.items():
            tensors[f"base_model.model.{name}.token_adapter.trainable_tokens_delta"] = rows
        save_file({name: t.clone() for name, t in tensors.items()}, file, {"format": "pt"})
        config = json.loads((file := folder / "adapter_config.json").read_bytes())
        config["trainable_token_indices"] = dict.fromkeys(self._by_module, self._tokens)
        file.write_text(json.dumps(config, indent=2) + "\n", "utf-8")


class ExportedVocabulary:
    """Every rank must make one, after the last step. Its methods complete an export's folder."""

    def __init__(self, model: Any, vocabulary: Vocabulary) -> None:
        self._model = inside_peft(model)
        self._vocabulary = vocabulary
        self._rows = _TrainedRows(self._model)

    def add_to_adapter(self, folder: Path) -> None:
        self._rows.add_to_adapter(folder)
        self.add_to_model(folder)

    def add_to_model(self, folder: Path) -> None:
        if self._vocabulary.tokenizer:
            shutil.copytree(self._vocabulary.tokenizer, folder, dirs_exist_ok=True)
            if (folder / "chat_template.jinja").exists():  # a processor prefers the older form
                (folder / "chat_template.json").unlink(missing_ok=True)
        if not self._model.can_generate():
            return
        generation = copy.deepcopy(self._model.generation_config)
        named = generation.eos_token_id
        own = named if isinstance(named, list) else [] if named is None else [named]
        if more := [token for token in self._vocabulary.stops if token not in own]:
            generation.eos_token_id = [*own, *more]
        generation.save_pretrained(folder)
