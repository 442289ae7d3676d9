"""Keeps `datasets` to the hub and to a scratch folder.

It takes these settings only from the environment, at an import that may have happened already.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def confined(scratch: Path) -> Iterator[None]:
    from datasets import config
    from huggingface_hub import constants

    settings: list[tuple[Any, str, object]] = [
        # Each is a request to another host than the hub.
        (config, "HF_UPDATE_DOWNLOAD_COUNTS", False),
        (config, "USE_PARQUET_EXPORT", False),
        (config, "HF_DATASETS_CACHE", scratch),
        (config, "DOWNLOADED_DATASETS_PATH", scratch / "downloads"),
        (constants, "HF_HUB_CACHE", str(scratch / "hub")),
    ]
    with contextlib.ExitStack() as undo:
        for module, name, value in settings:
            undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)
        yield
