import re

import pytest
from kubernetes.utils import parse_quantity
from labs import ROOT, edited, example, plan_of

from zerolab.jobs.backends.cluster.job_objects import job_name
from zerolab.jobs.backends.cluster.job_pods import Setting
from zerolab.jobs.backends.cluster.rayjob import ray_job
from zerolab.jobs.submissions import new_id
from zerolab.plan.published import config_maps
from zerolab.training.contract.records import Submission


@pytest.mark.parametrize("run", [{}, {"gpus_per_pod": 1}, {"workers": 3, "global_batch": 6}])
def test_the_job_asks_for_exactly_what_the_plan_counted(tmp_path, run):
    plan = plan_of(tmp_path, example(**run))
    [planned] = plan.runs.values()
    submission = Submission(id=new_id(), folder="/f", data_path="/d", model_path="/m")
    spec = ray_job(planned.contract.with_run(submission=submission), Setting(plan.runtime))["spec"]
    cluster = spec["rayClusterSpec"]
    pods = [spec["submitterPodTemplate"], cluster["headGroupSpec"]["template"]]
    for group in cluster["workerGroupSpecs"]:
        pods += [group["template"]] * group["replicas"]

    for key, amount in planned.total.as_quota().items():
        kind, _, name = key.partition(".")
        asked = (pod["spec"]["containers"][0]["resources"][kind].get(name, 0) for pod in pods)
        assert (len(pods) if key == "pods" else sum(map(parse_quantity, asked))) == parse_quantity(
            amount
        )
    gpus = sum(
        int(g["rayStartParams"]["num-gpus"]) * g["replicas"] for g in cluster["workerGroupSpecs"]
    )
    assert gpus == planned.batch.workers


def test_the_longest_run_name_fits_kuberays_limit():
    assert len(job_name("a" * 40, new_id())) == 47


@pytest.mark.parametrize(("nvidia", "disabled"), [({}, "1"), ({"p2p": True}, "0")])
def test_only_workers_come_near_a_gpu_and_have_safe_nccl_settings(tmp_path, nvidia, disabled):
    plan = plan_of(tmp_path, {**example(), "nvidia": nvidia})
    [planned] = plan.runs.values()
    submission = Submission(id=new_id(), folder="/f", data_path="/d", model_path="/m")
    spec = ray_job(planned.contract.with_run(submission=submission), Setting(plan.runtime))["spec"]
    head = spec["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]
    worker = spec["rayClusterSpec"]["workerGroupSpecs"][0]["template"]["spec"]
    assert (head.get("runtimeClassName"), worker["runtimeClassName"]) == (None, "nvidia")
    [container] = worker["containers"]
    assert {"name": "NCCL_P2P_DISABLE", "value": disabled} in container["env"]
    [shm] = (
        mount["name"] for mount in container["volumeMounts"] if mount["mountPath"] == "/dev/shm"
    )
    memory = {"medium": "Memory", "sizeLimit": container["resources"]["limits"]["memory"]}
    assert {"name": shm, "emptyDir": memory} in worker["volumes"]


@pytest.mark.parametrize("offload", ["nvme", "none"])
def test_only_the_workers_of_a_run_that_swaps_get_the_scratch_disk(tmp_path, offload):
    sizes = {f"nodes.gpu-{n}.scratch": "100Gi" for n in (1, 2)}
    plan = plan_of(tmp_path, edited(example(zero={"offload": offload}), sizes))
    [planned] = plan.runs.values()
    submission = Submission(id=new_id(), folder="/f", data_path="/d", model_path="/m")
    job = ray_job(planned.contract.with_run(submission=submission), Setting(plan.runtime))
    cluster = job["spec"]["rayClusterSpec"]
    assert ("'claimName': 'scratch'" in str(cluster["workerGroupSpecs"])) == (offload == "nvme")
    assert "'scratch'" not in str(cluster["headGroupSpec"])


def test_the_code_that_pods_mount_is_the_whole_package(tmp_path):
    plan = plan_of(tmp_path, example())
    [planned] = plan.runs.values()
    submission = Submission(id=new_id(), folder="/f", data_path="/d", model_path="/m")
    spec = ray_job(planned.contract.with_run(submission=submission), Setting(plan.runtime))["spec"]
    [code] = (v for v in spec["submitterPodTemplate"]["spec"]["volumes"] if v["name"] == "code")
    data = config_maps(plan)[code["configMap"]["name"]]
    mounted = {item["path"]: data[item["key"]] for item in code["configMap"]["items"]}
    package = ROOT / "training"
    assert mounted == {str(f.relative_to(package)): f.read_text() for f in package.rglob("*.py")}
    assert all(re.fullmatch(r"[\w.-]+", key) for key in data)
    assert len("".join(data.values()).encode()) < 2**20  # the limit of a ConfigMap
