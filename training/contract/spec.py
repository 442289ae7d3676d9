"""The run contract: the two files that tell the entrypoint everything. Needs no torch."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic

from typing_extensions import TypeVar

from zerolab.training.contract.formats import read_job
from zerolab.training.contract.jobs import Job, Train
from zerolab.training.contract.records import Submission
from zerolab.training.errors import RunError

MOUNT_PATH = "/opt/deepspeed-config"
# A worker pod's NVMe disk. Each submission swaps to a folder of its own in there.
SCRATCH_PATH = "/scratch"

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".json")
DATA_SUFFIXES = (".txt", ".text", ".md", *JSON_LINES_SUFFIXES, ".csv", ".tsv", ".parquet")


_Job_co = TypeVar("_Job_co", bound=Job, default=Job, covariant=True)
_Kind = TypeVar("_Kind", bound=Job)


@dataclass(frozen=True)
class Contract(Generic[_Job_co]):
    run: _Job_co
    ds_config: dict[str, Any]

    @property
    def submission(self) -> Submission:
        if self.run.submission is None:
            raise RunError("run.json has no `submission`; start runs with `zerolab train`")
        return self.run.submission

    def with_run(self, **changes: object) -> "Contract[_Job_co]":
        return Contract(self.run.model_copy(update=changes), self.ds_config)

    def files(self) -> dict[str, str]:
        return {
            "ds_config.json": json.dumps(self.ds_config, indent=2) + "\n",
            "run.json": self.run.model_dump_json(indent=2) + "\n",
        }

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in self.files().items():
            (folder / name).write_text(text, encoding="utf-8")

    @staticmethod
    def read(folder: Path) -> "Contract[Job]":
        ds_config = json.loads((folder / "ds_config.json").read_bytes())
        return Contract(read_job((folder / "run.json").read_bytes()), ds_config)

    def of_kind(self, kind: type[_Kind]) -> "Contract[_Kind]":
        if not isinstance(self.run, kind):
            raise RunError(f"{self.run.name} is not a {kind.__name__.lower()} job")
        return Contract(self.run, self.ds_config)


TrainContract = Contract[Train]
