"""Two guests as an `ssh` lab. One lab, in order.

With FROM_RELEASE=1, the release deploys it first, and what each probe finds there is printed.
"""

import os

import pytest
from drift_checks import drift
from installs import install_without_torch, portable_python, release_source
from lab_project import UP
from labs import ROOT
from vm.guests import OUTSIDER
from vm.probes import PROBES, reached_from_outside, start_pods
from vm.project import guest_project, timed

from zerolab import versions
from zerolab.sandbox.packages import write_index, write_package

pytestmark = pytest.mark.timeout(7200)

FROM_RELEASE = bool(os.environ.get("FROM_RELEASE"))
MEMORY_GIB = 8


@pytest.fixture(scope="module")
def lab():
    with guest_project(release_source() if FROM_RELEASE else ROOT) as lab:
        lan, names = lab.network, ("cp-1", "worker-1")
        with timed("boot"):
            for name in names:
                lan.start(name, MEMORY_GIB)
            for name in names:
                lan.wait_for(name)
        size = {"cores": 2, "memory": f"{MEMORY_GIB}Gi"}
        nodes = {name: {"address": lan.addresses[name], **size} for name in names}
        nodes["cp-1"] |= {"role": "control-plane", "training": True}
        ssh = {"user": "ops", "key_file": str(lan.image / "key")}
        lab.add_stack(
            "local", {"ssh": ssh, "nodes": nodes, "kubernetes": versions.SANDBOX_KUBERNETES}
        )
        if FROM_RELEASE:
            with timed("the release's pulumi up"):
                lab.pulumi(*UP)
            start_pods(lab)
            for probe in PROBES:
                print(f"in the release, {probe.__name__}: {probe(lab)}", flush=True)
            lab.kubectl("delete", "pods", *names)
            install_without_torch(lan.folder, portable_python())
        with timed("pulumi up"):
            lab.pulumi(*UP)
        yield lab


@pytest.fixture(scope="module")
def pods(lab):
    start_pods(lab)


def test_verify_passes_on_cgroup_v2_with_kernel_nfs_and_containerd_2(lab):
    with timed("verify"):
        report = lab.report("verify", "local", "--wait", "900")
    assert "all-reduce" in {check["name"] for check in report["checks"] if check["status"] == "ok"}
    assert lab.on("worker-1", "stat", "-fc%T", "/sys/fs/cgroup").stdout == "cgroup2fs\n"
    lab.on("worker-1", "findmnt", "-t", "nfs4")
    runtimes = {n["status"]["nodeInfo"]["containerRuntimeVersion"] for n in lab.objects("nodes")}
    assert [runtime[:15] for runtime in runtimes] == ["containerd://2."]


@pytest.mark.parametrize("probe", PROBES)
def test_that(lab, pods, probe):
    assert probe(lab)


def test_other_services_of_the_machines_stay_open(lab):
    control, worker = lab.network.addresses.values()
    lab.on("worker-1", "systemd-run", "--socket-property=ListenStream=8080", "sleep", "infinity")
    for place in (control, 22), (control, 6443), (worker, 22), (worker, 8080), (worker, 111):
        assert reached_from_outside(lab, *place)


def test_node_update_patches_held_packages_and_reboots_beside_a_broken_source(lab):
    (source := lab.network.folder / "updates").mkdir()
    runc = {"usr/sbin/runc": lab.network.folder / "runc"}
    with runc["usr/sbin/runc"].open("w") as stream:
        lab.start(*lab.network.command("worker-1", "cat", "/usr/sbin/runc"), stdout=stream).wait()
    write_package(source, "runc", "99-1", runc)
    write_index(source)
    sources = f"deb [trusted=yes] copy:{source} ./\ndeb http://{OUTSIDER}/gone stable main\n"
    lab.on("worker-1", "sh", "-c", 'printf %s "$0" >/etc/apt/sources.list', sources)
    boot = ("worker-1", "cat", "/proc/sys/kernel/random/boot_id")
    before = lab.on(*boot).stdout
    with timed("node update"):
        said = lab.zerolab("node", "update", "local", "worker-1").stderr
    assert "now has runc 99-1" in said and f"could not be read: http://{OUTSIDER}/gone" in said
    assert lab.on(*boot).stdout != before
    assert "runc" in lab.on("worker-1", "apt-mark", "showhold").stdout.split()
    assert lab.report("status", "local")["maintenance"] == {}
    assert not reached_from_outside(lab, lab.network.addresses["worker-1"], 10250)
    drift(lab, "clean")
