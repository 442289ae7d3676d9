"""Each member's own space: a namespace, and a folder that their pods see as /shared.

The administrator has `ai-training`, and sees the whole export as /shared.
"""

from dataclasses import dataclass
from pathlib import PurePosixPath

from zerolab.lab.schema import ADMINISTRATOR
from zerolab.lab.stack import SHARED
from zerolab.plan.published import NAMESPACE

MEMBER_NAMESPACE = "zerolab-member-"
"""Followed by the member's name."""
JOBS_LABEL = "zerolab.io/jobs"
"""On every namespace in which jobs run: `administrator` or `member`."""

# Folders at the top of the export.
MEMBERS = "members"
FORMER_MEMBERS = "former-members"
COMMON = "common"
MODELS = "models"
RECORDS = f"{COMMON}/.lab"
"""The accounts, and news of jobs. The queue's keeper writes them, and members can only read."""

LASTING_HOME = f"{SHARED}/home"
NOTIFY_SETTINGS = f"{LASTING_HOME}/.zerolab/notify.json"


@dataclass(frozen=True)
class Mount:
    path: str
    folder: str
    """Of the export. No member can replace it with a link, since none can write to its parent."""
    read_only: bool = False


def namespace_of(user: str) -> str:
    return NAMESPACE if user == ADMINISTRATOR else f"{MEMBER_NAMESPACE}{user}"


def user_in(namespace: str) -> str | None:
    """None for a namespace in which no jobs run."""
    if namespace.startswith(MEMBER_NAMESPACE):
        return namespace.removeprefix(MEMBER_NAMESPACE)
    return ADMINISTRATOR if namespace == NAMESPACE else None


def mounts_of(user: str) -> list[Mount]:
    if user == ADMINISTRATOR:
        return [Mount(SHARED, "")]
    return [
        Mount(SHARED, f"{MEMBERS}/{user}"),
        Mount(f"{SHARED}/{MODELS}", MODELS, read_only=True),
        Mount(f"{SHARED}/{COMMON}", COMMON, read_only=True),
        Mount(f"{SHARED}/{COMMON}/{user}", f"{COMMON}/{user}"),
    ]


def volume_mounts(user: str, volume: str) -> list[dict[str, object]]:
    """For a container of that user's."""
    return [
        {
            "name": volume,
            "mountPath": mount.path,
            **({"subPath": mount.folder} if mount.folder else {}),
            **({"readOnly": True} if mount.read_only else {}),
        }
        for mount in mounts_of(user)
    ]


def seen_by(viewer: str, owner: str, path: str) -> str:
    """A path of the owner's pods, as the viewer's have it."""
    if viewer == owner or not PurePosixPath(path).is_relative_to(SHARED):
        return path
    mount = next(
        m for m in reversed(mounts_of(owner)) if PurePosixPath(path).is_relative_to(m.path)
    )
    return str(PurePosixPath(SHARED, mount.folder, PurePosixPath(path).relative_to(mount.path)))


def owner_of(path: str, viewer: str) -> str:
    """Who may change it, beside the administrator."""
    top, name, *_ = *PurePosixPath(path).relative_to(SHARED).parts, "", ""
    if name and (top == COMMON or (top == MEMBERS and viewer == ADMINISTRATOR)):
        return name
    return ADMINISTRATOR if top in (COMMON, MODELS) else viewer
