"""The GPUs that zerolab knows, and the ways in which people and nvidia-smi spell them."""

import re
from dataclasses import dataclass

from zerolab.lab.problems import BadValueError, either, suggest


@dataclass(frozen=True)
class Card:
    name: str
    capability: int
    """CUDA's compute capability, times ten."""
    device_ids: tuple[str, ...]
    """Under NVIDIA's PCI vendor id, as the PCI ID Repository lists them."""

    @property
    def bf16(self) -> bool:
        return self.capability >= 80

    @property
    def since_turing(self) -> bool:
        """CUDA 13 and NVIDIA's open kernel modules both start there."""
        return self.capability >= 75


_DEVICE_IDS = {
    70: {"v100-16gb": "1db1 1db2 1db3 1db4 1df5", "v100-32gb": "1db5 1db6 1db7 1db8 1df6"},
    75: {
        "rtx-2080-ti": "1e04 1e07",
        "titan-rtx": "1e02",
        "t4": "1eb8",
        # These two share their ids. The smaller comes last, and so is the one that is guessed.
        "rtx-8000": "1e30 1e78",
        "rtx-6000": "1e30 1e78",
    },
    80: {"a30": "20b7", "a100-40gb": "20b0 20b1 20f1", "a100-80gb": "20b2 20b5"},
    86: {
        "rtx-3060": "2487 2501 2503 2504 2509 2544",
        "rtx-3070": "2484 2488 248d 24c8",
        "rtx-3080": "2206 220a 2216",
        "rtx-3080-ti": "2208",
        "rtx-3090": "2204",
        "rtx-3090-ti": "2203",
        "rtx-a4000": "24b0",
        "rtx-a5000": "2231",
        "rtx-a6000": "2230",
        "a10": "2236",
        "a40": "2235",
    },
    89: {
        "rtx-4060-ti": "2788 2803 2805",
        "rtx-4070": "2709 2786",
        "rtx-4080": "2704",
        "rtx-4090": "2684",
        "rtx-4000-ada": "27b0 27b2",
        "rtx-5000-ada": "26b2",
        "rtx-6000-ada": "26b1",
        "l4": "27b8",
        "l40": "26b5",
        "l40s": "26b9",
    },
    90: {"h100-80gb": "2330 2331", "h100-nvl": "2321", "h200": "2335", "h200-nvl": "233b"},
    100: {"b200": "2901"},
    120: {"rtx-5080": "2c02", "rtx-5090": "2b85", "rtx-pro-6000": "2bb1 2bb4 2bb5"},
}
CARDS = {
    name: Card(name, capability, tuple(ids.split()))
    for capability, cards in _DEVICE_IDS.items()
    for name, ids in cards.items()
}
BY_DEVICE_ID = {device: card for card in CARDS.values() for device in card.device_ids}

_DECORATION = re.compile(
    r"nvidia|geforce|tesla|quadro|generation|blackwell|workstation|server|edition|max-q|pcie|sxm\d?|hbm\de?|[^a-z0-9]"
)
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
