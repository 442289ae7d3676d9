"""What counts in our own cluster and in one that is not ours. tests/cluster has a real one."""

from types import SimpleNamespace

import pytest

from zerolab.drift.additions import Additions

DECLARED = [
    {"kind": "Namespace", "metadata": {"name": name}} for name in ("ai-training", "zerolab-system")
] + [
    {
        "kind": "PersistentVolume",
        "metadata": {"name": "zerolab-shared"},
        "spec": {"nfs": {"server": "nas", "path": "/srv/lab"}},
    }
]


def named(namespace=None, **rest):
    return {"metadata": {"name": "a"} | ({"namespace": namespace} if namespace else {}), **rest}


def binding(role, namespace=None, **subject):
    return named(namespace, roleRef={"name": role}, subjects=[subject])


def pod(namespace, limits, *volumes):
    spec = {"containers": [{"resources": {"limits": limits}}], "volumes": list(volumes)}
    return named(namespace, spec=spec)


@pytest.mark.parametrize(
    ("plural", "item", "counts_in"),
    [
        ("rolebindings", binding("view", "ai-training", name="eve"), "any"),
        ("rolebindings", binding("view", "theirs", name="eve"), "ours"),
        ("clusterrolebindings", binding("view", name="x", namespace="zerolab-system"), "any"),
        ("clusterrolebindings", binding("view", name="system:serviceaccounts:ai-training"), "any"),
        ("clusterrolebindings", binding("view", name="system:serviceaccounts"), "ours"),
        ("clusterrolebindings", binding("view", name="system:authenticated"), "ours"),
        ("clusterrolebindings", binding("system:discovery", name="system:authenticated"), "none"),
        ("clusterrolebindings", binding("cluster-admin", name="system:masters"), "none"),
        (
            "clusterrolebindings",
            binding("cluster-admin", name="x", namespace="kube-system"),
            "ours",
        ),
        ("limitranges", named("ai-training"), "any"),
        ("limitranges", named("theirs"), "none"),
        ("services", named("ai-training", spec={"type": "ClusterIP"}), "none"),
        ("services", named("theirs", spec={"type": "LoadBalancer"}), "ours"),
        ("persistentvolumes", named(spec={"nfs": {"server": "nas", "path": "/srv/"}}), "any"),
        ("persistentvolumes", named(spec={"nfs": {"server": "nas", "path": "/srv/lab2"}}), "none"),
        ("persistentvolumes", named(spec={"hostPath": {"path": "/"}}), "ours"),
        ("clusterqueues", named(spec={"cohortName": "zerolab"}), "any"),
        ("mutatingwebhookconfigurations", named(), "ours"),
        ("pods", pod("default", {"nvidia.com/gpu": "1"}), "ours"),
        ("pods", pod("default", {}, {"hostPath": {}}), "ours"),
        ("pods", pod("ai-training", {"nvidia.com/gpu": "1"}), "none"),
        ("nodes", named(spec={}), "ours"),
    ],
)
@pytest.mark.parametrize("is_ours", [True, False])
def test_an_addition_counts_where_it_concerns_the_lab(plural, item, counts_in, is_ours):
    kube = SimpleNamespace(
        find=lambda path, *_, **__: {"items": [item] * path.endswith(f"/{plural}")}
    )
    deployed = SimpleNamespace(
        objects=DECLARED,
        control_plane="cp-1" if is_ours else None,
        kubeconfig="theirs.yaml",
        lab=SimpleNamespace(queue=True),
        outputs=lambda _: [],
    )
    changes = list(Additions(kube, deployed).changes())
    assert len(changes) == (counts_in == "any" or (counts_in == "ours" and is_ours))
    assert all(" delete " in change.commands[0].command for change in changes)
