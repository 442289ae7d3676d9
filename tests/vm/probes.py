"""What only a real kernel shows. Each probe says whether the lab behaves as it should."""

import json
import subprocess
import sys

from vm.guests import SLOWER

from zerolab import versions

SHARED = "/srv/zerolab/shared"
_LIMIT_MIB = 256
_SEND_TO_VXLAN = """
import socket, sys
header = bytes([8, 0, 0, 0, 0, 0, 1, 0])
for _ in range(500):
    socket.socket(type=socket.SOCK_DGRAM).sendto(header + bytes(1200), (sys.argv[1], 8472))
"""


def start_pods(lab):
    """One on each node, named after it, with /shared as jobs have it."""
    for node in "cp-1", "worker-1":
        container = {
            "name": "probe",
            "image": versions.RAY_IMAGE,
            "command": ["sleep", "infinity"],
            "resources": {"requests": {"cpu": "10m"}, "limits": {"memory": f"{_LIMIT_MIB}Mi"}},
            "volumeMounts": [{"name": "shared", "mountPath": "/shared"}],
        }
        volume = {"name": "shared", "persistentVolumeClaim": {"claimName": "shared"}}
        spec = {"nodeName": node, "containers": [container], "volumes": [volume]}
        overrides = json.dumps({"spec": {**spec, "terminationGracePeriodSeconds": 1}})
        lab.kubectl("delete", "pod", node, "--ignore-not-found")
        lab.kubectl("run", node, "--image=a", f"--overrides={overrides}")
    _await_pods(lab)


def _await_pods(lab):
    lab.kubectl("wait", "pod/cp-1", "pod/worker-1", "--for=condition=Ready", "--timeout=600s")


def _in_pod(lab, node, script):
    _await_pods(lab)  # the probe before may have killed it
    return lab.kubectl("exec", node, "--", "bash", "-c", script, status=None)


def _pod(lab, node):
    return json.loads(lab.kubectl("get", "pod", node, "-o=json").stdout)["status"]


def _connecting(address, port):
    return f"timeout 10 bash -c '</dev/tcp/{address}/{port}'"


def reached_from_outside(lab, address, port):
    return not lab.run("bash", "-c", _connecting(address, port), status=None).returncode


def a_small_pod_writes_four_times_its_memory(lab):
    """Over a link that is slower than the writer, as a real one is."""
    slow = ("root", "tbf", "rate", f"{100 * SLOWER}mbit", "burst", "256k", "latency", "200ms")
    lab.on("worker-1", "tc", "qdisc", "replace", "dev", "eth0", *slow)
    written = _in_pod(lab, "worker-1", f"dd if=/dev/zero of=/shared/big bs=4M count={_LIMIT_MIB}")
    lab.on("worker-1", "tc", "qdisc", "delete", "dev", "eth0", "root")
    size = int(lab.on("cp-1", "stat", "-c", "%s", f"{SHARED}/big").stdout)
    lab.on("cp-1", "rm", f"{SHARED}/big")
    return not written.returncode and size == 4 * _LIMIT_MIB << 20


def a_folder_made_on_one_node_is_seen_at_once_on_the_other(lab):
    """A pod on the other node has just looked for it, and looks again when it is there."""
    parent = _in_pod(lab, "cp-1", "mktemp -d -p /shared").stdout.strip()
    look = f"test -d {parent}/new"
    admin = ("kubectl", "--kubeconfig=/etc/kubernetes/admin.conf", "-n=ai-training")
    script = f"{look}; echo looked; read; {look}"
    command = (*admin, "exec", "-i", "worker-1", "--", "bash", "-c", script)
    with lab.start(*lab.network.command("cp-1", *command), stdin=subprocess.PIPE) as watcher:
        assert watcher.stdout.readline() == "looked\n"
        lab.on("cp-1", "mkdir", f"{SHARED}{parent.removeprefix('/shared')}/new")
        watcher.communicate("\n", timeout=300)
    return not watcher.returncode


