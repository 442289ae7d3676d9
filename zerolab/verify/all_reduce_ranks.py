"""Runs in a pod, as `python -c`: this node's ranks of a short all-reduce.

The arguments are the backend, the first rank here, the ranks here, and the ranks in all.
"""

import datetime
import os
import sys
import time

ELEMENTS = 2**22
REPEATS = 3


def rank_main(backend: str, rank: int, local_rank: int, world: int) -> None:
    import torch
    from torch import distributed

    device = "cpu"
    if backend == "nccl":
        torch.cuda.set_device(device := f"cuda:{local_rank}")
    limit = datetime.timedelta(seconds=60)
    distributed.init_process_group(backend, rank=rank, world_size=world, timeout=limit)
    for _ in range(REPEATS):  # the first ones set up the connections
        values = torch.full((ELEMENTS,), rank + 1.0, device=device)
        started = time.monotonic()
        distributed.all_reduce(values)
        # Peer-to-peer copies under an IOMMU have also been seen to give wrong sums.
        if not (values == world * (world + 1) // 2).all():
            sys.exit(f"rank {rank} got a wrong sum")
        seconds = time.monotonic() - started
    distributed.destroy_process_group()
    if rank == 0:
        print(f"{ELEMENTS * 4 // 2**20} MiB in {seconds * 1000:.0f} ms")


def main(backend: str, first: int, here: int, world: int) -> None:
    for local_rank in range(here):
        if os.fork() == 0:
            rank_main(backend, first + local_rank, local_rank, world)
            sys.exit()
    for _ in range(here):
        if os.wait()[1]:
            sys.exit(1)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
