"""Brings the lab's folders and jobs in line with its members: who has come, and who has left."""

import contextlib
import json
import time
from collections.abc import Callable, Collection, Iterator
from datetime import timedelta
from pathlib import Path

from rich.filesize import decimal

from zerolab.errors import ZerolabError
from zerolab.jobs.backends.cluster import states, submit
from zerolab.jobs.backends.cluster.backend import open_cluster
from zerolab.jobs.backends.cluster.connect import file_pod, open_files
from zerolab.jobs.backends.cluster.drain import pause_and_hold
from zerolab.jobs.backends.cluster.job_objects import (
    delete_job,
    find_job,
    is_active,
    job_path,
    list_jobs,
    ref_of,
)
from zerolab.jobs.storage import layout_agent
from zerolab.jobs.submissions import Ref, runs_of
from zerolab.kube import Kube, Object, path_of
from zerolab.lab.schema import ADMINISTRATOR
from zerolab.lab.stack import SHARED
from zerolab.plan.published import NAMESPACE, USER_LABEL
from zerolab.plan.spaces import COMMON, FORMER_MEMBERS, MEMBERS, namespace_of
from zerolab.training.contract.folder import CONTRACT_FOLDER
from zerolab.training.contract.formats import read_job
from zerolab.training.contract.spec import Contract

Say = Callable[[str], object]

# What let the members of 0.1.0 into the administrator's namespace.
_ONE_NAMESPACE = path_of("rbac.authorization.k8s.io/v1/rolebindings", NAMESPACE, "zerolab-members")
_FINALIZER_S = 30


def _jobs_of(kube: Kube, user: str) -> list[Object]:
    return [job for job in list_jobs(kube) if job["metadata"]["namespace"] == namespace_of(user)]


def _misplaced(kube: Kube) -> list[Object]:
    """Members' jobs in the administrator's namespace, oldest first."""
    jobs = (job for job in _jobs_of(kube, ADMINISTRATOR) if is_active(job) and ref_of(job))
    theirs = (
        j for j in jobs if j["metadata"]["labels"].get(USER_LABEL) not in (None, ADMINISTRATOR)
    )
    return sorted(theirs, key=lambda job: job["metadata"]["creationTimestamp"])


def what_will_happen(kube: Kube, leaving: Collection[str]) -> Iterator[str]:
    for job in _misplaced(kube):
        yield (
            f"{job['metadata']['name']} moves to its owner's namespace. If it has begun, it goes "
            "on there from its last checkpoint"
        )
    for user in leaving:
        names = [job["metadata"]["name"] for job in _jobs_of(kube, user) if is_active(job)]
        yield f"{user} leaves. Jobs that will be saved and stopped: {', '.join(names) or 'none'}"
        with open_files(kube) as files:
            entries = [
                f"{prefix}{entry.name} ({decimal(entry.size)})"
                for top, prefix in ((MEMBERS, ""), (COMMON, f"{COMMON}/{user}/"))
                if files.stat(folder := f"{SHARED}/{top}/{user}")
                for entry in files.listing(folder, with_sizes=True)
                if entry.size
            ]
        yield (
            f"Files of {user} that stay for the administrator alone, in {SHARED}/{FORMER_MEMBERS}: "
            f"{', '.join(entries) or 'none'}"
        )


def arrange(kube: Kube, members: list[str], leaving: Collection[str], say: Say) -> None:
    for user in leaving:
        _stop_all(kube, user, say)
    moving = _misplaced(kube)
    pause_and_hold(kube, moving, say)
    if had_members := bool(kube.find(_ONE_NAMESPACE)):
        with open_files(kube) as files:
            for user in members:  # only these objects know how some of their jobs have ended
                states.remove_old_jobs(kube, files, user, timedelta(0))
    asked = json.dumps({"members": members, "had_members": had_members})
    command = ["python", "-u", "-c", Path(layout_agent.__file__).read_text("utf-8"), asked]
    with kube.execute(NAMESPACE, file_pod(kube), command) as process:
        succeeded, printed = process.finish()
    if not succeeded:
        fix = f"see that {SHARED} has room and is writable by user 1000, and deploy again"
        raise ZerolabError(f"the members' folders could not be made: {printed[-1000:]}", fix)
    for line in filter(None, printed.splitlines()):
        say(line)
    for job in moving:
        _move(kube, job, members, say)


def _stop_all(kube: Kube, user: str, say: Say) -> None:
    jobs = _jobs_of(kube, user)
    pause_and_hold(kube, list(filter(is_active, jobs)), say)
    with open_cluster(kube) as backend:
        for ref in filter(None, map(ref_of, filter(is_active, jobs))):
            with contextlib.suppress(ZerolabError):  # it has ended, or its folder is damaged
                backend.stop(ref)
    for job in jobs:
        delete_job(kube, job)
    # In a cluster that is not ours, KubeRay has stopped watching the namespace by now.
    deadline = time.monotonic() + _FINALIZER_S
    while (left := _jobs_of(kube, user)) and time.monotonic() < deadline:
        time.sleep(1)
    for job in left:
        kube.merge(job_path(job), {"metadata": {"finalizers": None}})


def _move(kube: Kube, job: Object, members: list[str], say: Say) -> None:
    """It is made anew from its contract, with today's code and its owner's mounts."""
    old, user = ref_of(job), job["metadata"]["labels"][USER_LABEL]
    assert old
    if user not in members:
        with open_cluster(kube) as backend:
            backend.stop(old)
        say(f"{old.run} {old.id} is stopped, since {user} is no member")
        return
    ref = Ref(old.run, old.id, runs_of(user, ADMINISTRATOR), user)
    if not find_job(kube, ref):
        with open_files(kube) as files:
            run, config = (
                files.tail(f"{ref.folder}/{CONTRACT_FOLDER}/{name}")
                for name in ("run.json", "ds_config.json")
            )
        contract = Contract(read_job(run), json.loads(config))
        submit.create_job(kube, submit.job_for(kube, contract, submit.read_limits(kube)), contract)
    delete_job(kube, job)
    say(f"{ref.run} {ref.id} waits in the queue, now in {namespace_of(user)}")
