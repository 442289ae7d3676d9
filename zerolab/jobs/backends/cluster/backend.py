"""The submissions of a deployed lab."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from zerolab.jobs.backends.base import Backend
from zerolab.jobs.backends.cluster import connect, states
from zerolab.jobs.backends.cluster.queue import read_queue
from zerolab.jobs.storage.files import shared_path
from zerolab.jobs.submissions import RUNS, Ref, State
from zerolab.kube import Kube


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

    def active(self) -> list[Ref]:
        entries = read_queue(self.kube)
        return [Ref(e.run, e.submission, self.root) for e in entries if e.run and e.submission]

    def model_folder(self, which: str) -> str | None:
        return shared_path(which) if "/" in which else None


@contextlib.contextmanager
def open_cluster(kube: Kube) -> Iterator[ClusterBackend]:
    with connect.open_files(kube) as files:
        yield ClusterBackend(files, RUNS, kube)
