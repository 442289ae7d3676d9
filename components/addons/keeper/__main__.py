"""The keeper's round: it orders the queue, keeps the accounts, and tells members of both.

python -m keeper SETTINGS_AS_JSON
"""

import json
import math
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

from . import cards, jobs, ledger, order, pods
from .api import GPU, Object, Patch, Watch, call, condition, kind_of, labels_of, path_of
from .dead_ends import DeadEnds
from .news import News

_SHARED = Path("/shared")
_ENDED = "zerolab.io/ended"
_JOB_UID = "kueue.x-k8s.io/job-uid"
_ROUND_S, _LEAST_ROUND_S, _SCRAPE_S, _STORAGE_S = 3, 0.5, 10, 60
# A ConfigMap holds 1 MiB.
_MOST_LISTED = 400

Pairs = list[tuple[Object, Object]]


@dataclass(frozen=True)
class Settings:
    namespace: str
    system_namespace: str
    members_prefix: str
    administrator: str
    cohort: str
    records: str
    """The folder, below /shared."""

    def user_of(self, item: Object) -> str | None:
        namespace: str = item["metadata"]["namespace"]
        if namespace.startswith(self.members_prefix):
            return namespace.removeprefix(self.members_prefix)
        return self.administrator if namespace == self.namespace else None

    def folder_of(self, job: Object) -> Path | None:
        labels, user = labels_of(job), self.user_of(job)
        run, submission = labels.get("zerolab.io/run"), labels.get("zerolab.io/submission")
        home = _SHARED if user == self.administrator else _SHARED / f"members/{user}"
        return home / "runs" / run / submission if run and submission else None


