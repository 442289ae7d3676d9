"""The Pulumi program with the real SDK and Pulumi's mocks."""

import pulumi
import pytest
from labs import example


def ssh_lab(**run):
    lab = example(**run)
    del lab["proxmox"]
    return {**lab, "ssh": {"user": "ops"}}


def test_ssh_hosts_get_a_cluster_and_the_planned_quota(declare):
    declared = declare(ssh_lab())
    assert (
        declared["ResourceQuota", "ai-training-quota"]["spec"]["hard"]["requests.nvidia.com/gpu"]
        == "4"
    )
    assert {"zero_stage2.json", "zero_stage3.json"} < declared["ConfigMap", "deepspeed-config"][
        "data"
    ].keys()
    assert declared["ConfigMap", "run-optimization-run"]["data"].keys() == {
        "ds_config.json",
        "run.json",
    }
    assert declared["Namespace", "ai-training"]["metadata"]["labels"] == {
        "pod-security.kubernetes.io/enforce": "baseline",
        "zerolab.io/jobs": "administrator",
    }
    # These names are in users' states: changing one would reset a node.
    assert sorted(declared.of("NodeStep")) == [
        *("cluster-init", "cluster-join-gpu-1", "cluster-join-gpu-2", "cluster-kubeconfig"),
        *("cluster-kubelet-cp-1", "cluster-kubelet-gpu-1", "cluster-kubelet-gpu-2"),
        *("cluster-nvidia-gpu-1", "cluster-nvidia-gpu-2"),
        *("cluster-prepare-cp-1", "cluster-prepare-gpu-1", "cluster-prepare-gpu-2"),
        *("machines-cp-1", "machines-gpu-1", "machines-gpu-2"),
        *("machines_access-cp-1", "machines_access-gpu-1", "machines_access-gpu-2"),
        *("machines_firewall-cp-1", "machines_firewall-gpu-1", "machines_firewall-gpu-2"),
        *("nodes-gpu-1", "nodes-gpu-2", "storage-export"),
    ]


def test_every_step_after_first_contact_has_the_pinned_host_key(declare):
    for name, inputs in declare(ssh_lab()).of("NodeStep").items():
        assert ("host_key" in inputs["connection"]) != name.startswith("machines-")


def test_a_storage_node_serves_shared_and_stays_out_of_kubernetes(declare):
    lab = ssh_lab()
    lab["nodes"]["nas"] = {"role": "storage", "address": "192.0.2.20"}
    declared = declare(lab)
    on_it = {name for name in declared.of("NodeStep") if "nas" in name}
    assert on_it == {"machines-nas", "machines_access-nas", "machines_firewall-nas"}
    assert declared.of("NodeStep")["storage-export"]["values"]["CLIENTS"] == "192.0.2.11 192.0.2.12"
    assert declared["PersistentVolume", "zerolab-shared"]["spec"]["nfs"]["server"] == "192.0.2.20"


def test_a_kubeconfig_lab_touches_no_machine(declare):
    declared = declare(
        {"kubeconfig": "k", "quota": {"cpu": 8, "memory": "32Gi"}, "storage": {"nfs": "nas:/lab"}}
    )
    assert not declared.of("NodeStep")
    assert ("DaemonSet", "flannel") not in declared
    assert declared["PersistentVolume", "zerolab-shared"]["spec"]["nfs"] == {
        "server": "nas",
        "path": "/lab",
    }


@pytest.mark.parametrize(
    ("lab", "given", "words"),
    [
        (ssh_lab(global_batch=50), None, "48, 52 or workers: 2"),
        ({"kubeconfig": "k"}, None, "storage.nfs"),
        ({**ssh_lab(), "ssh": {"key_file": "absent"}}, None, "absent does not exist"),
        ({"sandbox": {}}, None, "zerolab sandbox up lab"),
        (ssh_lab(), ssh_lab(seed=1), "is not the one in"),
    ],
)
def test_a_bad_lab_fails_before_any_resource(declare, recorder, lab, given, words):
    with pytest.raises(pulumi.RunError, match=words):
        declare(lab, given)
    assert [kind for kind, _ in recorder if kind != "Stack"] == []


def test_the_queue_has_what_the_quota_leaves_and_a_limited_member_has_their_own(declare):
    declared = declare({**ssh_lab(), "users": {"ada": {"gpus": 2}, "ben": {}}})

    def amounts(kind, name, key):
        [group] = declared[kind, name]["spec"]["resourceGroups"]
        return {r["name"]: r[key] for r in group["flavors"][0]["resources"] if key in r}

    whole = {"cpu": "15950m", "memory": "65280Mi", "nvidia.com/gpu": "4", "pods": "9"}
    assert amounts("Cohort", "zerolab", "nominalQuota") == whole
    assert sorted(declared.of("LocalQueue")) == [
        "default",
        "low",
        "zerolab-member-ada/low",
        "zerolab-member-ada/member-ada",
        "zerolab-member-ben/default",
        "zerolab-member-ben/low",
    ]
    assert not amounts("ClusterQueue", "zerolab-low", "borrowingLimit")
    limit = amounts("ClusterQueue", "zerolab-member-ada", "borrowingLimit")
    assert limit == {"nvidia.com/gpu": "2"}


def test_without_the_queue_nothing_of_kueue_is_declared(declare):
    assert "kueue" not in str(declare({**ssh_lab(), "queue": False})).lower()
