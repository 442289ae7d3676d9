"""What the planner knows of a run's model."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from zerolab.models.families import family_shape
from zerolab.models.shapes import Profiled, Refusal, Shape
from zerolab.models.tokenizer import Tokenizer
from zerolab.training.contract.records import ModelKind
from zerolab.training.errors import UntrainableError
from zerolab.training.model.stored_weights import quantization_of

# vLLM or Unsloth keep the types that begin so out of fp16, in which they overflow.
_OVERFLOW_FP16 = ("gemma2", "gemma3", "gemma4", "glm4", "gpt_oss", "qwen3_5", "qwen3_moe")


@dataclass(frozen=True)
class Model:
    kind: ModelKind
    revision: str | None = None
    config: dict[str, Any] = field(default_factory=dict)
    """Its config.json, or nothing if that could not be read from here."""
    tokenizer: Tokenizer | None = None
    profiled: Profiled | None = None
    """For a model outside our families."""
    adapter: dict[str, Any] = field(default_factory=dict)
    """The keys of `lora` that the run's `lora.adapter` fixes, if it could be read from here."""

    @property
    def is_on_lab(self) -> bool:
        """Whether it lies under /shared, where only a submission can read it."""
        return self.kind != "hub" and not self.config

    @cached_property
    def refusal(self) -> Refusal | None:
        try:
            quantization_of(self.config)
        except UntrainableError as error:
            return Refusal(error.reason, error.fix)
        return self.profiled.refusal if self.profiled else None

    @cached_property
    def shape(self) -> Shape | None:
        """None if memory cannot be checked."""
        if self.refusal:
            return None
        return self.profiled.shape if self.profiled else family_shape(self.config)

    @property
    def why_no_shape(self) -> str:
        """A clause to follow "memory was not checked:", or nothing if there is a shape."""
        if self.shape:
            return ""
        unread = "the model's config.json could not be read from here"
        return self.refusal.reason if self.refusal else unread

    @property
    def in_4_bits(self) -> dict[str, Any]:
        """bitsandbytes' settings, if that is how it is published."""
        found = {} if self.refusal else quantization_of(self.config)
        return found if found.get("load_in_4bit") else {}

    @property
    def overflows_fp16(self) -> bool:
        types = (str(part.get("model_type")) for part in self._parts)
        return any(name.startswith(_OVERFLOW_FP16) for name in types)

    @property
    def hidden_size(self) -> int | None:
        return self._number("hidden_size", "n_embd", "d_model")

    @property
    def max_length(self) -> int | None:
        return self._number("max_position_embeddings", "n_positions", "max_seq_len")

    @property
    def _parts(self) -> list[dict[str, Any]]:
        """A multimodal model has its language model's keys in a section."""
        text = self.config.get("text_config")
        return [text, self.config] if isinstance(text, dict) else [self.config]

    def _number(self, *keys: str) -> int | None:
        values = (part.get(key) for part in self._parts for key in keys)
        return next((value for value in values if type(value) is int and value > 0), None)
