"""zerolab plan"""

from dataclasses import asdict, replace
from typing import Annotated, Any

import typer

from zerolab.cli.output import (
    EMPTY_PLAN,
    JsonOption,
    out,
    print_json,
    print_table,
    table,
)
from zerolab.errors import UsageError
from zerolab.lab.cards import CARDS, card_name
from zerolab.lab.problems import BadValueError
from zerolab.lab.run_file import RunFile, is_run_file
from zerolab.lab.stack import SHARED, find_stack
from zerolab.lab.units import format_duration, format_size, parse_size
from zerolab.plan.cluster.computer import Computer, computer_with
from zerolab.plan.cluster.kubernetes import KubernetesPlan, with_end_of_support
from zerolab.plan.cluster.nodes import NodePlan
from zerolab.plan.cluster.queue import queue_size
from zerolab.plan.cluster.resources import FILES, HEAD, SUBMITTER
from zerolab.plan.cluster.vms import VmPlan
from zerolab.plan.fit.choosing import Choice
from zerolab.plan.fit.runs import RunPlan
from zerolab.plan.load import load_plan
from zerolab.plan.memory.traced import trace_for
from zerolab.plan.planner import Plan
from zerolab.plan.published import QUOTA
from zerolab.plan.run.pods import worker_pod
from zerolab.plan.run.schedule import describe_schedule
from zerolab.plan.run_file import load_run_here


