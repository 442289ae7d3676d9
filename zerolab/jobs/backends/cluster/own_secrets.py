"""A member's own hub token and trackers' keys, which their jobs get in place of the lab's."""

import base64

from zerolab.kube import Kube, path_of
from zerolab.plan.published import LAB_SECRETS, OWN_SECRETS
from zerolab.plan.spaces import namespace_of


def _path(user: str, name: str = OWN_SECRETS) -> str:
    return path_of("secrets", namespace_of(user), name)


def own_names(kube: Kube, user: str) -> list[str]:
    return sorted((kube.find(_path(user)) or {}).get("data", {}))


def has_secret(kube: Kube, user: str, name: str) -> bool:
    """Whether that user's jobs get one, of their own or of the lab's."""
    secret, key = LAB_SECRETS[name]
    of_the_lab = (kube.find(_path(user, secret)) or {}).get("data", {})
    return key in of_the_lab or name in own_names(kube, user)


def set_secret(kube: Kube, user: str, name: str, value: str | None) -> None:
    """None deletes it."""
    if not kube.find(_path(user)):
        kube.call("POST", _path(user, ""), {"metadata": {"name": OWN_SECRETS}})
    kube.merge(_path(user), {"data": {name: value and base64.b64encode(value.encode()).decode()}})
