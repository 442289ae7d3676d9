"""A model's sizes: all that memory and speed depend on."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

Style = Literal["llama", "qwen3", "gemma2", "gpt2", "traced"]

DEVICES: dict[int, dict[str, bool | None]] = {
    2: {"ampere": True, "turing": False, "cpu": None},
    4: {"gpu": False, "cpu": None},
}
"""Those that run attention differently, by the bytes of a value, and whether they have flash."""


def trace_name(device: str, width_bytes: int, lora: bool) -> str:
    return f"{device} {8 * width_bytes}-bit {'lora' if lora else 'full'}"


@dataclass(frozen=True)
class Block:
    """Parameters that lie together: one kind of layer, or what comes before or after the layers."""

    tensors: tuple[int, ...]
    """The elements of each, in the model's own order, which DeepSpeed's groups follow."""
    repeat: int = 1
    is_layer: bool = False
    linear: tuple[int, ...] = ()
    """Which of the tensors are matrices that can take an adapter, and so be quantised."""

    def packed(self, width_bytes: int) -> "Block":
        per_element = 2 * width_bytes
        sizes = (n // per_element if at in self.linear else n for at, n in enumerate(self.tensors))
        return Block(tuple(sizes), self.repeat, self.is_layer)


@dataclass(frozen=True)
class RowBytes:
    """What a pass of one row holds beside the weights, their gradients and the loss."""

    length: int
    outside: int
    """Kept for the backward pass outside the layers."""
    layer_input: int
    """All that a checkpointed layer keeps."""
    kept: tuple[int, ...]
    """By one layer of each kind."""
    working: tuple[int, ...]
    """The most that such a layer holds beyond that, going forward or backward."""


@dataclass(frozen=True)
class Trace:
    attention: tuple[str, ...]
    """The kernels of torch that it gets. None if the model computes its attention itself."""
    rows: tuple[RowBytes, ...]
    """At two lengths or more, the shortest first."""


@dataclass(frozen=True)
class Profile:
    """What a model's real class did in zerolab's own forward pass."""

    packs: bool
    sliced_loss: bool
    can_checkpoint: bool
    calls: tuple[int, ...]
    """How many layers of each kind a pass goes through."""
    traces: dict[str, Trace]
    """By `trace_name`."""
    chunk_tokens: int = 1
    """Mamba 2 and linear attention pad each row to a multiple of this."""


@dataclass(frozen=True)
class Shape:
    family: str
    """`model_type` in config.json."""
    style: Style
    """Whose layers it has, which decides what the backward pass keeps. Or else `profile` does."""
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
    """Of the language model."""
    lora_width: int
    """Inputs plus outputs, summed over every linear layer but the head."""
    lora_inputs: int
    """The inputs alone."""
    lora_names: tuple[str, ...]
    """The last parts of those layers' names."""
    tower_parameters: int = 0
    """Those for images or sound, which are loaded and never trained."""
    experts_per_token: int = 0
    idle_parameters: int = 0
    """Those of the experts that a token does not visit."""
    dropout: bool = False
    sliding_window: int | None = None
    profile: Profile | None = None

    @cached_property
    def tensors(self) -> tuple[int, ...]:
        return tuple(size for block in self.blocks for size in block.tensors * block.repeat)

    @cached_property
    def language_parameters(self) -> int:
        return sum(self.tensors)

    @property
    def parameters(self) -> int:
        return self.language_parameters + self.tower_parameters

    @property
    def active_parameters(self) -> int:
        """Those that one token's computation uses."""
        return self.language_parameters - self.idle_parameters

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

    @property
    def can_checkpoint(self) -> bool:
        return not self.profile or self.profile.can_checkpoint

    @cached_property
    def linear_tensors(self) -> tuple[int, ...]:
        return tuple(b.tensors[at] for b in self.blocks for at in b.linear * b.repeat)

    @cached_property
    def largest_linear_tensor(self) -> int:
        return max(self.linear_tensors, default=0)

    @cached_property
    def packed(self) -> "dict[int, Shape]":
        """As DeepSpeed sees it under QLoRA, by the bytes of a value: two weights to each byte."""
        return {
            width: replace(self, blocks=tuple(block.packed(width) for block in self.blocks))
            for width in DEVICES
        }

    def lora_parameters(self, rank: int) -> int:
        return rank * self.lora_width


@dataclass(frozen=True)
class Refusal:
    reason: str
    """Follows the model's name and a colon."""
    fix: str
    is_certain: bool = True
    """False if the model may well train, and only its memory cannot be known."""


@dataclass(frozen=True)
class Profiled:
    """Has one of the two."""

    shape: Shape | None = None
    refusal: Refusal | None = None
