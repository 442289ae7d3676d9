"""The cards of a cluster whose lab file does not name them, from the labels of its nodes."""

from dataclasses import replace

from zerolab.errors import ZerolabError
from zerolab.kube import ApiError, Kube, Object, path_of
from zerolab.lab.cards import CARDS, Card, card_name, described_card, usable_bytes, weakest
from zerolab.lab.problems import BadValueError
from zerolab.lab.units import MIB
from zerolab.plan.cluster.resources import GPU

# NVIDIA's GPU feature discovery, which its operator installs, and then the clouds'.
_NAMES = (f"{GPU}.product", "cloud.google.com/gke-accelerator", "k8s.amazonaws.com/accelerator")
_FIX = "name the cards under `nodes` in the lab file, or set `check_memory: false` in the run"


def find_card(kube: Kube) -> Card:
    """The least that a worker may get."""
    try:
        nodes = kube.items(path_of("nodes"))
    except ApiError:
        message = "the lab names no cards, and only its administrator may look at its nodes"
        raise ZerolabError(message, _FIX) from None
    cards = [_card(node) for node in nodes if int(node["status"]["allocatable"].get(GPU, 0))]
    if not (card := weakest(cards)):
        raise ZerolabError(
            "none of the cluster's nodes offers a GPU",
            "check the nodes, and NVIDIA's driver and device plugin on them",
        )
    return card


def _card(node: Object) -> Card:
    labels: dict[str, str] = node["metadata"].get("labels", {})
    name = next((labels[key] for key in _NAMES if key in labels), "")
    keys = ("memory", "compute.major", "compute.minor")
    mib, major, minor = (labels.get(f"{GPU}.{key}", "") for key in keys)
    if all(map(str.isdecimal, (mib, major, minor))):
        return described_card(name, 10 * int(major) + int(minor), usable_bytes(int(mib) * MIB))
    try:
        card = CARDS[card_name(name)]
    except BadValueError:
        raise ZerolabError(
            f"the run's GPU memory cannot be checked: the lab names no cards, and the labels of "
            f"{node['metadata']['name']} do not say which it has",
            f"install NVIDIA's GPU feature discovery, {_FIX}",
        ) from None
    return replace(card, memory_bytes=usable_bytes(int(mib) * MIB)) if mib.isdecimal() else card
