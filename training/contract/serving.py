"""A model server's settings."""

import hashlib
from typing import Literal

from zerolab.training.contract.records import Record

SERVE_PORT = 8000
PAGE_TOKENS = 32
"""A server's cache is handed out in pages."""
STEP_TOKENS = 256
"""The most tokens of prompts that a server reads in one step."""
VLLM_STEP_TOKENS = 2048

EngineName = Literal["vllm", "transformers"]


class Serving(Record):
    name: str = ""
    model_path: str = ""
    adapter_path: str | None = None
    others: dict[str, str | None] = {}  # noqa: RUF012
    """More names, each with its adapter's folder, or with None for the base."""
    engine: EngineName = "transformers"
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
    idle_s: int | None = None
    """It ends after so long without a request."""
    # For vLLM alone.
    quantization: Literal["fp8"] | None = None
    tensor_parallel: int = 1
    """Over how many cards each layer is split. The layers are divided among the others."""
    gpu_memory_share: float = 0.9
    cache_bytes: int = 0
    """On a CPU."""
    tool_parser: str | None = None
    reasoning_parser: str | None = None

    @property
    def adapters(self) -> dict[str, str | None]:
        """Every name that is served."""
        return {self.name: self.adapter_path, **self.others}

    @property
    def max_body_bytes(self) -> int:
        return max(2**20, 32 * self.context)

    @staticmethod
    def in_pages(tokens: int) -> int:
        return -(-tokens // PAGE_TOKENS) * PAGE_TOKENS


def key_digest(key: str) -> str:
    """All that is stored of a server's API key."""
    return hashlib.sha256(key.encode()).hexdigest()
