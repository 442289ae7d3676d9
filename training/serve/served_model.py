"""What a served name brings of its own: a tokenizer, a chat template and stop tokens."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers

from zerolab.training.contract.serving import Serving
from zerolab.training.serve.protocol import AnyRequest, ChatRequest, RefusalError

# These are arguments of the renderer itself, or come from other parameters.
_NOT_FOR_REQUESTS = frozenset(
    ("messages", "tools", "documents", "chat_template", "tokenize", "add_generation_prompt")
)


@dataclass(frozen=True)
class ServedModel:
    tokenizer: Any
    stop_tokens: list[int]
    adapter: Path | None

    @cached_property
    def template(self) -> str:
        """Empty if it has none."""
        return str(self.tokenizer.get_chat_template()) if self.tokenizer.chat_template else ""

    def reads(self, variable: str) -> bool:
        return bool(re.search(rf"\b{re.escape(variable)}\b", self.template))

    def check(self, request: AnyRequest) -> None:
        """A template passes over a variable that it does not know."""
        for key in request.chat_template_kwargs if isinstance(request, ChatRequest) else ():
            if key in _NOT_FOR_REQUESTS or not self.reads(key):
                message = (
                    f"chat_template_kwargs: the chat template of {request.model} has no "
                    f"setting {key[:200]!r}; leave it out."
                )
                raise RefusalError(400, message, "unsupported_parameter", "chat_template_kwargs")


def served_models(settings: Serving) -> dict[str, ServedModel]:
    base = Path(settings.model_path)
    return {
        name: _read(base, Path(adapter) if adapter else None)
        for name, adapter in settings.adapters.items()
    }


def _read(base: Path, adapter: Path | None) -> ServedModel:
    def nearest(*names: str) -> Path:
        """A run's adapter has the tokenizer and the stop tokens that it was trained with."""
        files = (folder / name for folder in (adapter or base, base) for name in names)
        return next(filter(Path.exists, files), base / "config.json")

    tokenizer = transformers.AutoTokenizer.from_pretrained(nearest("tokenizer_config.json").parent)
    named = json.loads(nearest("generation_config.json").read_bytes()).get("eos_token_id")
    # Training ends each row with the tokenizer's, which the model's own list may lack.
    stops = {tokenizer.eos_token_id, *(named if isinstance(named, list) else [named])}
    known = sorted(stop for stop in stops if stop is not None and 0 <= stop < len(tokenizer))
    return ServedModel(tokenizer, known, adapter)
