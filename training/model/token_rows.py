"""Trains single rows of the embedding and the head, which LoRA leaves frozen.

PEFT's `trainable_token_indices` copies the whole matrix in every pass, takes a gradient of that
size, and under ZeRO-3 needs CUDA. So training adds a small parameter to those rows' outputs, and
only the saved adapter has PEFT's format.
"""

from collections.abc import Sequence
from typing import Any

import torch

from zerolab.training.kernels.losses import AddedLogits
from zerolab.training.model.weights import shape_of


def matrices(model: Any) -> list[Any]:
    """The embedding, and the head unless it has the same weight."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    return [embedding] if head.weight is embedding.weight else [embedding, head]


def make_trainable(model: Any, tokens: Sequence[int]) -> None:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    for module in matrices(model):
        weight = module.weight
        width = shape_of(weight)[1]
        zeros = torch.zeros(len(tokens), width, dtype=weight.dtype, device=weight.device)
        module.row_changes = head.row_changes = torch.nn.Parameter(zeros)
    for module in embedding, head:
        ids = torch.tensor(sorted(tokens), device=module.weight.device)
        module.register_buffer("row_ids", ids, persistent=False)
    embed, project = embedding.forward, head.forward

    def embed_with_rows(ids: torch.Tensor) -> torch.Tensor:
        slots = torch.searchsorted(embedding.row_ids, ids.contiguous()).clamp_(max=len(tokens) - 1)
        changes = torch.nn.functional.embedding(slots, embedding.row_changes)
        changes = changes * (embedding.row_ids[slots] == ids)[..., None]
        # Gemma's embedding scales its output.
        scale = torch.as_tensor(getattr(embedding, "embed_scale", 1.0)).to(changes.dtype)
        embedded: torch.Tensor = embed(ids) + changes * scale
        return embedded

    def project_with_rows(hidden: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = project(hidden)
        return logits.index_add_(-1, head.row_ids, hidden @ head.row_changes.T)

    embedding.forward, head.forward = embed_with_rows, project_with_rows


def added_logits(head: Any, hidden: torch.Tensor) -> AddedLogits | None:
    """For a loss that reads the head's weight itself."""
    if not hasattr(head, "row_changes"):
        return None
    return AddedLogits(head.row_ids, hidden @ head.row_changes.T)
