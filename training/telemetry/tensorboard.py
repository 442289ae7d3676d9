"""TensorBoard's events. They mirror the lines of metrics.jsonl and evaluation.jsonl."""

import time
from collections.abc import Mapping
from pathlib import Path

# Not SummaryWriter: its thread dies on a full disk, and the next steps then wait for it for ever.
from tensorboardX import RecordWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

_PREFIX = "events.out.tfevents."
_FLUSH_EVERY_S = 5


class Board:
    """A new file, which takes the place of every event that the folder had."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        # TensorBoard reads files in the order of their names, and the nodes' clocks may differ.
        # The old ones stay, since a TensorBoard that is watching one would stall without it.
        earlier = (file.name.removeprefix(_PREFIX) for file in folder.glob(f"{_PREFIX}*"))
        number = 1 + max((int(name) for name in earlier if name.isdecimal()), default=0)
        self._writer = RecordWriter(str(folder / f"{_PREFIX}{number:06}"))
        self._flushed = -float("inf")
        now = time.time()
        self._write(Event(wall_time=now, file_version="brain.Event:2"))
        self._write(Event(wall_time=now, step=0, session_log=SessionLog(status=SessionLog.START)))

    def add(self, step: int, at: float, scalars: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._write(Event(wall_time=at, step=step, summary=Summary(value=values)))
        if time.monotonic() > self._flushed + _FLUSH_EVERY_S:
            self.flush()

    def flush(self) -> None:
        """Waits for the disk, so not for every step."""
        self._writer.flush()
        self._flushed = time.monotonic()

    def close(self) -> None:
        self._writer.close()

    def _write(self, event: Event) -> None:
        self._writer.write(event.SerializeToString())
