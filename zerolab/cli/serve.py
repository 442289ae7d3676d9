"""zerolab serve"""

import contextlib
import os
import secrets
import shlex
import signal
import socket
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NoReturn

import typer

from zerolab.cli.following import PriorityOption, log_command, while_running
from zerolab.cli.output import (
    HereOption,
    JsonOption,
    RunsFolderOption,
    TargetArgument,
    err,
    out,
    print_json,
    transfer_progress,
)
from zerolab.errors import UsageError, ZerolabError
from zerolab.lab.problems import BadValueError
from zerolab.lab.stack import Stack
from zerolab.lab.units import format_duration, parse_duration
from zerolab.plan.fit.reservation import Wish
from zerolab.plan.fit.serving import ServerPlan
from zerolab.training.contract.folder import LOG_FILE
from zerolab.training.contract.jobs import Serve
from zerolab.training.contract.serving import SERVE_PORT, EngineName, Serving, key_digest

if TYPE_CHECKING:
    from zerolab.jobs.server_plans import Asked
    from zerolab.jobs.submissions import Ref, State
    from zerolab.jobs.target import Target

KEY_VARIABLE = "ZEROLAB_API_KEY"
_USUAL = Serving()
_IDLE = "1h"
_PARSER = "vLLM's parser for {}, or `none`. Default: the one that suits the chat template."
_NO_FILE = Stack("", Path("serve"), Path())
"""A server has no lab file or run file, and no relative paths."""


@dataclass(frozen=True)
class _Endpoint:
    url: str
    models: list[str]
    api_key: str | None
    """Only one that was made for this server, which nothing stores."""
    cluster_url: str | None = None


