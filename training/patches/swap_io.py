"""Reads and writes DeepSpeed's NVMe swap files, in place of its `async_io` op.

That op is compiled on first use, against libaio, and a pod may have neither. What DeepSpeed asks of
it is little: start moving a buffer to or from a file, and wait. Threads can do that.
"""

import errno
import mmap
import os
import types
import weakref
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from deepspeed.ops.op_builder import AsyncIOBuilder

from zerolab.training.errors import RunError

_PIECE_BYTES = 16 * 2**20
# Past the page cache, which would fill the pod's memory with a second copy.
_DIRECT = getattr(os, "O_DIRECT", 0)

_buffers: "weakref.WeakValueDictionary[int, mmap.mmap]" = weakref.WeakValueDictionary()


def install() -> None:
    """Before the model is loaded, which is when parameters first go to the disk."""
    AsyncIOBuilder.load = lambda *_, **__: types.SimpleNamespace(aio_handle=Handle)


class Handle:
    """The methods of DeepSpeed's `aio_handle` that its swappers call."""

    def __init__(self, queue_depth: int, **_: object) -> None:
        self._threads = ThreadPoolExecutor(queue_depth)
        self._started: list[list[Future[None]]] = []

    def async_pread(self, buffer: torch.Tensor, path: str, offset: int) -> int:
        return self._start(buffer, path, offset, write=False)

    def async_pwrite(self, buffer: torch.Tensor, path: str, offset: int) -> int:
        return self._start(buffer, path, offset, write=True)

    def wait(self) -> int:
        """Returns how many reads and writes there were."""
        started, self._started = self._started, []
        for piece in (piece for pieces in started for piece in pieces):
            piece.result()
        return len(started)

    def new_cpu_locked_tensor(self, count: int, like: torch.Tensor) -> torch.Tensor:
        """Aligned to a page, as direct I/O needs. Not locked: a pod's limit for that is tiny."""
        memory = mmap.mmap(-1, count * like.itemsize, flags=mmap.MAP_PRIVATE)
        buffer = torch.frombuffer(memory, dtype=like.dtype)
        _buffers[buffer.data_ptr()] = memory
        return buffer

    def free_cpu_locked_tensor(self, buffer: torch.Tensor) -> bool:
        """The memory itself goes with the last tensor that uses it."""
        return _buffers.pop(buffer.untyped_storage().data_ptr(), None) is not None

    def is_pinned(self, buffer: torch.Tensor) -> bool:
        return buffer.untyped_storage().data_ptr() in _buffers or buffer.is_pinned()

    def _start(self, buffer: torch.Tensor, path: str, offset: int, write: bool) -> int:
        data = buffer.detach().view(-1).view(torch.uint8).numpy().data
        self._started.append(
            [
                self._threads.submit(_move, data[at : at + _PIECE_BYTES], path, offset + at, write)
                for at in range(0, len(data), _PIECE_BYTES)
            ]
        )
        return 0


def _move(data: memoryview, path: str, offset: int, write: bool) -> None:
    try:
        try:
            _transfer(data, path, offset, write, _DIRECT)
        except OSError as error:
            # The filesystem has no direct I/O, or this piece is not aligned to its blocks.
            if error.errno != errno.EINVAL:
                raise
            _transfer(data, path, offset, write, 0)
    except OSError as error:
        verb = "write" if write else "read"
        raise RunError(f"NVMe offload could not {verb} {path}: {error.strerror}") from None


def _transfer(data: memoryview, path: str, offset: int, write: bool, flags: int) -> None:
    descriptor = os.open(path, flags | (os.O_WRONLY | os.O_CREAT if write else os.O_RDONLY), 0o600)
    try:
        while data:
            if not (moved := (os.pwritev if write else os.preadv)(descriptor, [data], offset)):
                raise OSError(errno.EIO, "the file is too short")
            data, offset = data[moved:], offset + moved
    finally:
        os.close(descriptor)
