"""A model's sizes: all that memory and speed depend on."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

Style = Literal["llama", "qwen3", "gemma2", "gpt2", "other"]


@dataclass(frozen=True)
class Block:
    """Parameters that lie together: one kind of layer, or what comes before or after the layers."""

    tensors: tuple[int, ...]
    """The elements of each, in the model's own order, which DeepSpeed's groups follow."""
    repeat: int = 1
    is_layer: bool = False


@dataclass(frozen=True)
class Shape:
    family: str
    """`model_type` in config.json."""
    style: Style
    """Whose layers it has, which decides what the backward pass keeps."""
    hidden_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_size: int
    """The width that one token passes through: with experts, that of all those that it visits."""
    vocabulary: int
    tied: bool
    """Whether the output matrix is the embedding."""
    blocks: tuple[Block, ...]
    lora_width: int
    """Inputs plus outputs, summed over every linear layer but the head."""
    experts_per_token: int = 0
    idle_parameters: int = 0
    """Those of the experts that a token does not visit."""
    dropout: bool = False
    sliding_window: int | None = None

    @cached_property
    def tensors(self) -> tuple[int, ...]:
        return tuple(size for block in self.blocks for size in block.tensors * block.repeat)

    @cached_property
    def parameters(self) -> int:
        return sum(self.tensors)

    @property
    def active_parameters(self) -> int:
        """Those that one token's computation uses."""
        return self.parameters - self.idle_parameters

    @cached_property
    def largest_tensor(self) -> int:
        return max(self.tensors)

    @cached_property
    def layer_parameters(self) -> int:
        """Of the largest layer."""
        layers = (sum(block.tensors) for block in self.blocks if block.is_layer)
        return max(layers, default=self.parameters // self.layers)

    @cached_property
    def largest_layer_tensor(self) -> int:
        layers = (max(block.tensors) for block in self.blocks if block.is_layer)
        return max(layers, default=self.largest_tensor)

    @property
    def embedding_parameters(self) -> int:
        return self.vocabulary * self.hidden_size

    def lora_parameters(self, rank: int) -> int:
        return rank * self.lora_width