def plan(
    stack: Annotated[
        str, typer.Argument(metavar="STACK", help="A stack's name or file, or a run file.")
    ],
    gpu: Annotated[
        str | None,
        typer.Option(metavar="CARD", help="Plan a run file for this card, like 4090 or h100."),
    ] = None,
    gpus: Annotated[
        int | None,
        typer.Option(min=1, max=16, metavar="N", help="With --gpu: how many. Default: 1."),
    ] = None,
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Plan a run file for this much RAM.")
    ] = None,
    here: Annotated[
        bool,
        typer.Option("--here", help="Plan a run file for this computer, which is the default."),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Print every derived value with its reason, or every problem. Needs no Pulumi."""
    if is_run_file(stack):
        _plan_run_file(RunFile.at(stack), _computer(gpu, gpus, memory), as_json)
        return
    if gpu or gpus or memory or here:
        raise UsageError(
            "--gpu, --gpus, --memory and --here are for a run file",
            "a lab is planned for the machines under its `nodes`",
        )
    planned = load_plan(find_stack(stack), may_set_up=True)
    if as_json:
        print_json(_as_json(planned))
        return
    if planned.nodes:
        _print_nodes(planned)
    if planned.vms:
        _print_vms(planned)
    if planned.kubernetes:
        _print_kubernetes(planned.kubernetes)
    _print_quota(planned)
    for name, run in planned.runs.items():
        print_run(name, run)
    if parked := _parked(planned):
        out.print(f"\nParked: {', '.join(parked)}")
    for note in planned.findings.notes:
        out.print(f"\nNote: {note}")
    if planned.findings.blockers:
        out.print("\nThe plan holds, but `pulumi up` cannot deploy it:")
        out.print("\n".join(map(str, planned.findings.blockers)))


def _computer(gpu: str | None, gpus: int | None, memory: str | None) -> Computer:
    from zerolab.computer import inspect_computer

    if gpus and not gpu:
        raise UsageError("--gpus needs --gpu", "name the card too, like --gpu 4090")
    try:
        card = CARDS[card_name(gpu)] if gpu else None
    except BadValueError as error:
        raise UsageError(f"--gpu: {error}", error.fix.partition(" (")[0]) from None
    if card and not card.since_turing:
        raise UsageError(
            f"--gpu: CUDA 13 does not support {card.name}", "name a Turing card or newer"
        )
    computer = computer_with(card, gpus or 1) if card else inspect_computer()
    try:
        return replace(computer, memory_bytes=parse_size(memory)) if memory else computer
    except BadValueError as error:
        raise UsageError(f"--memory: {error}", error.fix) from None


def _plan_run_file(file: RunFile, computer: Computer, as_json: bool) -> None:
    if not as_json:
        out.print(f"For one computer: {computer}.")
    runs, notes = load_run_here(file, computer)
    if as_json:
        nodes = runs[0].request.hardware.all_nodes
        shown = {"nodes": {key: _node_json(node, None) for key, node in nodes.items()}}
        print_json(
            {
                **EMPTY_PLAN,
                "ok": True,
                "problems": [],
                "notes": notes,
                **shown,
                "runs": {run.contract.run.name: run_json(run) for run in runs},
            }
        )
        return
    for run in runs:
        print_run(run.contract.run.name, run)
    for note in notes:
        out.print(f"\nNote: {note}")


def _parked(plan: Plan) -> list[str]:
    return [name for name, run in plan.lab.runs.items() if not run.enabled]


def _print_nodes(plan: Plan) -> None:
    nodes = table("Node", "Role", "Cores", "Memory", "GPUs", "Why")
    for name, node in plan.nodes.items():
        gpus = f"{node.room.gpus} x {node.card.name}" if node.card else "-"
        memory = format_size(node.memory_bytes)
        nodes.add_row(name, node.role, str(node.cores), memory, gpus, node.reason)
    print_table(nodes)
    out.print()


def _print_vms(plan: Plan) -> None:
    rows = table("VM", "Host", "Address", "Id", "Disks")
    for name, vm in plan.vms.items():
        origin = "as set" if plan.lab.nodes[name].vm_id else "from its address"
        disks = (f"{d.purpose} {d.size_gib}Gi on {d.datastore}" for d in vm.disks)
        rows.add_row(name, vm.host, vm.address, f"{vm.vm_id} ({origin})", ", ".join(disks))
    print_table(rows)
    out.print()


def _print_kubernetes(kubernetes: KubernetesPlan) -> None:
    out.print(f"A new lab gets {with_end_of_support(kubernetes.for_new_lab)}.")
    if not kubernetes.asked:
        out.print("A lab that is deployed keeps its own version, which `zerolab verify` shows.")
    out.print()


def _print_quota(plan: Plan) -> None:
    rows = table("", "", "")
    if plan.quota:
        given = ", ".join(plan.lab.quota.model_dump(by_alias=True, exclude_none=True))
        derived = "what the nodes leave for pods" if plan.nodes else "the defaults"
        rows.add_row(
            QUOTA, str(plan.quota), f"{given} as set; else {derived}" if given else derived
        )
        rows.add_row("planned", str(plan.planned), f"the largest run, and the file pod ({FILES})")
        if plan.lab.queue:
            rows.add_row("queue", str(queue_size(plan.quota)), "the quota, less the file pod")
    for name in plan.lab.users:
        limit = plan.lab.gpu_limit(name)
        rows.add_row(f"member {name}", f"{limit} GPU(s) at a time" if limit else "no limit", "")
    storage = plan.storage
    if server := storage.node or storage.server:
        size = f"{format_size(storage.size_bytes)} planned on a node" if storage.node else "as set"
        rows.add_row(SHARED, f"{server}:{storage.path}", f"NFS; {size}")
    print_table(rows)


def print_run(name: str, run: RunPlan) -> None:
    spec, batch = run.training, run.batch
    out.print(f"\nRun {name}", style="bold")
    rows = table("", "", "")
    if spec.sweep:
        rows.add_row("  sweep", str(spec.sweep), "")
    revision = spec.model.revision
    if spec.model.name:
        kind = f"revision {revision[:12]}" if revision else spec.model.kind
        rows.add_row("  model", spec.model.name, kind)
    values = {
        "workers": batch.workers,
        "global_batch": f"{batch.global_batch} = {batch.workers} workers x {batch.micro_batch}"
        f" micro_batch x {batch.accumulation} accumulation",
        "micro_batch": batch.micro_batch,
        "sequence_length": spec.sequence_length,
        "zero": f"stage {run.zero.stage}, offload {run.zero.offload}",
        "gradient_checkpointing": f"the first {spec.checkpointed_layers} layers"
        if spec.checkpointed_layers
        else ("on" if spec.gradient_checkpointing else "off"),
        "precision": run.precision,
    }
    for key, value in values.items():
        rows.add_row(f"  {key}", str(value), run.reasons[key])
    if run.contract.run.has_steps:
        rate, course = describe_schedule(spec, run.contract.ds_config)
        rows.add_row("  learning_rate", f"{rate:g}" if rate else "the optimizer's own", course)
    if spec.method != "sft":
        rows.add_row("  method", f"{spec.method}, beta {spec.beta:g}", "")
    if spec.lora:
        rows.add_row("  lora", spec.lora.summary, "")
    if spec.quantization:
        why = "as set" if run.request.run.quantization else "the model is published in 4 bits"
        rows.add_row("  quantization", spec.quantization, why)
    for key, text in run.contract.run.headline.items():
        rows.add_row(f"  {key}", text, "")
    if spec.time_limit_s:
        rows.add_row("  time_limit", format_duration(spec.time_limit_s), "from leaving the queue")
    if spec.pods:
        for group in spec.pods.groups:
            size = worker_pod(spec.pods, group, spec.accelerator == "gpu") * group.pods
            why = f"{group.ranks_per_pod} rank(s) in each pod; what the nodes and the quota leave"
            rows.add_row("  Ray workers", str(size), why)
        rows.add_row("  Ray head", str(HEAD), "fixed")
        rows.add_row("  submitter", str(SUBMITTER), "fixed")
    print_table(rows)
    if run.choice:
        _print_choice(run, run.choice)


def _print_choice(run: RunPlan, choice: Choice) -> None:
    out.print("  It needs")
    for use in choice.best.uses.values():
        out.print(f"    {use}")
    if run.room and run.room.card:
        time = choice.best.time
        parts = {
            "computing": time.compute_s,
            "exchange": time.exchange_s,
            "offload": time.offload_s,
        }
        shares = ", ".join(f"{s / time.total_s:.0%} {part}" for part, s in parts.items() if s)
        link = f" at {run.room.link_gbps:g} Gbit/s" if run.room.link_gbps else ""
        out.print(f"  A step takes roughly {time.total_s:.3g} s{link}: {shares}")
    if (shape := run.request.model.shape) and shape.profile:
        kernels = trace_for(shape.profile, choice.best.setting).attention
        paths = [f"{' and '.join(kernels) or 'its own'} attention"]
        paths += ["packed rows" if shape.profile.packs and run.training.packing else "padded rows"]
        paths += ["a sliced loss" if shape.profile.sliced_loss else "all logits at once"]
        out.print(f"  Its profile has {', '.join(paths)}")
    if choice.lost:
        out.print("  Faster settings that lost")
    for trial in choice.lost:
        out.print(f"    {trial} {trial.why_not}")


def _as_json(plan: Plan) -> dict[str, Any]:
    return {
        "ok": True,
        "problems": [],
        "deploy_problems": [asdict(problem) for problem in plan.findings.blockers],
        "notes": plan.findings.notes,
        "kubernetes": plan.kubernetes and plan.kubernetes.for_new_lab,
        "nodes": {name: _node_json(node, plan.vms.get(name)) for name, node in plan.nodes.items()},
        "quota": {
            "hard": plan.quota and plan.quota.as_quota(),
            "planned": plan.quota and plan.planned.as_quota(),
        },
        "runs": {name: run_json(run) for name, run in plan.runs.items()},
        "parked": _parked(plan),
    }


def _node_json(node: NodePlan, vm: VmPlan | None) -> dict[str, Any]:
    keys = ("role", "training", "host", "address", "cores", "memory_bytes", "disk_bytes", "reason")
    return {
        **{key: getattr(node, key) for key in keys},
        "vm_id": vm and vm.vm_id,
        "gpus": node.room.gpus,
        "gpu_model": node.card and node.card.name,
        "room": {"cpu_millis": node.room.cpu_millis, "memory_bytes": node.room.memory_bytes},
    }


def run_json(run: RunPlan) -> dict[str, Any]:
    spec = run.training
    rate, course = describe_schedule(spec, run.contract.ds_config)
    return {
        "stage": run.zero.stage,
        "offload": run.zero.offload,
        **asdict(run.batch),
        "global_batch": run.batch.global_batch,
        "sequence_length": spec.sequence_length,
        "precision": run.precision,
        "gradient_checkpointing": spec.gradient_checkpointing,
        "checkpointed_layers": spec.checkpointed_layers,
        "learning_rate": rate,
        "schedule": course,
        "method": spec.method,
        "quantization": spec.quantization,
        "optimizer": spec.optimizer,
        "sweep": spec.sweep and spec.sweep.values,
        "lora": spec.lora and spec.lora.model_dump(),
        "memory_checked": run.memory_checked,
        "checked_at_submission": run.checked_at_submission,
        **(_choice_json(run.choice) if run.choice else {}),
        "pods": spec.pods and spec.pods.model_dump(),
        "quota": run.total and run.total.as_quota(),
        "reasons": run.reasons,
        "ds_config": run.contract.ds_config,
    }


def _choice_json(choice: Choice) -> dict[str, Any]:
    return {
        "fits": choice.fits,
        "memory": {
            kind: {"needed_bytes": use.needed_bytes, "room_bytes": use.room_bytes}
            for kind, use in choice.best.uses.items()
        },
        "step_time": asdict(choice.best.time),
        "lost": [{"setting": str(trial), "reason": trial.why_not} for trial in choice.lost],
    }