def running_out_of_memory_kills_one_process(lab):
    script = f"head -c {2 * _LIMIT_MIB}M /dev/zero | tail; echo the shell saw $?"
    return "the shell saw 137" in _in_pod(lab, "cp-1", script).stdout


def containers_may_open_many_files(lab):
    return int(_in_pod(lab, "worker-1", "ulimit -n").stdout) >= 65536


def another_machine_cannot_reach_nfs_or_the_kubelet(lab):
    control, worker = lab.network.addresses.values()
    closed = ((control, 2049), (control, 111), (control, 2379), (control, 10250), (worker, 10250))
    return not any(reached_from_outside(lab, *place) for place in closed)


def another_machine_cannot_reach_pods(lab):
    dns = lab.objects("pods", "-n=kube-system", "-l=k8s-app=kube-dns")[0]["status"]
    assert not _in_pod(lab, "worker-1", _connecting(dns["podIP"], 53)).returncode
    lab.run("ip", "route", "replace", dns["podIP"], "via", dns["hostIP"])
    return not reached_from_outside(lab, dns["podIP"], 53)


def another_machine_cannot_send_into_vxlan(lab):
    def received():
        return int(lab.on("worker-1", "cat", "/sys/class/net/flannel.1/statistics/rx_bytes").stdout)

    before = received()
    lab.run(sys.executable, "-c", _SEND_TO_VXLAN, lab.network.addresses["worker-1"])
    return received() - before < 60_000


def pods_cannot_reach_nfs_or_ssh(lab):
    control, worker = lab.network.addresses.values()
    assert not _in_pod(lab, "worker-1", _connecting(control, 6443)).returncode
    bridge = _pod(lab, "cp-1")["podIP"].rpartition(".")[0] + ".1"
    closed = ((control, 2049), (control, 22), (worker, 22), (bridge, 22), (bridge, 2049))
    script = " || ".join(_connecting(*place) for place in closed)
    return all(_in_pod(lab, node, script).returncode for node in ("cp-1", "worker-1"))


def the_export_reaches_nothing_outside_shared(lab):
    """A client keeps a file's handle, and the server moves the file out of /shared."""
    mount = f"mkdir -p /mnt/nfs && mount -t nfs {lab.network.addresses['cp-1']}:{SHARED} /mnt/nfs"
    read = "while [ ! -e /run/moved ]; do sleep 1; done; echo 1 >/proc/sys/vm/drop_caches; cat"
    lab.on("cp-1", "sh", "-c", f"mkdir -p {SHARED}/in && echo secret >{SHARED}/in/file")
    lab.on("worker-1", "sh", "-c", f"rm -f /run/moved /run/opened && {mount}")
    script = f"exec </mnt/nfs/in/file; touch /run/opened; {read}"
    with lab.start(*lab.network.command("worker-1", "sh", "-c", script)) as reader:
        lab.on("worker-1", "sh", "-c", "until [ -e /run/opened ]; do sleep 1; done")
        lab.on("cp-1", "mv", "--backup=numbered", f"{SHARED}/in", "/srv/outside")
        lab.on("worker-1", "touch", "/run/moved")
        printed = reader.communicate(timeout=300)[0]
    lab.on("worker-1", "umount", "/mnt/nfs")
    return "secret" not in printed


def vxlan_computes_its_own_checksums(lab):
    return "tx-checksumming: off" in lab.on("worker-1", "ethtool", "-k", "flannel.1").stdout


PROBES = (
    a_folder_made_on_one_node_is_seen_at_once_on_the_other,
    containers_may_open_many_files,
    another_machine_cannot_reach_nfs_or_the_kubelet,
    another_machine_cannot_reach_pods,
    another_machine_cannot_send_into_vxlan,
    pods_cannot_reach_nfs_or_ssh,
    the_export_reaches_nothing_outside_shared,
    vxlan_computes_its_own_checksums,
    running_out_of_memory_kills_one_process,
    a_small_pod_writes_four_times_its_memory,
)
