"""The submissions of a deployed lab."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath

from zerolab.jobs.backends.base import Backend
from zerolab.jobs.backends.cluster import connect, states
from zerolab.jobs.backends.cluster.job_objects import active_jobs, find_job, ref_of
from zerolab.jobs.storage.files import shared_path
from zerolab.jobs.submissions import RUNS, Ref, State, runs_of
from zerolab.kube import Kube
from zerolab.lab.schema import ADMINISTRATOR
from zerolab.lab.stack import SHARED
from zerolab.plan.published import PAUSES_ANNOTATION
from zerolab.plan.spaces import MEMBERS


@dataclass
class ClusterBackend(Backend):
    kube: Kube

    @cached_property
    def user(self) -> str:
        return connect.whoami(self.kube)

    def look(self, ref: Ref) -> State:
        return states.look(self.kube, self.files, ref)

    def stop(self, ref: Ref) -> State:
        return states.stop(self.kube, self.files, ref)

    def ask_to_save(self, ref: Ref) -> bool:
        job = find_job(self.kube, ref)
        if not job or PAUSES_ANNOTATION not in job["metadata"].get("annotations", {}):
            return False
        return super().ask_to_save(ref)

    def active(self) -> list[Ref]:
        return [ref for job in active_jobs(self.kube) if (ref := ref_of(job, self.user))]

    def _all(self) -> list[Ref]:
        def folders(path: str, pattern: str) -> Iterator[PurePosixPath]:
            return map(
                PurePosixPath, self.files.ask("submissions", path=path, pattern=pattern)["paths"]
            )

        owned = [(self.user, folder) for folder in folders(self.root, "*/*")]
        if self.user == ADMINISTRATOR:
            owned += [(f.parents[2].name, f) for f in folders(f"{SHARED}/{MEMBERS}", "*/runs/*/*")]
        return [Ref(f.parent.name, f.name, runs_of(user, self.user), user) for user, f in owned]

    def model_folder(self, which: str) -> str | None:
        return shared_path(which) if "/" in which else None


@contextlib.contextmanager
def open_cluster(kube: Kube) -> Iterator[ClusterBackend]:
    with connect.open_files(kube) as files:
        yield ClusterBackend(files, RUNS, kube)
