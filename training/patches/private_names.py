"""Values that a library has no public name for."""

from typing import Any


def loss_scale(engine: Any) -> float:
    """fp16's current one. DeepSpeed's public `loss_scale()` is the config's, and 0 if dynamic."""
    return float(engine._get_optimizer_loss_scale() or 1.0)


def attention_implementation(config: Any) -> str:
    """transformers has `set_attn_implementation`, and no getter."""
    name: str = config._attn_implementation
    return name


def from_config(kind: Any, config: Any, dtype: Any) -> Any:
    """With random weights. Only the Auto classes have this in public, and they choose the class."""
    return kind._from_config(config, dtype=dtype)
