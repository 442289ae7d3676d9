"""Starts and ends `vllm serve`."""

import asyncio
import contextlib
import json
import math
import os
import re
import sys
from collections.abc import AsyncIterator
from pathlib import Path

import psutil

from zerolab.training.contract.serving import VLLM_STEP_TOKENS, Serving
from zerolab.training.model.adapter_config import CONFIG_FILE

BASE = "<base>"
"""vLLM's name for a base that only carries adapters. The gate does not offer it."""
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_VARIABLES = {
    # It reports nothing, asks no hub, and does not probe for this machine's address.
    **dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE"), "1"),
    **dict.fromkeys(("VLLM_HOST_IP", "VLLM_LOOPBACK_IP"), "127.0.0.1"),
    **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
    "VLLM_ENGINE_READY_TIMEOUT_S": "3600",  # large weights come slowly over NFS
    "VLLM_API_KEY": "",  # the gate has the key
}
_ERROR = re.compile(r"\b\w*(?:Error|Exception): \S.*|error: \S.*|Value error, \S.*")
_CONSEQUENCE = re.compile(r"initialization failed|See root cause|validation errors? for")
_STOP_S = 3
_CPU_BLOCK_TOKENS = 128


def arguments(settings: Serving, gpus: int, parsers: dict[str, str | None]) -> list[str]:
    """`parsers` has vLLM's options for them."""
    adapters = {name: path for name, path in settings.adapters.items() if path}
    options: dict[str, object] = {
        "served-model-name": next((n for n in settings.adapters if n not in adapters), BASE),
        "dtype": _DTYPES[settings.precision],
        "quantization": settings.quantization and "fp8_per_tensor",
        "max-model-len": settings.context,
        "max-num-seqs": settings.max_batch,
        "max-num-batched-tokens": max(VLLM_STEP_TOKENS, settings.max_batch),
        "generation-config": "vllm",  # OpenAI's defaults, and not the model's
        # As in training, also for a model that brings Mistral's own formats.
        "tokenizer-mode": "hf",
        "config-format": "hf",
        "chat-template-content-format": "string",
        **parsers,
    }
    flags = ["language-model-only", "enable-per-request-metrics", "disable-uvicorn-access-log"]
    flags.append("trust-request-chat-template")  # only the gate sends one
    if gpus:
        options["tensor-parallel-size"] = settings.tensor_parallel
        options["pipeline-parallel-size"] = gpus // settings.tensor_parallel
        options["gpu-memory-utilization"] = settings.gpu_memory_share
    else:
        # It rounds a context up to whole blocks, and keeps one more block empty.
        spare = 2 * _CPU_BLOCK_TOKENS / (settings.cache_tokens or settings.context)
        options["kv-cache-memory-bytes"] = math.ceil(settings.cache_bytes * (1 + spare))
    if parsers["tool-call-parser"]:
        flags.append("enable-auto-tool-choice")
    modules = [json.dumps({"name": name, "path": path}) for name, path in adapters.items()]
    if adapters:
        rank = max(json.loads(Path(p, CONFIG_FILE).read_bytes())["r"] for p in adapters.values())
        options["max-lora-rank"] = next(most for most in _LORA_RANKS if most >= rank)
        options["max-loras"] = len(adapters)
        flags += ["enable-lora", "lora-modules"]
    named = [f"--{key}={value}" for key, value in options.items() if value is not None]
    return [settings.model_path, *named, *(f"--{flag}" for flag in flags), *modules]


class Process:
    def __init__(self, child: asyncio.subprocess.Process) -> None:
        self._child = child
        self._errors = asyncio.create_task(self._copy_output())

    def is_running(self) -> bool:
        return self._child.returncode is None

    async def _copy_output(self) -> str:
        """To the job's log. Returns the last error that is not merely the result of another."""
        assert self._child.stdout
        last = ""
        async for raw in self._child.stdout:
            sys.stdout.write(line := raw.decode(errors="replace"))
            sys.stdout.flush()
            if (found := _ERROR.search(line)) and not _CONSEQUENCE.search(line):
                last = found[0][:400]
        return last

    async def why_ended(self) -> str:
        if await self._child.wait() == -9:
            return "it was killed, most often for memory"
        return await self._errors or f"it ended with status {self._child.returncode}"


@contextlib.asynccontextmanager
async def running(arguments: list[str], socket: Path) -> AsyncIterator[Process]:
    child = await asyncio.create_subprocess_exec(
        *("vllm", "serve", *arguments, f"--uds={socket}"),
        env={**os.environ, **_VARIABLES},
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        limit=2**24,
    )
    try:
        yield Process(child)
    finally:
        await _end(child)


async def _end(child: asyncio.subprocess.Process) -> None:
    """With its workers, which would keep their GPUs' memory."""
    with contextlib.suppress(psutil.NoSuchProcess):
        family = [parent := psutil.Process(child.pid), *parent.children(recursive=True)]
        parent.terminate()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(child.wait(), _STOP_S)
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
