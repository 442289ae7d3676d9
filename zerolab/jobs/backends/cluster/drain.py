"""Empties nodes of jobs. The lab's own standing pods stay, and come back with their node."""

import contextlib
import time
from collections.abc import Callable, Collection, Iterator

from zerolab.errors import ZerolabError
from zerolab.jobs.backends.base import SAVE_S
from zerolab.jobs.backends.cluster import maintenance
from zerolab.jobs.backends.cluster.connect import open_files
from zerolab.jobs.backends.cluster.job_objects import ref_of
from zerolab.jobs.backends.cluster.queue import is_held
from zerolab.jobs.storage.files import Files
from zerolab.kube import Kube, Object, is_ready, path_of
from zerolab.lab.units import format_duration
from zerolab.plan.published import NAMESPACE, PAUSES_ANNOTATION, USER_LABEL
from zerolab.training.contract.folder import METRICS_FILE, PAUSE_FILE, PAUSED_FILE

FINISH_S = 3600
_PODS_GONE_S = 180
_POLL_S = 2

Running = list[tuple[Object, list[Object]]]
"""Jobs, each with its pods that have not ended."""


def _title(job: Object) -> str:
    user = job["metadata"].get("labels", {}).get(USER_LABEL)
    name: str = job["metadata"]["name"]
    return f"{name} ({user})" if user else name


def _pauses(job: Object) -> bool:
    return PAUSES_ANNOTATION in job["metadata"].get("annotations", {})


def _is_of(pod: Object, job: Object) -> bool:
    labels = pod["metadata"].get("labels", {})
    if cluster := labels.get("ray.io/cluster"):
        # A job that is being suspended forgets its cluster before the pods have gone.
        return bool(cluster.rpartition("-")[0] == job["metadata"]["name"])
    return bool(labels.get("batch.kubernetes.io/job-name") == job["metadata"]["name"])


def _running_on(kube: Kube, nodes: Collection[str]) -> Running:
    listed = kube.items(path_of("pods", NAMESPACE))
    pods = [pod for pod in listed if pod["status"]["phase"] not in ("Succeeded", "Failed")]
    found = ((job, [p for p in pods if _is_of(p, job)]) for job in maintenance.active_jobs(kube))
    return [
        (job, own) for job, own in found if any(p["spec"].get("nodeName") in nodes for p in own)
    ]


def jobs_at_risk(kube: Kube, nodes: Collection[str]) -> Iterator[str]:
    for job, _ in _running_on(kube, nodes):
        if not _pauses(job):
            yield (
                f"{_title(job)} cannot save a checkpoint on request: if it is interrupted, it "
                "starts again with only what it has saved by itself"
            )


def _ask_to_pause(files: Files, jobs: list[Object]) -> list[tuple[Object, str]]:
    """Returns those that can, each with its folder."""
    asked = [(job, ref.folder) for job in jobs if _pauses(job) and (ref := ref_of(job))]
    for _, folder in asked:
        files.write(f"{folder}/{PAUSE_FILE}", "")
    return asked


class Drain:
    """Both ways put the nodes in maintenance, which lasts until `end_maintenance` of `reason`."""

    def __init__(
        self, kube: Kube, nodes: Collection[str], reason: str, say: Callable[[str], object]
    ) -> None:
        self._kube, self._nodes, self._reason, self._say = kube, nodes, reason, say

    def when_finished(self, timeout_s: int = FINISH_S) -> None:
        self._begin()
        deadline, told = time.monotonic() + timeout_s, ""
        while running := _running_on(self._kube, self._nodes):
            # With a pod that no node takes now, or half gone already, a job would never end.
            stuck = [
                job
                for job, pods in running
                if is_held(job) or not all(pod["spec"].get("nodeName") for pod in pods)
            ]
            names = ", ".join(_title(job) for job, _ in running)
            if time.monotonic() > deadline:
                raise ZerolabError(
                    f"after {format_duration(timeout_s)}, these still run: {names}",
                    "no new job starts there. Run it again, or with --now to put them back in "
                    "the queue; `zerolab node resume` ends the maintenance",
                )
            if stuck:
                self._requeue(stuck)
            elif names != told:
                self._say(f"Waiting up to {format_duration(timeout_s)} for {(told := names)}")
            time.sleep(_POLL_S)

    def now(self, timeout_s: int = SAVE_S) -> None:
        """`timeout_s` is for saving. A job that misses it keeps its last checkpoint."""
        self._begin()
        running = _running_on(self._kube, self._nodes)
        whole = [job for job, pods in running if _pauses(job) and all(map(is_ready, pods))]
        if whole:
            try:
                self._save(whole, timeout_s)
            except ZerolabError as error:
                self._say(f"No job could be asked to save: {error.message}")
        # Without those that have ended in the meantime.
        self._requeue([job for job, _ in _running_on(self._kube, self._nodes)])

    def _begin(self) -> None:
        for line in jobs_at_risk(self._kube, self._nodes):
            self._say(line)
        maintenance.begin_maintenance(self._kube, self._nodes, self._reason)

    def _save(self, jobs: list[Object], timeout_s: int) -> None:
        deadline, saving = time.monotonic() + timeout_s, {}
        with open_files(self._kube) as files:
            for job, folder in _ask_to_pause(files, jobs):
                # Before its first step, a run has nothing to lose.
                if files.tail(f"{folder}/{METRICS_FILE}", -1):
                    saving[_title(job)] = folder
                    self._say(f"Asking {_title(job)} to save a checkpoint")
            while saving and time.monotonic() < deadline:
                time.sleep(_POLL_S)
                running = {_title(job) for job, _ in _running_on(self._kube, self._nodes)}
                for title, folder in list(saving.items()):
                    if (step := files.tail(f"{folder}/{PAUSED_FILE}")).isdigit():
                        self._say(f"{title} will go on from step {int(step)}")
                    if step or title not in running:
                        del saving[title]
        for title in saving:
            self._say(
                f"{title} has not saved in {format_duration(timeout_s)}, and loses some steps"
            )

    def _requeue(self, jobs: list[Object]) -> None:
        for job in jobs:
            maintenance.hold(self._kube, job)
        names, deadline = set(map(_title, jobs)), time.monotonic() + _PODS_GONE_S
        while left := names & {_title(job) for job, _ in _running_on(self._kube, self._nodes)}:
            if time.monotonic() > deadline:
                self._say(
                    f"Pods of {', '.join(sorted(left))} have not ended; their node may be down"
                )
                break
            time.sleep(_POLL_S)
        if any(map(_pauses, jobs)):
            # Also for a run that was only starting: its next start is then no restart.
            with contextlib.suppress(ZerolabError), open_files(self._kube) as files:
                _ask_to_pause(files, jobs)
        released = maintenance.release_jobs(self._kube, jobs)
        for job in jobs:
            waits = "" if job in released else ", and waits for the end of the maintenance"
            self._say(f"{_title(job)} is back in the queue{waits}")
