"""Measures `zerolab serve --here`: with and without batching, and at ten times its capacity.

With vLLM, it also measures what the gate costs.

The model is the demo's, which `make lab-setup` or `demo/fetch_model.py` downloads. The exit code
is 1 if a target is missed.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import secrets
import signal
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import aiohttp
import psutil

from zerolab.training.contract.records import ModelSource
from zerolab.training.model import download

ROOT = Path(__file__).parent.parent
CONCURRENCY = 16
ANSWER_TOKENS = 32
LEAST_GAIN = 4
MOST_GATE_COST = 0.05
OVERLOAD = 10
MOST_GROWTH = 0.05
HIGH_SHARE = 0.03
"""At ten times the capacity, these alone take about a third of it."""
_KEY = "benchmark"
_VLLM = "http://vllm/v1"
_NOTES = (ROOT / "data/lab-notes.jsonl").read_text("utf-8").splitlines()
PROMPTS = [json.loads(line)["text"] for line in _NOTES]
MIB = 2**20


@dataclass(frozen=True)
class Outcome:
    status: int | str
    seconds: float
    tokens: int
    priority: str


@dataclass(frozen=True)
class Server:
    url: str
    model: str
    process: psutil.Process

    @property
    def vllm_socket(self) -> str | None:
        words = (
            word for child in self.process.children(recursive=True) for word in child.cmdline()
        )
        return next((w.removeprefix("--uds=") for w in words if w.startswith("--uds=")), None)

    def memory_bytes(self) -> dict[str, int]:
        """Resident, without the pages of mapped libraries."""
        sizes: Counter[str] = Counter()
        for child in self.process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                memory = child.memory_info()
                sizes["all"] += memory.rss - memory.shared
                sizes["resident"] += memory.rss
        return sizes


@contextlib.contextmanager
def _command(model: Path, *options: str) -> Iterator["subprocess.Popen[str]"]:
    stack = ROOT / "stacks/Pulumi.local.yaml"
    with (
        tempfile.TemporaryDirectory(prefix="zerolab-benchmark-") as runs,
        subprocess.Popen(
            ["zerolab", "serve", stack, model, "--here", "--output", runs, "--json", *options],
            env={**os.environ, "ZEROLAB_API_KEY": _KEY},
            stdout=subprocess.PIPE,
            text=True,
        ) as process,
    ):
        yield process


@contextlib.asynccontextmanager
async def _serving(
    model: Path, *options: str
) -> AsyncIterator[tuple[Server, aiohttp.ClientSession]]:
    with _command(model, "--port", "0", *options) as process:
        try:
            assert process.stdout
            told = json.loads("".join(iter(process.stdout.readline, "}\n")) + "}")
            if not told["ok"]:
                raise SystemExit(told["problems"][0]["message"])
            async with aiohttp.ClientSession(
                headers={"Authorization": f"Bearer {_KEY}"}, connector=aiohttp.TCPConnector(limit=0)
            ) as http:
                yield Server(told["url"], told["model"], psutil.Process(process.pid)), http
        finally:
            process.send_signal(signal.SIGINT)


async def _ask(
    server: Server, http: aiohttp.ClientSession, number: int, priority: str = ""
) -> Outcome:
    body: dict[str, object] = {"model": server.model, "prompt": PROMPTS[number % len(PROMPTS)]}
    body |= {"priority": priority} if priority else {}
    # Straight to vLLM, with no shared prefixes either.
    body |= {"cache_salt": secrets.token_hex(8)} if server.url == _VLLM else {}
    body |= {"max_tokens": ANSWER_TOKENS, "temperature": 0.7, "seed": number}
    began = time.monotonic()
    try:
        async with http.post(f"{server.url}/completions", json=body) as reply:
            text = await reply.text()
            tokens = json.loads(text)["usage"]["completion_tokens"] if reply.ok else 0
            is_bare = reply.status == 429 and "Retry-After" not in reply.headers
            status = "429 without Retry-After" if is_bare else reply.status
    except (aiohttp.ClientError, TimeoutError) as error:
        status, tokens = type(error).__name__, 0
    return Outcome(status, time.monotonic() - began, tokens, priority)


async def _throughput(
    server: Server, http: aiohttp.ClientSession, requests: int, count: int = 3
) -> tuple[float, float]:
    """Tokens and requests a second, the medians of `count` rounds."""

    async def client(numbers: Iterator[int]) -> list[Outcome]:
        return [await _ask(server, http, number) for number in numbers]

    await _ask(server, http, 0)
    rounds = []
    for _ in range(count):
        numbers, began = iter(range(requests)), time.monotonic()
        lists = await asyncio.gather(*(client(numbers) for _ in range(CONCURRENCY)))
        seconds, outcomes = time.monotonic() - began, [o for each in lists for o in each]
        assert {outcome.status for outcome in outcomes} == {200}
        rounds.append((sum(outcome.tokens for outcome in outcomes) / seconds, requests / seconds))
    print(f"  {server.url}: {', '.join(f'{tokens:.0f}' for tokens, _ in rounds)} tokens/s")
    return sorted(rounds)[count // 2]


async def _overload(server: Server, http: aiohttp.ClientSession, rate: float, seconds: int) -> bool:
    """Requests arrive at random, whether or not earlier ones have been answered."""
    chance = random.Random(0)
    tasks: list[asyncio.Task[Outcome]] = []
    memory: list[dict[str, int]] = []
    began = due = time.monotonic()
    while due < began + seconds:
        await asyncio.sleep(max(0, due - time.monotonic()))
        priority = "high" if chance.random() < HIGH_SHARE else "low"
        tasks.append(asyncio.create_task(_ask(server, http, len(tasks), priority)))
        due += chance.expovariate(rate)
        if time.monotonic() > began + seconds * (len(memory) + 1) / 12:
            memory.append(await asyncio.to_thread(server.memory_bytes))
    outcomes = await asyncio.gather(*tasks)
    statuses = Counter(outcome.status for outcome in outcomes)
    print(f"Overload: {rate:.0f} requests/s for {seconds} s; statuses {dict(statuses)}")
    for priority in "high", "low":
        own = [outcome for outcome in outcomes if outcome.priority == priority]
        times = [outcome.seconds for outcome in own if outcome.status == 200]
        p50, p95 = (statistics.quantiles(times, n=20)[index] for index in (9, 18))
        print(
            f"  {priority}: {len(times)} of {len(own)} answered, p50 {p50:.1f} s, p95 {p95:.1f} s"
        )
    refusals = [outcome.seconds for outcome in outcomes if outcome.status == 429]
    print(f"  a 429 takes {statistics.median(refusals) * 1000:.0f} ms (median)")
    sizes = [sample["all"] for sample in memory]
    print(f"  memory of all processes: {', '.join(str(size // MIB) for size in sizes)} MiB")
    print(f"  with their libraries: {max(sample['resident'] for sample in memory) // MIB} MiB")
    return set(statuses) <= {200, 429} and max(sizes) <= sizes[1] * (1 + MOST_GROWTH)


async def _gate_cost(server: Server, http: aiohttp.ClientSession, socket: str) -> float:
    """Rounds through the gate and straight to vLLM take turns, so that both meet the same load."""
    async with aiohttp.ClientSession(connector=aiohttp.UnixConnector(socket, limit=0)) as direct:
        ways = (server, http), (replace(server, url=_VLLM), direct)
        pairs = [
            [(await _throughput(*way, 3 * CONCURRENCY, 1))[0] for way in ways] for _ in range(5)
        ]
    cost = statistics.median(1 - gated / own for gated, own in pairs)
    print(f"The gate costs {cost:.1%} of vLLM's own tokens a second")
    return cost


async def measure(model: Path, seconds: int, *options: str) -> bool:
    print(f"On {os.cpu_count()} cores, {CONCURRENCY} clients, answers of {ANSWER_TOKENS} tokens")
    async with _serving(model, "--max-batch", "1", *options) as (server, http):
        alone, _ = await _throughput(server, http, CONCURRENCY)
    async with _serving(model, *options) as (server, http):
        batched, capacity = await _throughput(server, http, 4 * CONCURRENCY)
        print(f"Without batching {alone:.0f} tokens/s, with {batched:.0f}: {batched / alone:.1f}x")
        cost = await _gate_cost(server, http, socket) if (socket := server.vllm_socket) else 0
        holds = await _overload(server, http, OVERLOAD * capacity, seconds)
    return holds and batched / alone >= LEAST_GAIN and cost < MOST_GATE_COST


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a model's folder")
    parser.add_argument("--seconds", type=int, default=120, help="of the overload")
    parser.add_argument("--engine", choices=("vllm", "transformers"))
    options = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    [(name, locked)] = json.loads((ROOT / "stacks/local.lock.json").read_bytes())["models"].items()
    demo = ModelSource(name=name, kind="hub", revision=locked["revision"])
    model = options.model.absolute() if options.model else download.download(demo)
    engine = ["--engine", options.engine] if options.engine else []
    raise SystemExit(not asyncio.run(measure(model, options.seconds, *engine)))


if __name__ == "__main__":
    main()
