"""Values that a library has no public name for."""

from typing import Any


def loss_scale(engine: Any) -> float:
    """fp16's current one. DeepSpeed's public `loss_scale()` is the config's, and 0 if dynamic."""
    return float(engine._get_optimizer_loss_scale() or 1.0)


def attention_implementation(model: Any) -> str:
    """transformers has `set_attn_implementation`, and no getter."""
    name: str = model.config._attn_implementation
    return name
