"""The GPUs that zerolab knows, and the ways in which people and programs spell them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from zerolab.lab.problems import BadValueError, either, suggest
from zerolab.lab.units import GIB


@dataclass(frozen=True)
class Card:
    name: str
    capability: int
    """CUDA's compute capability, times ten."""
    device_ids: tuple[str, ...]
    """Under NVIDIA's PCI vendor id, as the PCI ID Repository lists them."""
    memory_bytes: int
    """The total that CUDA reports: the size on the box, less the driver's part and any ECC."""
    tflops: float
    """Dense 16-bit matrix products with 32-bit sums, as training does them."""
    pcie_gbytes_per_s: float
    """In one direction, in a slot as fast as the card."""

    @property
    def bf16(self) -> bool:
        return self.capability >= 80

    @property
    def since_turing(self) -> bool:
        """CUDA 13 and NVIDIA's open kernel modules both start there."""
        return self.capability >= 75


# Name, capability, GiB, TFLOPS, PCIe GB/s and ids; docs/internals/memory.md has the sources. Where
# one name covers several boards, these are the figures of the lesser. Of cards that share an id,
# the smaller comes last, and so is the one that is guessed.
_TABLE = (
    ("v100-16gb", 70, 15.7, 112, 16, "1db1 1db2 1db3 1db4 1df5"),
    ("v100-32gb", 70, 31.7, 112, 16, "1db5 1db6 1db7 1db8 1df6"),
    ("rtx-2080-ti", 75, 10.5, 54, 16, "1e04 1e07"),
    ("titan-rtx", 75, 23.4, 130, 16, "1e02"),
    ("t4", 75, 14.5, 65, 16, "1eb8"),
    ("rtx-8000", 75, 44.4, 130, 16, "1e30 1e78"),
    ("rtx-6000", 75, 21.9, 130, 16, "1e30 1e78"),
    ("a30", 80, 23.4, 165, 32, "20b7"),
    ("a100-40gb", 80, 39.3, 312, 32, "20b0 20b1 20f1"),
    ("a100-80gb", 80, 79.1, 312, 32, "20b2 20b5"),
    ("a800-40gb", 80, 39.3, 312, 32, "20bd 20f6"),
    ("a800-80gb", 80, 79.1, 312, 32, "20f3 20f5"),
    ("rtx-3060", 86, 11.6, 25, 32, "2487 2501 2503 2504 2509 2544"),
    ("rtx-3070", 86, 7.6, 41, 32, "2484 2488 248d 24c8"),
    ("rtx-3080-12gb", 86, 11.6, 61, 32, "220a"),
    ("rtx-3080", 86, 9.6, 60, 32, "2206 220a 2216"),
    ("rtx-3080-ti", 86, 11.6, 68, 32, "2208"),
    ("rtx-3090", 86, 23.5, 71, 32, "2204"),
    ("rtx-3090-ti", 86, 23.5, 80, 32, "2203"),
    ("rtx-a4000", 86, 15.6, 77, 32, "24b0"),
    ("rtx-a5000", 86, 23.5, 111, 32, "2231"),
    ("rtx-a6000", 86, 47.4, 155, 32, "2230"),
    ("a10", 86, 21.9, 125, 32, "2236"),
    ("a40", 86, 44.3, 150, 32, "2235"),
    ("rtx-3060-ti", 86, 7.6, 32, 32, "2414 2486 2489 248e 24c9"),
    ("rtx-3070-ti", 86, 7.6, 43, 32, "2207 2482 248c"),
    ("rtx-a2000-12gb", 86, 11.6, 32, 32, "2571"),
    ("rtx-4060-ti-16gb", 89, 15.5, 44, 16, "2805"),
    ("rtx-4060-ti", 89, 7.6, 44, 16, "2788 2803 2805"),
    ("rtx-4070", 89, 11.6, 58, 32, "2709 2786"),
    ("rtx-4080", 89, 15.5, 97, 32, "2704"),
    ("rtx-4090", 89, 23.5, 165, 32, "2684"),
    ("rtx-4000-ada", 89, 19.5, 77, 32, "27b0 27b2"),
    ("rtx-5000-ada", 89, 31.4, 261, 32, "26b2"),
    ("rtx-6000-ada", 89, 47.3, 364, 32, "26b1"),
    ("l4", 89, 21.9, 121, 32, "27b8"),
    ("l40", 89, 44.3, 181, 32, "26b5"),
    ("l40s", 89, 44.3, 362, 32, "26b9"),
    ("rtx-4060", 89, 7.6, 30, 16, "2808 2882"),
    ("rtx-4070-super", 89, 11.6, 71, 32, "2783"),
    ("rtx-4070-ti", 89, 11.6, 80, 32, "2782"),
    ("rtx-4070-ti-super", 89, 15.5, 88, 32, "2689 2705"),
    ("rtx-4080-super", 89, 15.5, 104, 32, "2702 2703"),
    ("rtx-4090-d", 89, 23.5, 147, 32, "2685"),
    ("rtx-2000-ada", 89, 15.5, 48, 16, "28b0"),
    ("rtx-4500-ada", 89, 23.5, 158, 32, "27b1"),
    ("rtx-5880-ada", 89, 47.3, 277, 32, "26b3"),
    ("l20", 89, 44.3, 119, 32, "26b7 26ba"),
    ("h100-80gb", 90, 79.1, 756, 63, "2330 2331"),
    ("h100-nvl", 90, 93.0, 835, 63, "2321"),
    ("h200", 90, 139.7, 989, 63, "2335"),
    ("h200-nvl", 90, 139.7, 835, 63, "233b"),
    ("h800", 90, 79.1, 756, 63, "2322 2324"),
    ("h20", 90, 94.9, 148, 63, "2329"),
    ("b200", 100, 178.3, 2250, 63, "2901"),
    ("rtx-5080", 120, 15.4, 113, 63, "2c02"),
    ("rtx-5090", 120, 31.3, 210, 63, "2b85"),
    ("rtx-pro-6000", 120, 94.9, 500, 63, "2bb1 2bb4 2bb5"),
    ("rtx-5060", 120, 7.5, 38, 32, "2d05 2f06"),
    ("rtx-5060-ti-16gb", 120, 15.4, 47, 32, "2d04"),
    ("rtx-5060-ti-8gb", 120, 7.5, 47, 32, "2d04"),
    ("rtx-5070", 120, 11.4, 62, 63, "2f04"),
    ("rtx-5070-ti", 120, 15.4, 88, 63, "2c05"),
    ("rtx-5090-d", 120, 31.3, 210, 63, "2b87"),
    ("rtx-pro-2000", 120, 15.4, 68, 32, "2d30"),
    ("rtx-pro-4000", 120, 23.4, 96, 32, "2c33 2c34"),
    ("rtx-pro-4500", 120, 31.3, 202, 63, "2c31 2c3a"),
    ("rtx-pro-5000-72gb", 120, 70.5, 268, 63, "2bb3"),
    ("rtx-pro-5000-48gb", 120, 47.0, 268, 63, "2bb3"),
)
CARDS = {
    name: Card(name, capability, tuple(ids.split()), int(memory_gib * GIB), tflops, pcie)
    for name, capability, memory_gib, tflops, pcie, ids in _TABLE
}
BY_DEVICE_ID = {device: card for card in CARDS.values() for device in card.device_ids}

