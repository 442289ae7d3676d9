"""The GPUs that zerolab knows, and the ways in which people and nvidia-smi spell them."""

import re
from dataclasses import dataclass

from zerolab.lab.problems import BadValueError, either, suggest


@dataclass(frozen=True)
class Card:
    name: str
    bf16: bool
    """Ampere and later."""


_BEFORE_AMPERE = ("rtx-2080-ti", "titan-rtx", "rtx-8000", "t4", "v100-16gb", "v100-32gb")
_SINCE_AMPERE = (
    *("rtx-3060", "rtx-3070", "rtx-3080", "rtx-3080-ti", "rtx-3090", "rtx-3090-ti"),
    *("rtx-4060-ti", "rtx-4070", "rtx-4080", "rtx-4090", "rtx-5080", "rtx-5090"),
    *("rtx-a4000", "rtx-a5000", "rtx-a6000", "rtx-4000-ada", "rtx-5000-ada", "rtx-6000-ada"),
    *("a10", "a30", "a40", "a100-40gb", "a100-80gb", "l4", "l40", "l40s"),
    *("h100-80gb", "h100-nvl", "h200", "h200-nvl", "b200"),
)
CARDS = {name: Card(name, name in _SINCE_AMPERE) for name in (*_BEFORE_AMPERE, *_SINCE_AMPERE)}

_DECORATION = re.compile(r"nvidia|geforce|tesla|quadro|generation|pcie|sxm\d?|hbm\de?|[^a-z0-9]")
_BY_KEY = {_DECORATION.sub("", name): name for name in CARDS} | {"h100": "h100-80gb"}


def card_name(spelling: str) -> str:
    key = _DECORATION.sub("", spelling.lower())
    # People leave out the RTX: 3090, A6000.
    if name := _BY_KEY.get(key) or _BY_KEY.get(f"rtx{key}"):
        return name
    if sizes := [name for name in CARDS if re.fullmatch(rf"{key}-\d+gb", name)]:
        raise BadValueError(f"{spelling} comes in several sizes", f"use {either(sizes)}")
    fix = (
        f"{suggest(spelling, CARDS)} (for a card that is missing, name the nearest in age and size)"
    )
    raise BadValueError(f"{spelling!r} is not in zerolab's table of cards", fix)
