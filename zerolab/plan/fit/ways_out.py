"""Why a run does not fit, and the nearest edits with which it does, found by planning them."""

import bisect
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

from pydantic import BaseModel

from zerolab.lab.problems import Problem, RunPath
from zerolab.lab.schema import Lab
from zerolab.lab.units import GIB, format_size, parse_cpu, parse_size
from zerolab.plan.cluster.computer import RESERVED_BYTES
from zerolab.plan.cluster.hardware import Hardware, plan_hardware
from zerolab.plan.cluster.nodes import NodePlan
from zerolab.plan.findings import Findings
from zerolab.plan.fit.choosing import Candidate
from zerolab.plan.fit.room import USABLE_DISK
from zerolab.plan.fit.runs import RunPlan
from zerolab.plan.run.pods import MEMORY, raises
from zerolab.training.contract.settings import Lora

Planner = Callable[[Hardware, Findings], RunPlan | None]

_SHORTEST_SEQUENCE = 128
_MOST_NEW_NODES = 32
_NEW = "NEW"  # in no name that a lab file can have
_DISK_STEP_BYTES = 50 * GIB
_COMPUTERS_RAM = "RAM"
_SMALLER = "use a smaller model or larger cards"


@dataclass(frozen=True)
class _Way:
    edits: Mapping[str, object] = field(default_factory=dict)
    """By their paths in the lab file. None removes the key."""
    words: tuple[str, ...] = ()
    sizes: Mapping[str, str] = field(default_factory=dict)
    """What must grow besides."""
    ram_bytes: int = 0
    """For each worker, if that is among the sizes."""
    offloads: bool = False
    """Whether the sizes are for a setting with offload."""

    def __str__(self) -> str:
        sizes = " and ".join(f"{key}: {size}" for key, size in self.sizes.items())
        ram = self.sizes.get(_COMPUTERS_RAM)
        growth = f"use a computer with {ram} of RAM" if ram else f"set {sizes}"
        parts = [*self.words, *([growth] if sizes else [])]
        # Nodes are added last, so that they are like one that has its new size.
        return ", and ".join(sorted(parts, key=lambda part: part.startswith("add ")))


def refusal(path: RunPath, run: RunPlan, hardware: Hardware, plan: Planner) -> Problem:
    assert run.choice
    best = run.choice.best
    lines = [f"does not fit: {best} {best.why_not}"]
    unloaded = [t for t in run.choice.frugal if t.zero.offload == "none"]
    if unloaded and best.fits_card and not any(each.fits_card for each in unloaded):
        least = min(unloaded, key=lambda candidate: candidate.estimate.gpu_required_bytes)
        lines.append(f"without offload, even {least} needs {least.uses['gpu']}")
    if run.training.quantization and (shape := run.request.model.shape) and shape.experts_per_token:
        lines.append("its experts are not quantised")
    ways = [str(way) for way in _Search(path, run, hardware, plan).ways()]
    ways = ways or [_SMALLER]
    parking = "park the run with `enabled: false`, or " * path.in_lab_file
    ways.append(f"{parking}overrule this with `check_memory: false`")
    return Problem(str(path), "\n".join(lines), "\nor ".join(ways))


def with_room_for_the_model(
    path: RunPath, found: Findings, hardware: Hardware, plan: Planner
) -> list[Problem]:
    """`found` says that even the smallest pods lack room. What it offers may not hold the model."""

    def fits(run: RunPlan | None) -> bool:
        return not (run and run.choice and run.request.run.check_memory) or run.choice.fits

    def mended(problem: Problem) -> Problem:
        fix, offer, workers = problem.fix.partition(f", or set {path.key('workers')}: ")
        fewer = {RunPath(path.name).key("workers"): int(workers)} if offer else None
        keeps_offer = fewer and fits(_replanned(hardware, plan, fewer)[1])
        return replace(problem, fix=(larger or fix) + (offer + workers if keeps_offer else ""))

    def with_growth(way: _Way) -> _Way:
        sizes = {key: size for key, size in found.growth.items() if key not in way.edits}
        return replace(way, sizes={**sizes, **way.sizes})

    parsers = {"memory": parse_size, "cpu": parse_cpu}
    growth = {k: parsers.get(k.rpartition(".")[2], int)(v) for k, v in found.growth.items()}
    grown_hardware, grown = _replanned(hardware, plan, growth)
    larger = ""
    if grown and not fits(grown):
        ways = _Search(path, grown, grown_hardware, plan).ways() or [_Way(words=(_SMALLER,))]
        larger = "\nor ".join(str(with_growth(way)) for way in ways)
    return [mended(each) if each.path == str(path) else each for each in found.problems]


def _replanned(
    hardware: Hardware, plan: Planner, edits: Mapping[str, object]
) -> tuple[Hardware, RunPlan | None]:
    findings, lab = Findings(), _edited(hardware.lab, edits)
    edited = replace(hardware, lab=lab) if hardware.is_computer else plan_hardware(lab, findings)
    edited = replace(edited, gpu_limit=hardware.gpu_limit, found_card=hardware.found_card)
    planned = plan(edited, findings)
    return edited, None if findings.problems else planned


