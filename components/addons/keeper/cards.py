"""Each node's cards: who holds them, and how busy they are."""

import re
import urllib.request
from collections.abc import Iterable, Mapping
from http.client import HTTPException

from .api import GPU, Object, amount, condition

_EXPORTER, _PORT = "dcgm-exporter", 9400
_FIELDS = {
    "DCGM_FI_DEV_GPU_UTIL": ("busy_percent", 1),
    "DCGM_FI_DEV_FB_USED": ("memory_used_bytes", 2**20),
}
_SAMPLE = re.compile(r"^(\w+)\{(.*)\} ([\d.e+]+)$", re.MULTILINE)
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')
_UNKNOWN = dict.fromkeys(("model", "user", "job", "busy_percent", "memory_used_bytes"))


def scrape(pods: Iterable[Object], namespace: str) -> dict[str, str]:
    """What the DCGM exporter of each node says."""
    texts = {}
    for pod in pods:
        if (pod["metadata"]["namespace"], pod["app"]) == (namespace, _EXPORTER) and pod["address"]:
            try:
                with urllib.request.urlopen(
                    f"http://{pod['address']}:{_PORT}/metrics", None, 5
                ) as r:
                    texts[pod["node"]] = r.read().decode(errors="replace")
            except (OSError, HTTPException) as error:
                print(f"no load of {pod['node']}: {error}")
    return texts


def describe(
    nodes: Iterable[Object], pods: list[tuple[str, Object]], metrics: Mapping[str, str]
) -> list[Object]:
    """`pods` are those of jobs, each after its user."""
    described = []
    for node in sorted(nodes, key=lambda node: node["metadata"]["name"]):
        name, room = node["metadata"]["name"], node["status"].get("allocatable", {})
        here = [(user, pod) for user, pod in pods if pod["node"] == name and not pod["end"]]
        count = round(amount(node["status"].get("capacity", {}).get(GPU, 0)))
        described.append(
            {
                "name": name,
                "ready": condition(node, "Ready").get("status") == "True",
                "cpu": amount(room.get("cpu", 0)),
                "cpu_held": round(sum(pod["cpu"] for _, pod in here), 3),
                "users": sorted({user for user, _ in here}),
                "cards": _cards(count, here, metrics.get(name, "")),
            }
        )
    return described


def _cards(count: int, pods: list[tuple[str, Object]], metrics: str) -> list[Object]:
    """Only the exporter knows which card a pod has. Without it, the held ones come first."""
    holders = {
        (pod["metadata"]["namespace"], pod["metadata"]["name"]): {"user": user, "job": pod["job"]}
        for user, pod in pods
    }
    cards = {index: {"index": index, **_UNKNOWN} for index in range(count)}
    for metric, text, value in _SAMPLE.findall(metrics):
        labels = dict(_LABEL.findall(text))
        if metric in _FIELDS and labels.get("gpu", "").isdecimal():
            (field, factor), index = _FIELDS[metric], int(labels["gpu"])
            card = cards.setdefault(index, {"index": index, **_UNKNOWN})
            card |= {"model": labels.get("modelName"), field: round(float(value) * factor)}
            card |= holders.get((labels.get("namespace"), labels.get("pod")), {})
    held = [{"user": user, "job": pod["job"]} for user, pod in pods for _ in range(pod["gpus"])]
    for card in cards.values():
        if (holder := {"user": card["user"], "job": card["job"]}) in held:
            held.remove(holder)
    for card, holder in zip([c for c in cards.values() if not c["user"]], held, strict=False):
        # Which card it has is a guess, so that card's load says nothing of it.
        card.update(holder, busy_percent=None, memory_used_bytes=None)
    return [cards[index] for index in sorted(cards)]
