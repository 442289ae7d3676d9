"""A model server's settings."""

import hashlib
from typing import Literal

from zerolab.training.contract.records import Record

SERVE_PORT = 8000
PAGE_TOKENS = 32
"""A server's cache is handed out in pages."""
STEP_TOKENS = 256
"""The most tokens of prompts that a server reads in one step."""


class Serving(Record):
    name: str = ""
    model_path: str = ""
    adapter_path: str | None = None
    precision: Literal["bf16", "fp16", "fp32"] = "fp32"
    key_digest: str = ""
    host: str = "127.0.0.1"
    port: int = SERVE_PORT
    context: int = 0
    """The most tokens of a prompt and its answer together."""
    cache_tokens: int = 0
    max_batch: int = 16
    max_wait_ms: int = 10
    latency_target_ms: int = 250
    max_queue: int = 64

    @property
    def max_body_bytes(self) -> int:
        return max(2**20, 32 * self.context)

    @staticmethod
    def in_pages(tokens: int) -> int:
        return -(-tokens // PAGE_TOKENS) * PAGE_TOKENS


def key_digest(key: str) -> str:
    """All that is stored of a server's API key, since members can read each other's contracts."""
    return hashlib.sha256(key.encode()).hexdigest()