class _Search:
    def __init__(self, path: RunPath, run: RunPlan, hardware: Hardware, plan: Planner) -> None:
        self._path, self._planned, self._hardware, self._plan = path, run, hardware, plan
        self._run = hardware.lab.runs[path.name]
        self._own = hardware.kept_to(self._path, self._run.nodes, Findings())

    def ways(self) -> list[_Way]:
        """Those that take no more hardware come first."""
        same = self._completed(_Way())
        edited = [self._loosened(), self._larger_nodes(), self._idle_gpus(), self._shorter()]
        lora = _Way() if self._run.lora else self._set("lora", Lora(), f"{{rank: {Lora().rank}}}")
        edited += [self._completed(lora) if lora.edits else None]
        # It changes the result, so it is offered only where adapters alone take more hardware.
        if not (self._planned.training.quantization or (edited[-1] and not edited[-1].sizes)):
            edited.append(self._completed(_joined(lora, self._set("quantization", "nf4"))))

        def saves(way: _Way) -> bool:
            """Or the sizes alone would do as well."""
            if not (same and way.sizes):
                return True
            return way.ram_bytes < same.ram_bytes and way.sizes != same.sizes

        worth = [way for way in (*edited, self._completed(_Way(), nvme=True)) if way and saves(way)]
        worth = ([same] if same else []) + worth
        found = sorted({str(way): way for way in worth}.values(), key=lambda w: bool(w.sizes))
        nodes = self._new_nodes(_Way())
        if not (found or nodes) and lora.edits:
            nodes = self._new_nodes(lora)
        return found + ([nodes] if nodes and saves(nodes) else [])

    def _set(self, key: str, value: object, shown: object = None) -> _Way:
        return _Way({self._in_lab(key): value}, (f"set {self._path.key(key)}: {shown or value}",))

    def _remove(self, keys: list[str]) -> _Way:
        words = f"remove {' and '.join(map(self._path.key, keys))}"
        return _Way(dict.fromkeys(map(self._in_lab, keys)), (words,))

    def _in_lab(self, key: str) -> str:
        """Edits are made to the lab, in which a run file's run is planned too."""
        return RunPath(self._path.name).key(key)

    def _replanned(self, edits: Mapping[str, object]) -> tuple[Hardware, RunPlan | None]:
        if not edits:
            return self._hardware, self._planned
        return _replanned(self._hardware, self._plan, edits)

    def _completed(self, way: _Way, nvme: bool = False) -> _Way | None:
        """With the least RAM and disk that it still takes. None if no card would hold it."""
        hardware, planned = self._replanned(way.edits)
        if not (planned and planned.choice and planned.room):
            return None
        if planned.choice.fits:
            return way
        candidates = [each for each in planned.choice.frugal if each.fits_card]
        if len({each.zero.offload == "nvme" for each in planned.choice.frugal}) > 1:
            candidates = [each for each in candidates if (each.zero.offload == "nvme") == nvme]
        if not candidates:
            return None
        candidate = min(candidates, key=lambda candidate: candidate.uses["ram"].needed_bytes)
        ram = candidate.uses["ram"]
        sizes = dict(self._sizes(candidate, planned, hardware))
        ram_bytes = ram.needed_bytes if ram.is_short else 0
        return _Way(way.edits, way.words, sizes, ram_bytes, candidate.zero.offload != "none")

    def _sizes(
        self, candidate: Candidate, run: RunPlan, hardware: Hardware
    ) -> Iterator[tuple[str, str]]:
        assert run.room
        placement = run.room.placement
        for use in candidate.short:
            if hardware.is_computer:
                total = use.needed_bytes * placement.workers + RESERVED_BYTES
                yield _COMPUTERS_RAM, format_size(_rounded(total, GIB))
            elif use.kind == "ram":
                needed = _rounded(use.needed_bytes, MEMORY.step)
                if _at(hardware.lab, self._in_lab("memory_per_worker")):
                    yield self._path.key("memory_per_worker"), format_size(needed)
                yield from raises(MEMORY, needed, placement, hardware).items()
            elif use.kind == "shared":
                yield "storage.size", format_size(_disk(use.needed_bytes))
            else:
                for node, ranks in placement.places:
                    size, key = _disk(use.needed_bytes * ranks), f"nodes.{node.name}.scratch"
                    if size > (_at(hardware.lab, key) or 0):
                        yield key, format_size(size)

    def _loosened(self) -> _Way | None:
        """Leaves to zerolab what the run has set: one key if that is enough, or else all."""
        keys = ("micro_batch", "gradient_checkpointing", "memory_per_worker", "precision", "nodes")
        given = [
            key
            for key in (*keys, "zero", "deepspeed_config")
            if _at(self._run, key) not in (None, [])
        ]
        tries = [[key] for key in given] + ([given] if len(given) > 1 else [])
        return _least(self._completed(self._remove(each)) for each in tries)

    def _shorter(self) -> _Way | None:
        length = self._planned.training.sequence_length
        shorter = (2**power for power in range((length - 1).bit_length() - 1, 0, -1))
        ways = (self._set("sequence_length", n) for n in shorter if n >= _SHORTEST_SEQUENCE)
        return _least(map(self._completed, ways))

    def _with_workers(self, workers: int, way: _Way) -> _Way:
        """The batch grows to the next that they divide."""
        unit, batch = workers * (self._run.micro_batch or 1), self._run.global_batch
        ways = [
            way,
            *([self._set("workers", workers)] if self._run.workers not in (None, workers) else []),
        ]
        if batch and batch % unit:
            ways.append(self._set("global_batch", _rounded(batch, unit)))
        return _joined(*ways)

    def _larger_nodes(self) -> _Way | None:
        """Leaves out the nodes with the smallest cards, or with the least RAM for each."""

        def size(node: NodePlan) -> tuple[int, int]:
            card_bytes = node.card.memory_bytes if node.card else 0
            return card_bytes, node.room.memory_bytes // (node.room.gpus or 1)

        def keeping(least: tuple[int, int]) -> _Way | None:
            kept = [node for node in self._own.nodes if size(node) >= least]
            names = [node.name for node in kept]
            gpus = min(self._own.gpus, sum(node.room.gpus for node in kept))
            workers = min(self._planned.batch.workers, gpus) or self._run.workers or len(kept)
            way = self._set("nodes", names, f"[{', '.join(names)}]")
            return self._completed(self._with_workers(workers, way))

        return _least(map(keeping, sorted(set(map(size, self._own.nodes)))[1:]))

    def _idle_gpus(self) -> _Way | None:
        more = range(self._planned.batch.workers + 1, self._own.gpus + 1)
        counts = [n for n in more if n == more[-1] or n.bit_count() == 1]
        return _least(self._completed(self._with_workers(n, _Way())) for n in counts)

    def _new_nodes(self, way: _Way) -> _Way | None:
        """The fewest with which no node needs more RAM, or else with which nothing is offloaded."""
        hardware = self._hardware
        if self._run.nodes or hardware.is_computer or not (hardware.gpus and hardware.nodes):
            return None
        adding = cache(partial(self._adding, way))
        tests: tuple[Callable[[int], bool], ...] = (
            lambda count: bool((found := adding(count)) and not found.ram_bytes),
            lambda count: bool((found := adding(count)) and not found.offloads),
        )
        for is_enough in tests:
            if is_enough(_MOST_NEW_NODES):
                counts = range(1, _MOST_NEW_NODES)
                return adding(1 + bisect.bisect_left(counts, True, key=is_enough))
        return None

    def _adding(self, way: _Way, count: int) -> _Way | None:
        nodes, lab = self._hardware.nodes, self._hardware.lab
        like = max(nodes, key=lambda node: (node.room.gpus, node.role == "worker"))
        entry = lab.nodes[like.name].model_copy(update={"role": "worker"})
        added = {f"nodes.{_NEW}{number}": entry for number in range(count)}
        gpus = sum(node.room.gpus for node in nodes) + count * like.room.gpus
        quota = [f"quota.{key}" for key in lab.quota.model_dump(by_alias=True, exclude_none=True)]
        words = [f"add {count} node{'s' * (count > 1)} like {like.name} ({gpus} GPUs in all)"]
        words += [f"remove {' and '.join(quota)}"] * bool(quota)
        more = _joined(_Way({**added, **dict.fromkeys(quota)}, tuple(words)), way)
        if not (found := self._completed(self._with_workers(gpus, more))):
            return None
        # The new nodes get what the one that they are like does.
        return replace(found, sizes={k: size for k, size in found.sizes.items() if _NEW not in k})


