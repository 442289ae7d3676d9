"""The submissions of a deployed lab."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from zerolab.jobs.backends.base import Backend
from zerolab.jobs.backends.cluster import connect, states
from zerolab.jobs.backends.cluster.job_objects import delete_job, find_job
from zerolab.jobs.backends.cluster.queue import read_queue
from zerolab.jobs.storage.files import shared_path
from zerolab.jobs.submissions import RUNS, Ref, State
from zerolab.kube import Kube
from zerolab.plan.published import PAUSES_ANNOTATION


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
        """Raises for another member's, since that would only pause it."""
        job = find_job(self.kube, ref)
        if not job or PAUSES_ANNOTATION not in job["metadata"].get("annotations", {}):
            return False
        delete_job(self.kube, job, dryRun="All")
        return not self.look(ref).message and super().ask_to_save(ref)

    def active(self) -> list[Ref]:
        entries = read_queue(self.kube)
        return [Ref(e.run, e.submission, self.root) for e in entries if e.run and e.submission]

    def model_folder(self, which: str) -> str | None:
        return shared_path(which) if "/" in which else None


@contextlib.contextmanager
def open_cluster(kube: Kube) -> Iterator[ClusterBackend]:
    with connect.open_files(kube) as files:
        yield ClusterBackend(files, RUNS, kube)
