"""Sizes and CPU amounts, read as people write them and written as Kubernetes stores them."""

import re
from decimal import Decimal

from zerolab.lab.problems import BadValueError

MIB = 2**20
GIB = 2**30
TIB = 2**40

_AMOUNT = r"(\d{1,12}(?:\.\d{1,6})?)"


def parse_size(value: object) -> int:
    """Bytes. GB means GiB, as it does on a memory module and in Proxmox."""
    text = str(value).strip()
    if match := re.fullmatch(rf"{_AMOUNT}\s*([mgt])i?b?", text, re.IGNORECASE):
        mebibytes = int(Decimal(match[1]) * {"m": 1, "g": 2**10, "t": 2**20}[match[2].lower()])
        if mebibytes:
            return mebibytes * MIB
    if re.fullmatch(_AMOUNT, text) and Decimal(text):
        raise BadValueError(
            f"{text} has no unit",
            f"write {text}{'Gi' if Decimal(text) < 4096 else 'Mi'}, or the unit you mean",
        )
    raise BadValueError(f"{value!r} is not a size", "write it like 512Mi, 64Gi or 1.5Ti")


def parse_cpu(value: object) -> int:
    """Thousandths of a core."""
    if match := re.fullmatch(rf"{_AMOUNT}\s*(m?)", str(value).strip()):
        millis = int(Decimal(match[1]) * (1 if match[2] else 1000))
        if millis:
            return millis
    raise BadValueError(f"{value!r} is not an amount of CPU", "write it like 16, 1.5 or 500m")


def format_size(size_bytes: int) -> str:
    for unit, factor in ("Ti", TIB), ("Gi", GIB):
        if size_bytes and size_bytes % factor == 0:
            return f"{size_bytes // factor}{unit}"
    return f"{size_bytes // MIB}Mi"


def format_cpu(millis: int) -> str:
    return f"{millis}m" if millis % 1000 else str(millis // 1000)