def _least(ways: Iterator[_Way | None]) -> _Way | None:
    """The first that takes no more RAM, or else the first that takes the least."""
    found = []
    for way in filter(None, ways):
        if not way.ram_bytes:
            return way
        found.append(way)
    return min(found, key=lambda way: way.ram_bytes, default=None)


def _joined(*ways: _Way) -> _Way:
    edits = {path: value for way in ways for path, value in way.edits.items()}
    return _Way(edits, tuple(word for way in ways for word in way.words))


def _rounded(amount: float, step: int) -> int:
    return math.ceil(amount / step) * step


def _disk(needed_bytes: int) -> int:
    return _rounded((needed_bytes + 1) / USABLE_DISK, _DISK_STEP_BYTES)


def _field(section: BaseModel, key: str) -> str:
    return next(n for n, f in type(section).model_fields.items() if key in (f.alias, n))


def _at(value: Any, path: str) -> Any:
    for key in path.split("."):
        value = value[key] if isinstance(value, dict) else getattr(value, _field(value, key))
    return value


def _edited(lab: Lab, edits: Mapping[str, object]) -> Lab:
    def put(section: Any, path: str, value: object) -> Any:
        key, _, rest = path.partition(".")
        inner = put(_at(section, key), rest, value) if rest else value
        if isinstance(section, dict):
            return {**section, key: inner}
        name = _field(section, key)
        default = type(section).model_fields[name].default
        return section.model_copy(update={name: default if inner is None else inner})

    for path, value in edits.items():
        lab = put(lab, path, value)
    return lab
