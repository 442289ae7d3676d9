"""The peaks of one setting, and what must be provided for them."""

import math
from dataclasses import dataclass, replace

from zerolab.lab.units import GIB, MIB
from zerolab.models.shapes import Shape
from zerolab.plan.memory import host
from zerolab.plan.memory.activations import activations
from zerolab.plan.memory.device import START_UP, Device, add, fullest
from zerolab.plan.memory.nvme import scratch_bytes
from zerolab.plan.memory.setting import Setting
from zerolab.plan.memory.states import (
    FP32_BYTES,
    Counts,
    ModelStates,
    Terms,
    count,
    moments_bytes,
    states_of,
    stored,
)

# Measured on an H100, outside PyTorch's allocator. NCCL's is that of a group of one rank.
_CUDA_CONTEXT_BYTES = 820 * MIB
_NCCL_BYTES = 512 * MIB
_NCCL_HOST_BYTES = 360 * MIB
# Allowances. With peers, NCCL adds buffers on the card and in /dev/shm.
_NCCL_PEERS_BYTES = 512 * MIB
_SHARED_MEMORY_BYTES_PER_RANK = 256 * MIB
# For this model's own error, and for the holes left by tensors that come and go in every step.
_ERROR = 0.05
_FRAGMENTATION = 0.15
# On CPUs, the heap's holes come to this share of the activations at worst. Where there are more of
# those than the limit, the loop keeps tensors off the heap.
_HEAP_HOLES = 0.6
_MOST_HEAP_ACTIVATION_BYTES = GIB
# Ray's processes in a worker pod, as measured, and the object store that our pods give it.
_RAY_BYTES = (768 + 200) * MIB
# Ray kills its workers at this share of the pod's limit.
_RAY_KILL_THRESHOLD = 0.95
# People's offloaded runs were killed with up to 24 bytes of RAM for each parameter.
_LEAST_OFFLOAD_BYTES = 27


@dataclass(frozen=True)
class Estimate:
    gpu_terms: Terms
    """PyTorch's allocations on rank 0 at their peak. Empty on CPUs."""
    gpu_peak_at: str
    gpu_overhead_terms: Terms
    """What else the card must have room for."""
    host_terms: Terms
    """A rank's resident memory at its peak, from start-up through training."""
    host_peaks: Terms
    """All that a rank holds while `training`, `loading`, `saving`, `resuming` and `exporting`."""
    host_floor_bytes: int
    ranks: int
    nvme_bytes_per_rank: int
    checkpoint_bytes: int
    export_bytes: int
    """The whole model, and with LoRA the adapters beside it."""
    kept_checkpoints: int = 2
    maps_tensors: bool = False

    @property
    def gpu_allocated_bytes(self) -> int:
        return sum(self.gpu_terms.values())

    @property
    def gpu_required_bytes(self) -> int:
        """The card that it takes, margin included."""
        return self.gpu_allocated_bytes + sum(self.gpu_overhead_terms.values())

    @property
    def host_bytes_per_rank(self) -> int:
        return sum(self.host_terms.values())

    @property
    def host_required_bytes_per_rank(self) -> int:
        """The worst of `host_peaks`, margin included."""
        return max(math.ceil((1 + _ERROR) * max(self.host_peaks.values())), self.host_floor_bytes)

    def pod_memory_bytes(self, ranks_in_pod: int) -> int:
        """The limit that a Ray worker pod needs."""
        rank = self.host_required_bytes_per_rank + _SHARED_MEMORY_BYTES_PER_RANK
        return math.ceil((ranks_in_pod * rank + _RAY_BYTES) / _RAY_KILL_THRESHOLD)

    @property
    def nvme_bytes(self) -> int:
        """Of all ranks."""
        return self.ranks * self.nvme_bytes_per_rank

    @property
    def shared_bytes(self) -> int:
        """The most that one submission has on /shared, beside the model that it started from."""
        kept = self.kept_checkpoints * self.checkpoint_bytes
        return kept + max(self.checkpoint_bytes, self.export_bytes)


@dataclass(frozen=True)
class _Peak:
    """Of the device: the card, or on CPUs the tensors that a card would hold."""

    at: str
    terms: Terms
    """Of rank 0."""
    fullest_bytes: int
    """Of any rank."""
    passing_bytes: int
    """The part of that which is made anew in every step."""
    flattens_on_host: bool = False


