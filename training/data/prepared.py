"""A submission's record of the cache entries that it trains from, which a restart keeps to."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, BeforeValidator

_FILE = "data.json"


def _as_list(value: object) -> object:
    """0.1.0 had one entry."""
    return [value] if isinstance(value, str) else value


class Prepared(BaseModel):
    trained: Annotated[list[Path], BeforeValidator(_as_list)]
    evaluated: Path | None
    digest: str
    commits: dict[str, str]
    """The commit of each data set on the hub."""
    by_inputs: dict[str, Path] | None = None
    """The entries, by a digest of their data, settings and tokenizer. 0.1.0 kept none."""

    def write(self, folder: Path) -> None:
        (draft := folder / f".partial-{_FILE}").write_text(self.model_dump_json(), "utf-8")
        draft.replace(folder / _FILE)

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls.model_validate_json((folder / _FILE).read_bytes())

    @staticmethod
    def written_ns(folder: Path) -> int | None:
        """None if the folder has no record."""
        return file.stat().st_mtime_ns if (file := folder / _FILE).exists() else None