# Its speeds stand in for a card that is not in the table. They only rank ZeRO settings.
_TYPICAL_CARD = "rtx-3090"
_SIZE = re.compile(r"(?<![a-z\d])(\d+) ?(?:gib|gb|g)\b")
# After a card's name, these make it another card.
_OTHER_MODEL = r"(?! (ti|super|ada|nvl|laptop|mobile|[a-z])\b)"
_ALIASES = {"h 100 l": "h 100 nvl", " sff ": " "}


def usable_bytes(size_bytes: int) -> int:
    """Of the size that nvidia-smi shows. The driver keeps the rest."""
    return size_bytes * 47 // 48


def described_card(name: str, capability: int, memory_bytes: int) -> Card:
    """One that the driver has told of, which need not be in the table."""
    try:
        card = CARDS[card_name(name)]
    except BadValueError:
        card = replace(CARDS[_TYPICAL_CARD], name=name or "card", device_ids=())
    return replace(card, capability=capability, memory_bytes=memory_bytes)


def weakest(cards: Sequence[Card]) -> Card | None:
    """What a worker can count on, if it may get any of them."""
    if not cards:
        return None
    smallest = min(cards, key=lambda card: card.memory_bytes)
    return replace(smallest, capability=min(card.capability for card in cards))


def card_name(spelling: str) -> str:
    """Takes a name as nvidia-smi, lspci, Proxmox or a shop has it."""
    text = spelling.lower().replace("_", " ")
    if re.search(r"6000/8000", text):
        raise BadValueError(f"{spelling} is either of two cards", "use rtx-6000 or rtx-8000")
    words = _words(_SIZE.sub(" ", text))
    for alias, usual in _ALIASES.items():
        words = words.replace(alias, usual)
    # People leave out the RTX: 3090, A6000.
    words = re.sub(r"^ ((nvidia|geforce|quadro) )*(?!rtx|nvidia|geforce|quadro)", " rtx ", words)
    models = {name: _words(_SIZE.sub(" ", name)) for name in CARDS}
    found = [m for m in models.values() if re.search(m.rstrip() + r"\b" + _OTHER_MODEL, words)]
    if not found or re.search(" (laptop|mobile) ", words):
        fix = (
            f"{suggest(spelling, CARDS)} (for another NVIDIA card since Turing, name the nearest "
            "in age, and give its size as gpus.memory)"
        )
        raise BadValueError(f"{spelling!r} is not in zerolab's table of cards", fix)
    return _of_size(spelling, [name for name in CARDS if models[name] == max(found, key=len)])


def _words(text: str) -> str:
    """Runs of letters and of digits, each between spaces."""
    return f" {' '.join(re.findall(r'[a-z]+|[0-9]+', text))} "


def _of_size(spelling: str, names: list[str]) -> str:
    """`names` are the sizes in which one model comes."""
    if not (size := _SIZE.search(spelling.lower().replace("_", " "))):
        if usual := [name for name in names if not (names[1:] and _SIZE.search(name))]:
            return usual[0]
        raise BadValueError(f"{spelling} comes in several sizes", f"use {either(names)}")
    for name in names:
        if 0.88 <= CARDS[name].memory_bytes / GIB / max(1, int(size[1])) <= 1:
            return name
    raise BadValueError(
        f"zerolab's table has {either(names)}, but not with {size[1]} GB",
        f"use {names[0]} (and give its size as gpus.memory)",
    )
