"""What a plan must know of a model's tokenizer, read from its files without transformers."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from zerolab.errors import UsageError

TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.json", "chat_template.*")

Read = Callable[[str], bytes]
"""The content of a file beside config.json, or nothing if there is none."""


@dataclass(frozen=True)
class Tokenizer:
    size: int | None
    """Without added tokens, for which a model may rightly have no rows. None if not known."""
    has_chat_template: bool


def beside(config: Path) -> Read:
    def read(name: str) -> bytes:
        return file.read_bytes() if (file := config.with_name(name)).is_file() else b""

    return read


def read_tokenizer(read: Read) -> Tokenizer | None:
    """None if the folder has no tokenizer."""

    def content(name: str) -> dict[str, Any]:
        try:
            found = from_json(read(name).decode("utf-8-sig") or "{}")
        except ValueError as error:
            message = f"the model's {name} is not JSON: {error}"
            raise UsageError(message, "mend it, or copy it afresh") from None
        return found if isinstance(found, dict) else {}

    settings, whole = content("tokenizer_config.json"), content("tokenizer.json")
    vocabulary = (whole.get("model") or {}).get("vocab") or content("vocab.json")
    if not (settings or vocabulary):
        return None
    template = settings.get("chat_template") or read("chat_template.jinja")
    return Tokenizer(len(vocabulary) or None, bool(template or read("chat_template.json")))
