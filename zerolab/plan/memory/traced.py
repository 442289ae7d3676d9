"""A profile's figures, at the length and on the device that a setting has."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

from zerolab.models.shapes import Profile, RowBytes, Trace, trace_name
from zerolab.plan.memory.setting import Setting


@dataclass(frozen=True)
class TokenBytes:
    """What one token of a pass holds."""

    outside: float
    layer_input: float
    kinds: list[tuple[int, float, float]]
    """For each kind of layer: how many there are, what one keeps, and what it holds beyond that."""


def trace_for(profile: Profile, setting: Setting) -> Trace:
    device: str = setting.accelerator
    if device == "gpu" and setting.width_bytes == 2:
        device = "ampere" if setting.has_flash else "turing"
    full = profile.traces[trace_name(device, setting.width_bytes, lora=False)]
    return profile.traces.get(
        trace_name(device, setting.width_bytes, bool(setting.lora_rank)), full
    )


def token_bytes(profile: Profile, setting: Setting) -> TokenBytes:
    rows, chunk = trace_for(profile, setting).rows, profile.chunk_tokens
    length = chunk * math.ceil(setting.sequence_length / chunk)
    padding = length / setting.sequence_length
    # The bytes of a row within one chunk are mostly those of its padding.
    pairs = list(itertools.pairwise(row for row in rows if row.length >= chunk))
    pairs = pairs or list(itertools.pairwise(rows))
    short, long = next((pair for pair in pairs if pair[1].length >= length), pairs[-1])
    part = max(0, length - short.length) / (long.length - short.length)

    def at_length(figure: Callable[[RowBytes], int]) -> float:
        """On a line, since a row's bytes grow with its length and with the square of that."""
        low, high = (figure(row) / row.length for row in (short, long))
        return low + (high - low) * (part if high > low else min(part, 1))

    def kind(index: int) -> tuple[int, float, float]:
        kept = at_length(lambda row: row.kept[index])
        working = at_length(lambda row: row.working[index])
        return profile.calls[index], padding * kept, padding * working

    return TokenBytes(
        at_length(lambda row: row.outside),
        at_length(lambda row: row.layer_input),
        list(map(kind, range(len(profile.calls)))),
    )
