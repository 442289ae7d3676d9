"""What a run takes of the card, the host's RAM and the disks. See docs/internals/memory.md."""

from zerolab.plan.memory.nvme import NvmeBuffers, nvme_buffers
from zerolab.plan.memory.setting import Setting
from zerolab.plan.memory.states import ModelStates, model_states
from zerolab.plan.memory.totals import Estimate, estimate

__all__ = [
    "Estimate",
    "ModelStates",
    "NvmeBuffers",
    "Setting",
    "estimate",
    "model_states",
    "nvme_buffers",
]
