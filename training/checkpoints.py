"""DeepSpeed checkpoints in the submission's folder, which every rank can write."""

import shutil
from pathlib import Path
from typing import Any

import torch

KEEP = 2
_COMPLETE = "complete"


def _complete(folder: Path) -> list[Path]:
    found = (marker.parent for marker in folder.glob(f"step-*/{_COMPLETE}"))
    return sorted(found, key=_step)


def _step(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def save(engine: Any, folder: Path, step: int) -> None:
    """Every rank must call this. Older checkpoints go only once all shards are written."""
    engine.save_checkpoint(str(folder), tag=f"step-{step}")
    torch.distributed.barrier()
    if torch.distributed.get_rank() == 0:
        (folder / f"step-{step}" / _COMPLETE).touch()
        for old in _complete(folder)[:-KEEP]:
            (old / _COMPLETE).unlink()
            shutil.rmtree(old)


def restore(engine: Any, folder: Path) -> int:
    """For when Ray or KubeRay starts a submission again. Returns the steps already done."""
    # Rank 0 decides, since NFS may show the others an older listing.
    done = [max(map(_step, _complete(folder)), default=0)]
    torch.distributed.broadcast_object_list(done)
    if done[0] and engine.load_checkpoint(str(folder), tag=f"step-{done[0]}")[0] is None:
        raise RuntimeError(f"{folder}/step-{done[0]} could not be loaded")
    return done[0]
