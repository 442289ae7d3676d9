"""Copies standard input to standard output and to a log, without Ray's routine lines.

python log_filter.py LOG
"""

import contextlib
import re
import sys

_ROUTINE = re.compile(
    rb"""
    Failed\ to\ query\ Ray\ Train\ Controller\ actor\ state  # every second, with no dashboard
    | \tINFO\ (worker|services)\.py:\d+\ --
    | \(TrainController\ pid=\d+\)\ (
        Requesting\ resources | Attempting\ to\ start\ training | Started\ training\ worker
        | -\ \(ip=
    )
    | Setting\ up\ process\ group\ for:
    | \[c10d\]\ The\ hostname\ of\ the\ client\ socket
    | \[Gloo\]\ Rank\ \d+\ is\ connected
    | has\ constructor\ arguments\ in\ the\ object\ store
    | Setting\ accelerator\ to\ CPU
    """,
    re.VERBOSE,
)
# These need no sender. Other lines keep theirs, so that the ranks' errors can be told apart.
_OWN_LINES = re.compile(
    rb"^\(RayTrainWorker [^)]*\) (?=step \d|held-out loss|rank \d+ of|fast paths:|note:)"
)


def for_people(line: bytes) -> bytes:
    return b"" if _ROUTINE.search(line) else _OWN_LINES.sub(b"", line)


if __name__ == "__main__":
    with open(sys.argv[1], "ab", buffering=0) as log:
        for kept in map(for_people, sys.stdin.buffer):
            for stream in log, sys.stdout.buffer:
                with contextlib.suppress(OSError):  # a full disk must not also block the run
                    stream.write(kept)
                    stream.flush()
