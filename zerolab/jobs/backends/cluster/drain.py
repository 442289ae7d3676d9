"""Empties nodes of jobs. The lab's own standing pods stay, and come back with their node."""

import contextlib
import time
from collections.abc import Callable, Collection, Iterator

from zerolab.errors import UnreachableError, ZerolabError
from zerolab.jobs.backends.base import SAVE_S
from zerolab.jobs.backends.cluster import maintenance
from zerolab.jobs.backends.cluster.connect import in_reach, open_files
from zerolab.jobs.backends.cluster.job_objects import active_jobs, ref_of
from zerolab.jobs.backends.cluster.queue import is_held
from zerolab.jobs.storage.files import Files
from zerolab.kube import Kube, Object, is_ready
from zerolab.lab.units import format_duration
from zerolab.plan.published import PAUSES_ANNOTATION, USER_LABEL
from zerolab.training.contract.folder import METRICS_FILE, PAUSE_FILE, PAUSED_FILE

FINISH_S = 3600
_PODS_GONE_S = 180
_POLL_S = 2

Say = Callable[[str], object]
Running = list[tuple[Object, list[Object]]]
"""Jobs, each with its pods that have not ended."""


def _title(job: Object) -> str:
    user = job["metadata"].get("labels", {}).get(USER_LABEL)
    name: str = job["metadata"]["name"]
    return f"{name} ({user})" if user else name


def _pauses(job: Object) -> bool:
    return PAUSES_ANNOTATION in job["metadata"].get("annotations", {})


def _is_of(pod: Object, job: Object) -> bool:
    if pod["metadata"]["namespace"] != job["metadata"]["namespace"]:
        return False
    labels = pod["metadata"].get("labels", {})
    if cluster := labels.get("ray.io/cluster"):
        # A job that is being suspended forgets its cluster before the pods have gone.
        return bool(cluster.rpartition("-")[0] == job["metadata"]["name"])
    return bool(labels.get("batch.kubernetes.io/job-name") == job["metadata"]["name"])


def _with_pods(kube: Kube, jobs: list[Object]) -> Running:
    """Those that have any."""
    pods = [
        p for p in in_reach(kube, "pods") if p["status"]["phase"] not in ("Succeeded", "Failed")
    ]
    found = ((job, [pod for pod in pods if _is_of(pod, job)]) for job in jobs)
    return [(job, own) for job, own in found if own]


def _running_on(kube: Kube, nodes: Collection[str]) -> Running:
    running = _with_pods(kube, active_jobs(kube))
    return [(j, own) for j, own in running if any(p["spec"].get("nodeName") in nodes for p in own)]


def jobs_at_risk(kube: Kube, nodes: Collection[str]) -> Iterator[str]:
    for job, _ in _running_on(kube, nodes):
        if not _pauses(job):
            yield (
                f"{_title(job)} cannot save a checkpoint on request: if it is interrupted, it "
                "starts again with only what it has saved by itself"
            )


def _ask_to_pause(files: Files, jobs: list[Object]) -> list[tuple[Object, str]]:
    """Returns those that can, each with its folder."""
    asked = []
    for job in jobs:
        if _pauses(job) and (ref := ref_of(job)):
            try:
                files.write(f"{ref.folder}/{PAUSE_FILE}", "")
            except UnreachableError:
                raise
            except ZerolabError:  # one member's full or broken folder must not cost the others
                continue
            asked.append((job, ref.folder))
    return asked


def _save(kube: Kube, running: Running, timeout_s: int, say: Say) -> None:
    jobs = [job for job, pods in running if _pauses(job) and all(map(is_ready, pods))]
    if not jobs:
        return
    deadline, saving = time.monotonic() + timeout_s, {}
    try:
        with open_files(kube) as files:
            for job, folder in _ask_to_pause(files, jobs):
                # Before its first step, a run has nothing to lose.
                if files.tail(f"{folder}/{METRICS_FILE}", -1):
                    saving[_title(job)] = folder
                    say(f"Asking {_title(job)} to save a checkpoint")
            while saving and time.monotonic() < deadline:
                time.sleep(_POLL_S)
                left = {_title(job) for job, _ in _with_pods(kube, active_jobs(kube))}
                for title, folder in list(saving.items()):
                    if (step := files.tail(f"{folder}/{PAUSED_FILE}")).isdigit():
                        say(f"{title} will go on from step {int(step)}")
                    if step or title not in left:
                        del saving[title]
    except ZerolabError as error:
        say(f"No job could be asked to save: {error.message}")
    for title in saving:
        say(f"{title} has not saved in {format_duration(timeout_s)}, and loses some steps")


def _hold(kube: Kube, jobs: list[Object], say: Say) -> None:
    """Returns when their pods have gone."""
    for job in jobs:
        maintenance.hold(kube, job)
    deadline = time.monotonic() + _PODS_GONE_S
    while jobs and (left := sorted(_title(job) for job, _ in _with_pods(kube, jobs))):
        if time.monotonic() > deadline:
            say(f"Pods of {', '.join(left)} have not ended; their node may be down")
            break
        time.sleep(_POLL_S)
    if any(map(_pauses, jobs)):
        # Also for a run that was only starting: its next start is then no restart.
        with contextlib.suppress(ZerolabError), open_files(kube) as files:
            _ask_to_pause(files, jobs)


def pause_and_hold(kube: Kube, jobs: list[Object], say: Say) -> None:
    """Those that can save a checkpoint first do."""
    if jobs:
        _save(kube, _with_pods(kube, jobs), SAVE_S, say)
        _hold(kube, jobs, say)


class Drain:
    """Both ways put the nodes in maintenance, which lasts until `end_maintenance` of `reason`."""

    def __init__(self, kube: Kube, nodes: Collection[str], reason: str, say: Say) -> None:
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
        _save(self._kube, _running_on(self._kube, self._nodes), timeout_s, self._say)
        # Without those that have ended in the meantime.
        self._requeue([job for job, _ in _running_on(self._kube, self._nodes)])

    def _begin(self) -> None:
        for line in jobs_at_risk(self._kube, self._nodes):
            self._say(line)
        maintenance.begin_maintenance(self._kube, self._nodes, self._reason)

    def _requeue(self, jobs: list[Object]) -> None:
        _hold(self._kube, jobs, self._say)
        released = maintenance.release_jobs(self._kube, jobs)
        for job in jobs:
            waits = "" if job in released else ", and waits for the end of the maintenance"
            self._say(f"{_title(job)} is back in the queue{waits}")
