"""A lab at a glance, for `zerolab status` and `zerolab web`."""

from dataclasses import dataclass

from zerolab.errors import UnreachableError, ZerolabError
from zerolab.jobs.backends.base import Backend
from zerolab.jobs.backends.cluster import states
from zerolab.jobs.backends.cluster.backend import ClusterBackend
from zerolab.jobs.backends.cluster.maintenance import in_maintenance
from zerolab.jobs.backends.cluster.queue import Entry, Load, read_load
from zerolab.jobs.storage.files import Room
from zerolab.jobs.submissions import Ref, State, user_of
from zerolab.plan.cluster.resources import GPU

_QUOTA = {
    f"requests.{GPU}": "GPUs",
    "requests.cpu": "CPU",
    "requests.memory": "memory",
    "pods": "pods",
}


@dataclass(frozen=True)
class Overview:
    submissions: list[tuple[State, str]]
    """Each with its user."""
    load: Load
    maintenance: dict[str, str]
    room: Room | None

    @property
    def quota_in_use(self) -> list[tuple[str, str, str]]:
        """What is used, of how much, of what."""
        used, hard = self.load.quota["used"], self.load.quota["hard"]
        shown = (key for key in _QUOTA if hard.get(key, "0") != "0")
        return [(used.get(key, "0"), hard[key], _QUOTA[key]) for key in shown]

    def status_of(self, entry: Entry) -> str:
        """Its submission's own word, where the user may see that."""
        own = (s for s, _ in self.submissions if s.ref.id == entry.submission and not s.ended)
        return next((state.status for state in own), entry.status)


def read_overview(backend: Backend, refs: list[Ref]) -> Overview:
    if not isinstance(backend, ClusterBackend):
        here = [(backend.look(ref), user_of(backend.files, ref)) for ref in refs]
        return Overview(here, Load([], {"used": {}, "hard": {}}, []), {}, None)
    kube, files = backend.kube, backend.files
    load = read_load(kube)

    def look(ref: Ref) -> State:
        try:
            return states.look(kube, files, ref, load.queue)
        except UnreachableError:
            raise
        except ZerolabError as error:  # one member's folder must not hide the others'
            return State(ref, "failed", error.message, [])

    submissions = [(look(ref), user_of(files, ref)) for ref in refs]
    return Overview(submissions, load, in_maintenance(kube), files.room())
