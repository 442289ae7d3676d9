import json

import pytest
from lab_project import UP

from zerolab.jobs.backends.cluster.connect import open_files_in

CHECKS = (
    "kubernetes",
    "nodes",
    "dns",
    "operator",
    "queue",
    "storage",
    "all-reduce",
    "configmaps",
    "quota",
    "isolation",
    "limits",
)


def test_verify_passes_and_proves_the_quota(lab):
    report = lab.report("verify", "local")
    statuses = {check["name"]: check["status"] for check in report["checks"]}
    assert statuses == {**dict.fromkeys(CHECKS, "ok"), "gpus": "skipped"}
    assert "exceeded quota" in report["checks"][-3]["message"]


@pytest.mark.parametrize("options", [(), ("--refresh",)])
def test_a_second_up_changes_nothing(lab, options):
    assert "unchanged" in lab.pulumi(*UP, "--expect-no-changes", *options).stdout


def test_editing_a_run_changes_its_config_map_and_nothing_else(lab):
    with lab.edited("stage: 3", "stage: 1"):
        assert lab.changes() == {"run-sharded": "update"}
        assert "deploy the file first" in lab.zerolab("train", "local", "sharded", status=1).stderr
        lab.pulumi(*UP)
        data = json.loads(lab.kubectl("get", "configmap/run-sharded", "-o", "json").stdout)["data"]
        assert json.loads(data["ds_config.json"])["zero_optimization"]["stage"] == 1
    lab.pulumi(*UP)


def test_a_bad_lab_fails_preview_in_the_words_of_plan(lab):
    with lab.edited("global_batch: 8", "global_batch: 7"):
        planned = lab.zerolab("plan", "local", status=1).stderr
        preview = lab.pulumi("preview", status=None)
    assert preview.returncode != 0
    assert "7 does not divide" in planned
    assert all(line.strip() in preview.stdout for line in planned.splitlines())
    assert "Traceback" not in preview.stdout


def test_pulumi_and_plan_read_awkward_yaml_alike(lab):
    lab.add_stack("awkward", {"sandbox": {}})
    salt = lab.stack_file("awkward").read_text().splitlines()[-1]
    text = f"""\
{salt}
config:
  zerolab:lab:
    kubeconfig: no
    quota: {{cpu: 1.5, memory: 64 GiB, pods: 1_0}}
    storage: {{nfs: "nas:/a b", protect: no}}
    runs:
      a: &a {{model: ./tiny, data: 1:00.txt, learning_rate: 2e-5, steps: 1e3, seed: 4294967295}}
      b: {{<<: *a, steps: , epochs: 0x2, zero: {{}}}}
"""
    lab.stack_file("awkward").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    # The program looks for the kubeconfig only once Pulumi's reading equals its own.
    assert "/no does not exist" in lab.pulumi("preview", stack="awkward", status=None).stdout


def test_verify_and_refresh_notice_changes_by_hand_and_up_mends_them(lab):
    lab.kubectl("patch", "configmap/run-demo", "-p", '{"data": {"run.json": "{}"}}')
    lab.kubectl(
        "patch",
        "quota/ai-training-quota",
        "-p",
        '{"spec": {"hard": {"requests.nvidia.com/gpu": "9"}}}',
    )
    lab.on("cp-1", "rm", "/etc/exports.d/zerolab.exports")
    report = lab.report("verify", "local", status=1)
    assert [check["name"] for check in report["checks"] if check["status"] == "failed"] == [
        "configmaps",
        "quota",
    ]
    assert lab.changes("--refresh") == dict.fromkeys(
        ["run-demo", "ai-training-quota", "storage-export"], "update"
    )
    lab.pulumi(*UP, "--refresh")
    assert lab.report("verify", "local")["ok"]
    lab.on("cp-1", "test", "-s", "/etc/exports.d/zerolab.exports")


def test_a_machine_with_another_host_key_is_refused(lab):
    key = "/etc/ssh/ssh_host_ed25519_key"
    swap = f"mv {key} /root/key && ssh-keygen -q -t ed25519 -N '' -f {key} && systemctl reload ssh"
    lab.on("worker-1", "sh", "-c", swap)
    try:
        result = lab.pulumi("refresh", "--preview-only", status=None)
    finally:
        lab.on(
            "worker-1", "sh", "-c", f"mv /root/key {key} && rm {key}.pub && systemctl reload ssh"
        )
    assert result.returncode != 0
    assert "another host key" in result.stdout


def test_the_control_plane_reaches_a_pod_on_another_node(lab):
    """As the API server must, for Kueue's webhooks and for Prometheus."""
    pods = lab.objects(
        "pods", "--namespace=zerolab-system", "--field-selector=spec.nodeName=worker-1"
    )
    [name] = (n for pod in pods if (n := pod["metadata"]["name"]).startswith("zerolab-node-"))
    with open_files_in(lab.kube, "zerolab-system", name) as files:
        lab.on("cp-1", "bash", "-c", "</dev/tcp/{address}/{port}".format(**files.ask("listen")))


def test_a_pod_cannot_mount_the_node(lab):
    spec = {
        "containers": [{"name": "a", "image": "a"}],
        "volumes": [{"name": "a", "hostPath": {"path": "/"}}],
    }
    result = lab.kubectl(
        "run",
        "a",
        "--image=a",
        "--dry-run=server",
        f"--overrides={json.dumps({'spec': spec})}",
        status=1,
    )
    assert "violates PodSecurity" in result.stderr


def test_the_sandboxs_network_has_no_way_out(lab):
    routes = json.loads(lab.zerolab("sandbox", "exec", "--", "ip", "-json", "route").stdout)
    assert [(route["dst"], route["dev"]) for route in routes] == [("10.200.0.0/24", "lan")]
