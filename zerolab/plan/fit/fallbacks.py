"""The smaller settings to which a run steps down if it is out of memory after all."""

from collections.abc import Callable
from typing import Any

from zerolab.plan.fit.choosing import Candidate, Choice
from zerolab.plan.run.batch import Batch
from zerolab.plan.run.zero import Zero
from zerolab.training.contract.records import Fallback, Peaks

# Each takes at most this share of the last, since each try loads the model again.
_STEP = 0.85
_MOST = 6


def peaks_of(candidate: Candidate) -> Peaks:
    return Peaks(
        gpu_allocated_bytes=candidate.estimate.gpu_allocated_bytes or None,
        host_bytes=candidate.estimate.host_bytes_per_rank,
    )


def fallbacks(
    choice: Choice, ram_bytes: int, config: Callable[[Zero, Batch], dict[str, Any]]
) -> tuple[Fallback, ...]:
    """They differ only in what the planner has chosen. `ram_bytes` is what a worker's pod has."""
    best = choice.best

    def size(candidate: Candidate) -> int:
        return candidate.estimate.gpu_required_bytes or candidate.estimate.host_bytes_per_rank

    def can_resume(candidate: Candidate) -> bool:
        """Swap files are only copied back, and 8-bit averages cannot be split anew."""
        if best.setting.eight_bit_adam:
            split = (each.setting for each in (candidate, best))
            return len({(each.stage, each.sub_group_size) for each in split}) == 1
        return (candidate.zero.offload == "nvme") == (best.zero.offload == "nvme")

    usable = [
        each
        for each in choice.candidates
        if can_resume(each) and not each.short and each.uses["ram"].needed_bytes <= ram_bytes
    ]
    chain = [best]
    for each in usable:
        if size(each) <= _STEP * size(chain[-1]) and len(chain) < _MOST:
            chain.append(each)
    if size(smallest := min([*chain, *usable], key=size)) < size(chain[-1]):
        chain.append(smallest)
    return tuple(
        Fallback(
            label=str(each),
            ds_config=config(each.zero, each.batch),
            gradient_checkpointing=each.setting.checkpointing,
            checkpointed_layers=each.setting.checkpointed_layers,
            predicted=peaks_of(each),
        )
        for each in chain[1:]
    )