def estimate(shape: Shape, setting: Setting) -> Estimate:
    counts = count(shape, setting)
    states = states_of(counts, setting)
    device = Device(shape, setting, counts, states, activations(shape, setting))
    resident = device.resident()
    peak = _with_start_up(_training_peak(device, resident), device)
    on_gpu = setting.accelerator == "gpu"

    training = {"process": host.process_bytes(setting), **host.offloaded(shape, setting, counts)}
    between_steps = sum(training.values())
    activation_bytes = device.activations.kept_bytes + device.activations.working_bytes
    maps_tensors = not on_gpu and activation_bytes > _MOST_HEAP_ACTIVATION_BYTES
    most_slack = 0
    if not on_gpu:
        between_steps += sum(resident.values())
        usual = int(_FRAGMENTATION * peak.fullest_bytes)
        holes = int(_HEAP_HOLES * min(activation_bytes, _MOST_HEAP_ACTIVATION_BYTES))
        slack, most_slack = 0 if maps_tensors else usual, max(usual, holes)
        beyond = peak.fullest_bytes - sum(peak.terms.values())
        training = add(training, {**peak.terms, "fullest rank": beyond, "allocator slack": slack})
    starting = {
        "process": host.process_bytes(setting, started_only=True),
        "start-up copy": host.starting_bytes(setting, counts, peak.flattens_on_host),
    }
    _, host_terms = fullest({"training": training, START_UP: starting})
    peaks = {
        "training": max(
            sum(host_terms.values()),
            sum({**training, "allocator slack": most_slack}.values()),
        ),
        "loading": between_steps + host.loading_bytes(shape, setting),
        "saving": between_steps + host.saving_bytes(setting, counts),
        "resuming": between_steps + host.resuming_bytes(setting, counts, states),
        "exporting": between_steps + host.exporting_bytes(shape, setting),
    }
    widened = counts.total + shape.parameters - stored(shape, setting).parameters
    nccl = _NCCL_HOST_BYTES * on_gpu
    is_in_ram = on_gpu and setting.optimizer_place == "cpu"
    return Estimate(
        gpu_terms=_without_zeros(peak.terms) if on_gpu else {},
        gpu_peak_at=peak.at,
        gpu_overhead_terms=_without_zeros(_overhead(setting, peak)) if on_gpu else {},
        host_terms=_without_zeros({**host_terms, "NCCL": nccl}),
        host_peaks={name: size + nccl for name, size in peaks.items()},
        host_floor_bytes=_LEAST_OFFLOAD_BYTES * counts.shard if is_in_ram else 0,
        ranks=setting.ranks,
        nvme_bytes_per_rank=scratch_bytes(setting, counts),
        checkpoint_bytes=_checkpoint_bytes(setting, counts, states),
        export_bytes=setting.width_bytes * (widened if setting.merges else counts.trained),
        kept_checkpoints=setting.kept_checkpoints,
        maps_tensors=maps_tensors,
    )


def _training_peak(device: Device, resident: Terms) -> _Peak:
    setting = device.setting
    at, passing = fullest(device.moments(last_rank=setting.ranks == 1))
    most = sum(passing.values())
    if setting.stage in (1, 2) and setting.ranks > 1:
        most = max(most, sum(fullest(device.moments(last_rank=True))[1].values()))
    return _Peak(at, add(resident, passing), sum(resident.values()) + most, most)


def _with_start_up(peak: _Peak, device: Device) -> _Peak:
    """Stages 1 and 2 begin by copying the trained weights into one buffer: on the card if it has
    room for both, else on the host."""
    setting = device.setting
    copy_bytes = setting.width_bytes * device.counts.trained
    total = device.states.weights_bytes + copy_bytes
    if setting.stage not in (1, 2) or total <= sum(peak.terms.values()):
        return peak
    terms = {"weights": device.states.weights_bytes, "flat copy": copy_bytes}
    start = _Peak(START_UP, terms, max(total, peak.fullest_bytes), peak.passing_bytes)
    if setting.card_bytes and total + sum(_overhead(setting, start).values()) > setting.card_bytes:
        return replace(peak, flattens_on_host=True)
    return start


def _overhead(setting: Setting, peak: _Peak) -> Terms:
    return {
        "fullest rank": peak.fullest_bytes - sum(peak.terms.values()),
        "allocator slack": int(_ERROR * peak.fullest_bytes + _FRAGMENTATION * peak.passing_bytes),
        "CUDA context": _CUDA_CONTEXT_BYTES,
        "NCCL": _NCCL_BYTES + _NCCL_PEERS_BYTES * (setting.ranks > 1),
    }


def _checkpoint_bytes(setting: Setting, counts: Counts, states: ModelStates) -> int:
    """Frozen weights are left out. From stage 1 on, the others are saved only in fp32."""
    if not setting.stage:
        return setting.width_bytes * counts.trained + states.optimizer_bytes
    return int((FP32_BYTES + moments_bytes(setting)) * counts.trained)


def _without_zeros(terms: Terms) -> Terms:
    return {name: size for name, size in terms.items() if size}