def serve(
    stack: TargetArgument = None,
    which: Annotated[
        str | None,
        typer.Argument(
            metavar="RUN", help="A run, a submission's id, a model's folder or a hub model."
        ),
    ] = None,
    others: Annotated[
        list[str] | None,
        typer.Option(
            "--with",
            metavar="RUN",
            help="Another LoRA run of the same base, or `base`. The base is then served too.",
        ),
    ] = None,
    here: HereOption = False,
    output: RunsFolderOption = None,
    host: Annotated[str, typer.Option(help="Where to listen on this computer.")] = _USUAL.host,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = SERVE_PORT,
    context: Annotated[
        int | None,
        typer.Option(
            min=16,
            max=2**24,
            help="Tokens of a prompt and its answer. Default: the model's, up to 4096.",
        ),
    ] = None,
    max_batch: Annotated[
        int, typer.Option(min=1, max=1024, help="The most requests that are generated together.")
    ] = _USUAL.max_batch,
    max_wait_ms: Annotated[
        int, typer.Option(min=0, max=60_000, help="How long an idle server waits for a batch.")
    ] = _USUAL.max_wait_ms,
    latency_target_ms: Annotated[
        int, typer.Option(min=1, help="The time between two tokens, to which the batch adapts.")
    ] = _USUAL.latency_target_ms,
    max_queue: Annotated[
        int, typer.Option(min=1, max=10_000, help="Requests that may wait. Others get 429.")
    ] = _USUAL.max_queue,
    engine: Annotated[
        EngineName | None, typer.Option(help="Default: vllm on GPUs, transformers on a CPU.")
    ] = None,
    gpus: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Of one node. Default: the fewest that fit."),
    ] = None,
    quantization: Annotated[
        Literal["fp8"] | None, typer.Option(help="Halves the weights as they are loaded.")
    ] = None,
    tool_parser: Annotated[
        str | None, typer.Option(metavar="NAME", help=_PARSER.format("tool calls"))
    ] = None,
    reasoning_parser: Annotated[
        str | None, typer.Option(metavar="NAME", help=_PARSER.format("reasoning"))
    ] = None,
    idle: Annotated[
        str | None,
        typer.Option(
            metavar="T",
            help=f"It ends after so long without a request; or `off`. Default on a lab: {_IDLE}.",
        ),
    ] = None,
    node: Annotated[str | None, typer.Option(help="The lab's node to serve on.")] = None,
    time: Annotated[
        str | None, typer.Option(metavar="T", help="After which it ends. Default: the lab's limit.")
    ] = None,
    priority: PriorityOption = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Leave it running on the lab, once it answers.")
    ] = False,
    attach: Annotated[
        bool, typer.Option("--attach", help="Bring a running one to this computer's port.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say whether it fits, and start nothing.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Serve a run's model with OpenAI's protocol, until Ctrl-C."""
    from zerolab.jobs.server_plans import Asked
    from zerolab.jobs.target import find_target

    if here + detach + attach > 1 or (output and not here) or (here and (node or time or priority)):
        raise UsageError(
            "--here, --detach and --attach exclude each other; --output needs --here; "
            "and --node, --time and --priority are for the lab"
        )
    # However this command ends, the server must not keep its GPU by mistake.
    for ending in signal.SIGTERM, signal.SIGHUP:
        signal.signal(ending, signal.default_int_handler)
    target = find_target(stack, which, here, output)
    if attach:
        _attach(target, host, port, as_json)
    key, made = _key()
    settings = Serving(
        key_digest=key_digest(key),
        host=host,
        port=port,
        max_batch=max_batch,
        max_wait_ms=max_wait_ms,
        latency_target_ms=latency_target_ms,
        max_queue=max_queue,
        idle_s=_idle_s(idle or ("off" if here else _IDLE)),
        quantization=quantization,
        tool_parser=tool_parser,
        reasoning_parser=reasoning_parser,
    )
    asked = Asked(settings, context, engine, gpus)
    how = _How(others or [], key if made else None, dry_run, as_json)
    if here:
        _serve_here(target, asked, how)
    _serve_on_lab(target, Wish(1, node, time, priority or "normal"), detach, asked, how)


@dataclass(frozen=True)
class _How:
    others: list[str]
    new_key: str | None
    dry_run: bool
    as_json: bool


def _idle_s(written: str) -> int | None:
    try:
        return None if written == "off" else parse_duration(written)
    except BadValueError as error:
        raise UsageError(f"--idle: {error}", f"{error.fix}, or off") from None


def _key() -> tuple[str, bool]:
    """Returns the API key, and whether it was generated."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"{KEY_VARIABLE} cannot be sent in a header", "use one line of ASCII")
    return (key, False) if key else (f"zl-{secrets.token_urlsafe(24)}", True)


def _url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


def _show_plan(job: Serve, plan: ServerPlan, how: _How) -> None:
    settings, needs, gpus = plan.settings, plan.needs, job.workers * (job.accelerator == "gpu")
    if how.dry_run and how.as_json:
        sizes = needs and {**asdict(needs), "total_bytes": needs.total_bytes}
        shown = settings.model_dump(exclude={"key_digest"})
        print_json(
            {
                "ok": True,
                "problems": [],
                "notes": plan.notes,
                **shown,
                "gpus": gpus,
                "memory": sizes,
            }
        )
    else:
        (out if how.dry_run else err).print(
            f"{job.headline['serves']} in {settings.quantization or settings.precision}, by "
            f"{settings.engine}, with a context of {settings.context} tokens and a cache of "
            f"{settings.cache_tokens}{f', needs {needs}' if needs else ''}"
            f"{f' on each of {gpus} GPUs' if gpus > 1 else ''}."
        )
        if settings.idle_s:
            err.print(f"It ends after {format_duration(settings.idle_s)} without a request.")
        for note in plan.notes:
            err.print(f"Note: {note}")
    if how.dry_run:
        raise typer.Exit


def _announce(ref: "Ref", endpoint: _Endpoint, as_json: bool, ending: str) -> None:
    if as_json:
        names = {"run": ref.run, "submission": ref.id, "model": endpoint.models[0]}
        print_json({"ok": True, **names, **asdict(endpoint)})
    else:
        out.print(f"Serving {', '.join(endpoint.models)} at {endpoint.url}")
        if endpoint.api_key:
            out.print(f"Its key, which is shown only now: export OPENAI_API_KEY={endpoint.api_key}")
    err.print(ending)


def _until_ended(states: Iterable["State"]) -> NoReturn:
    last = next(state for state in states if state.ended)
    err.print(f"The server {last.status}. {last.message.partition(';')[0]}")
    raise typer.Exit(int(last.status == "failed"))


def _serve_here(target: "Target", asked: "Asked", how: _How) -> NoReturn:
    from zerolab.jobs import exports, server_plans, servers
    from zerolab.jobs.backends.local import process

    process.require_extra("serving")
    with target.open() as backend:
        export = exports.find_export(backend, target.run, how.others)
    if not how.dry_run:
        with servers.listen(asked.settings.host, asked.settings.port) as trial:
            url, (host, port, *_) = _url(trial), trial.getsockname()
        asked = replace(
            asked, settings=asked.settings.model_copy(update={"host": host, "port": port})
        )
    contract, plan = server_plans.plan_here(export, asked)
    _show_plan(contract.run, plan, how)
    ref = process.prepare(_NO_FILE, contract, target.runs_folder)
    with (
        contextlib.suppress(KeyboardInterrupt),
        contextlib.closing(process.run_here(ref)) as states,
    ):
        next(while_running(states, "server", f"{ref.folder}/{LOG_FILE}"))
        endpoint = _Endpoint(url, list(plan.settings.adapters), how.new_key)
        _announce(ref, endpoint, how.as_json, "Ctrl-C stops it.")
        _until_ended(states)
    raise typer.Exit


def _serve_on_lab(
    target: "Target", wish: Wish, detach: bool, asked: "Asked", how: _How
) -> NoReturn:
    from zerolab.jobs import exports, server_plans, servers
    from zerolab.jobs.backends.cluster.submit import follow, read_limits, submit_run

    lab, kube = str(target.lab), target.kube
    limits, place = read_limits(kube), replace(_NO_FILE, name=lab)
    with target.open() as backend:
        export, user = exports.find_export(backend, target.run, how.others), backend.user
        if other := servers.running(backend, export.source.name or export.name):
            err.print(f"Note: {other.id} serves {export.name} already; --attach would use that.")
    contract, plan = server_plans.plan_on_lab(limits, user, export, asked, wish)
    _show_plan(contract.run, plan, how)
    listener = None if detach else servers.listen(asked.settings.host, asked.settings.port)
    with transfer_progress() as progress:
        ref = submit_run(kube, place, contract, limits, progress)
    word, inside, stays = shlex.quote(lab), servers.cluster_url(ref), False
    try:
        states = follow(kube, ref)
        next(while_running(states, "server", log_command(target, ref)))
        endpoint = _Endpoint(
            _url(listener) if listener else inside,
            list(plan.settings.adapters),
            how.new_key,
            inside,
        )
        if listener:
            servers.forward(kube, ref, listener)
            _announce(ref, endpoint, how.as_json, "Ctrl-C stops it, and frees its quota.")
            _until_ended(states)
        ways = (
            f"That address is for the lab's pods. From here: zerolab serve {word} {ref.id} --attach"
            f"\nStop it with: zerolab stop {word} {ref.id}"
        )
        _announce(ref, endpoint, how.as_json, ways)
        stays = True
    except KeyboardInterrupt:
        pass
    finally:
        with target.open() as backend:
            if not (stays or backend.look(ref).ended):
                backend.stop(ref)
                err.print(f"Stopped {ref.run} {ref.id}.")
    raise typer.Exit


def _attach(target: "Target", host: str, port: int, as_json: bool) -> NoReturn:
    from zerolab.jobs import servers
    from zerolab.jobs.backends.cluster.submit import follow

    kube, which = target.kube, target.run
    with target.open() as backend:
        if not (ref := servers.running(backend, which)):
            raise ZerolabError(f"{which} is not being served", "leave out --attach to start it")
        names = servers.served_names(backend, ref)
    with servers.listen(host, port) as listener, contextlib.suppress(KeyboardInterrupt):
        next(while_running(states := follow(kube, ref), "server", log_command(target, ref)))
        servers.forward(kube, ref, listener)
        endpoint = _Endpoint(_url(listener), names, None, servers.cluster_url(ref))
        _announce(ref, endpoint, as_json, "Ctrl-C leaves it running.")
        _until_ended(states)
    raise typer.Exit
