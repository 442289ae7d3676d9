"""zerolab infer"""

import asyncio
import contextlib
import json
import signal
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from zerolab.cli.output import JsonOption, err, out, print_json
from zerolab.errors import UsageError

if TYPE_CHECKING:
    from zerolab.infer import Summary

_CTRL_C = 130
_LINE_EVERY_S = 10


def infer(
    prompts: Annotated[
        Path, typer.Argument(metavar="PROMPTS", help="Text lines, JSON Lines or CSV.")
    ],
    url: Annotated[str, typer.Option(help="The endpoint, like http://127.0.0.1:8000/v1.")],
    model: Annotated[str, typer.Option(help="Its name there.")],
    file: Annotated[
        Path, typer.Option("--out", metavar="FILE", help="JSON Lines. A rerun completes it.")
    ],
    concurrency: Annotated[int, typer.Option(help="Requests in flight.")] = 8,
    requests_per_minute: Annotated[float | None, typer.Option(help="With retries.")] = None,
    timeout: Annotated[float, typer.Option(help="Seconds for one attempt.")] = 300,
    retries: Annotated[int, typer.Option(help="After 429, 5xx or a time-out.")] = 10,
    price_in: Annotated[float | None, typer.Option(help="Of a million prompt tokens.")] = None,
    price_out: Annotated[float | None, typer.Option(help="Of a million generated ones.")] = None,
    budget: Annotated[float | None, typer.Option(help="Stop once FILE has cost this.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="Of each answer.")] = None,
    temperature: Annotated[float | None, typer.Option(help="Default: the endpoint's.")] = None,
    system: Annotated[str | None, typer.Option(help="For prompts that have none.")] = None,
    completions: Annotated[
        bool, typer.Option("--completions", help="Use /completions, and not chat.")
    ] = False,
    extra: Annotated[
        str, typer.Option(metavar="JSON", help='More keys to send, like {"priority": "low"}.')
    ] = "{}",
    force: Annotated[
        bool,
        typer.Option("--force", help="Drop FILE's answers to other prompts, settings or URLs."),
    ] = False,
    same_endpoint: Annotated[
        bool,
        typer.Option("--same-endpoint", help="Keep FILE's answers: only the URL has changed."),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Send a file of prompts to any endpoint with OpenAI's protocol. The key: OPENAI_API_KEY."""
    from zerolab.infer import Client

    client = Client(
        url,
        model,
        concurrency=concurrency,
        requests_per_minute=requests_per_minute,
        timeout_s=timeout,
        retries=retries,
        price_in=price_in,
        price_out=price_out,
        budget=budget,
        max_tokens=max_tokens,
        temperature=temperature,
        system=system,
        completions=completions,
        extra=_object(extra),
    )
    if (price_in is None) != (price_out is None):
        missing = "--price-in" if price_in is None else "--price-out"
        err.print(f"Note: without {missing}, the cost takes those tokens for free.")
    if file.suffix.lower() in (".csv", ".tsv"):
        err.print(f"Note: {file} gets JSON Lines, whatever its name.")
    try:
        with _progress() as progress:
            run = client.run_async(
                prompts, file, force=force, same_endpoint=same_endpoint, progress=progress
            )
            summary = asyncio.run(_until_sigterm(run))
    except (KeyboardInterrupt, asyncio.CancelledError):
        err.print(f"Stopped. {file} has what was answered; the same command sends the rest.")
        raise typer.Exit(_CTRL_C) from None
    if as_json:
        print_json(summary.as_json())
    else:
        _print(summary, file)
    if summary.stopped:
        unsent = f" with {summary.unsent:,} unsent" if summary.unsent else ""
        err.print(f"Stopped{unsent}: {summary.stopped}")
    raise typer.Exit(summary.stopped.exit_code if summary.stopped else int(not summary.ok))


async def _until_sigterm(run: Awaitable["Summary"]) -> "Summary":
    """Cancels it as Ctrl-C does, but not by way of SIGINT, which a background job ignores."""
    task = asyncio.ensure_future(run)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    return await task


def _object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(content := json.loads(text), dict):
            json.dumps(content, allow_nan=False)
            return content
    raise UsageError("--extra is not a JSON object", """write it like --extra '{"seed": 1}'""")


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal, and elsewhere a line every few seconds."""
    from rich import progress

    columns = (progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn())
    printed = time.monotonic()
    with progress.Progress(*columns, console=err, disable=not err.is_terminal) as bar:
        task = bar.add_task("", total=None, visible=False)

        def update(done: int, total: int) -> None:
            nonlocal printed
            bar.update(task, completed=done, total=total, visible=True)
            if not err.is_terminal and time.monotonic() > printed + _LINE_EVERY_S:
                printed = time.monotonic()
                err.print(f"{done:,} of {total:,} prompts")

        yield update


def _print(summary: "Summary", file: Path) -> None:
    if not summary.requests:
        return
    earlier = f" ({summary.reused:,} by an earlier run)" if summary.reused else ""
    answered = summary.requests - summary.failed
    out.print(f"{answered:,} answered{earlier} and {summary.failed:,} failed, in {file}")
    if summary.latency_s:
        times = (f"{name} {seconds:.2f} s" for name, seconds in summary.latency_s.items())
        out.print(f"Latency: {', '.join(times)}")
    out.print(f"Tokens: {summary.prompt_tokens:,} in, {summary.completion_tokens:,} out")
    if summary.cost is not None:
        out.print(f"Cost: {summary.cost:,.{2 if summary.cost >= 1 else 6}f}")
    if summary.without_usage:
        out.print(f"Those leave out {summary.without_usage:,} result(s) that came with no counts.")
    if first := next((result for result in summary.results if result.error), None):
        out.print(f"The first failure, at index {first.index}: {first.error}")
        out.print("The same command tries the failed ones again.")