class Keeper:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._changed = settings, threading.Event()
        self._deleted_pods: queue.SimpleQueue[Object] = queue.SimpleQueue()
        self._gone: list[Object] = []
        open_jobs = f"!{_ENDED},!ray.io/originated-from-crd"
        self._watches = {
            kind: Watch(kind, self._changed, open_jobs, jobs.without_bulk)
            for kind in ("RayJob", "Job", "Workload")
        } | {kind: Watch(kind, self._changed) for kind in ("Cohort", "ClusterQueue", "Node")}
        self._watches["Pod"] = Watch("Pod", self._changed, "", pods.summary, self._on_pod_deleted)
        self._dead_ends, self._metrics = DeadEnds(), dict[str, str]()
        self._books: tuple[ledger.Ledger, News] | None = None
        self._published: Object = {}

    def run(self) -> None:
        _repeat(self._scrape, _SCRAPE_S)
        while True:
            self._changed.wait(_ROUND_S)
            self._changed.clear()
            if all(watch.is_current for watch in self._watches.values()):
                _attempt(self._round)
            time.sleep(_LEAST_ROUND_S)

    def _on_pod_deleted(self, pod: Object) -> None:
        self._deleted_pods.put({**pod, "end": pod["end"] or time.time()})

    def _scrape(self) -> None:
        self._metrics = cards.scrape(self._items("Pod"), self._settings.system_namespace)

    def _items(self, kind: str) -> list[Object]:
        return self._watches[kind].items()

    def _round(self) -> None:
        now, settings = time.time(), self._settings
        by_uid = {j["metadata"]["uid"]: j for j in self._items("RayJob") + self._items("Job")}
        pairs: Pairs = []
        patches: list[Patch] = []
        for workload in filter(settings.user_of, self._items("Workload")):
            job = by_uid.get(labels_of(workload).get(_JOB_UID))
            if condition(workload, "Finished").get("status") == "True":
                # Ended jobs stay for a week. With this label, no listing has to carry them.
                ended = {"metadata": {"labels": {_ENDED: "true"}}}
                patches += [(path_of(kind_of(job), job), ended)] if job else []
                patches.append((path_of("Workload", workload), ended))
            elif job and "deletionTimestamp" not in job["metadata"]:
                pairs.append((workload, job))
        # A full or absent disk must not stop the queue.
        _attempt(lambda: self._keep_books(pairs, now))
        places = self._arrange(pairs, now)
        changes = [
            (place.priority, workload)
            for workload, _ in pairs
            if (place := places.get(workload["metadata"]["uid"]))
            and place.priority != workload["spec"].get("priority")
        ]
        # The highest first, so that Kueue never sees a job at the head that is not to be there.
        for priority, workload in sorted(changes, key=lambda change: -change[0]):
            _patch(path_of("Workload", workload), {"spec": {"priority": priority}})
        for path, change in *self._dead_ends.patches(pairs, now), *patches[:20]:
            _patch(path, change)
        self._publish(pairs, places)

    def _of_jobs(self, found: list[Object]) -> Iterator[tuple[str, Object]]:
        for pod in found:
            if (user := self._settings.user_of(pod)) and not pod["is_standing"]:
                yield user, pod

    def _keep_books(self, pairs: Pairs, now: float) -> None:
        # In this order, so that a pod which is deleted meanwhile is in one of them.
        present = self._items("Pod")
        while not self._deleted_pods.empty():
            self._gone.append(self._deleted_pods.get())
        if not self._books:
            if not (_SHARED / ".layout").exists():  # the first `pulumi up` has yet to make `common`
                return
            settings = self._settings
            folder = _SHARED / settings.records
            self._books = ledger.Ledger(folder, now), News(folder)
            _repeat(
                lambda: ledger.note_storage(folder, _SHARED, settings.administrator, time.time()),
                _STORAGE_S,
                50,
            )
        accounts, news = self._books
        accounts.note(self._of_jobs([*self._gone, *present]), now)
        self._gone.clear()
        news.note(dict(self._events(pairs)), now)

    def _events(self, pairs: Pairs) -> Iterator[tuple[str, Object]]:
        for workload, job in pairs:
            if folder := self._settings.folder_of(job):
                event = "started" if jobs.is_admitted(workload) else None
                event = "preempted" if jobs.is_preempted(workload) else event
                names = {"run": folder.parent.name, "submission": folder.name}
                user = self._settings.user_of(job)
                yield job["metadata"]["uid"], {"user": user, **names, "event": event}

    def _arrange(self, pairs: Pairs, now: float) -> dict[str, order.Place]:
        settings = self._settings
        cohorts = [c for c in self._items("Cohort") if c["metadata"]["name"] == settings.cohort]
        if not cohorts:
            return {}
        capacity = jobs.quota_of(cohorts[0], "nominalQuota")
        limits = {
            each["metadata"]["name"]: jobs.quota_of(each, "borrowingLimit").get(GPU, math.inf)
            for each in self._items("ClusterQueue")
        }
        is_anyone_waiting = not all(jobs.is_admitted(workload) for workload, _ in pairs)
        competing = [
            jobs.in_order(
                workload,
                job,
                settings.user_of(job) or "",
                limits.get(f"{settings.cohort}-{workload['spec'].get('queueName')}", math.inf),
                settings.folder_of(job) if is_anyone_waiting else None,
                now,
            )
            for workload, job in pairs
            if jobs.competes(workload)
        ]
        shares = self._books[0].shares("gpus" if capacity[GPU] else "cpu") if self._books else {}
        return order.arrange(competing, capacity, shares, now)

    def _publish(self, pairs: Pairs, places: dict[str, order.Place]) -> None:
        listed = [jobs.for_members(w, job, places.get(w["metadata"]["uid"])) for w, job in pairs]
        listed.sort(key=lambda entry: entry["place"].get("position") or 0)
        held = list(self._of_jobs(self._items("Pod")))
        data = {
            "queue.json": json.dumps(listed[:_MOST_LISTED]),
            "nodes.json": json.dumps(cards.describe(self._items("Node"), held, self._metrics)),
        }
        if data != self._published:
            path = f"/api/v1/namespaces/{self._settings.namespace}/configmaps/lab-queue"
            call(path, {"data": data})
            self._published = data


def _patch(path: str, change: Object) -> None:
    _attempt(lambda: call(path, change))


def _attempt(action: Callable[[], object]) -> None:
    """The next round tries again. No one job, however it was made, may end the keeper."""
    try:
        action()
    except (OSError, HTTPException) as error:
        print(f"will try again: {error}")
    except Exception:
        traceback.print_exc()


def _repeat(action: Callable[[], object], every_s: float, rest: float = 0) -> None:
    """With a pause of at least `rest` times as long as the action has taken."""

    def loop() -> None:
        while True:
            began = time.monotonic()
            _attempt(action)
            time.sleep(max(every_s, rest * (time.monotonic() - began)))

    threading.Thread(target=loop, daemon=True).start()


if __name__ == "__main__":
    Keeper(Settings(**json.loads(sys.argv[1]))).run()
