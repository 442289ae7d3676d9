"""Tells the name of a data set on the hub from a file's path."""

import re
from dataclasses import dataclass

_PREFIX = "hf://datasets/"
_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([\w./-]+))?(?::(.+))?", re.ASCII)
# A dot in a data set's name is mostly part of a number, as in OpenHermes-2.5.
_FILE_SUFFIX = re.compile(r"\.(?!v\d)[a-z][a-z0-9]{0,7}$", re.IGNORECASE)
_SPLIT = re.compile(r"(\w[\w.-]*)(?:\[(\d{0,18}):(\d{0,18})\])?")

WAY_AROUND_HUB = (
    "or save it as a file where the hub can be reached, with "
    'datasets.load_dataset(NAME, split=SPLIT).to_parquet("rows.parquet"), and name that file'
)


@dataclass(frozen=True)
class HubName:
    """owner/name[@revision][:split]"""

    repository: str
    revision: str | None
    split: str | None


def hub_name(written: str) -> HubName | None:
    """None for a path."""
    found = _NAME.fullmatch(written.removeprefix(_PREFIX))
    if not found:
        return None
    is_file = _FILE_SUFFIX.search(found[1]) or _FILE_SUFFIX.search(written)
    return None if is_file and not written.startswith(_PREFIX) else HubName(*found.groups())


def split_and_rows(written: str) -> tuple[str, slice] | None:
    """From `train` or `train[:5000]`. None if it is neither."""
    if not (found := _SPLIT.fullmatch(written)):
        return None
    return found[1], slice(int(found[2] or 0), int(found[3]) if found[3] else None)
