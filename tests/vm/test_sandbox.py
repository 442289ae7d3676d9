"""The sandbox on a host with cgroup v2, as `make demo` finds on most computers.

Its machine boots inside a guest. Pulumi would be too slow there, and reaches it through SSH.
"""

import json

import pytest
import yaml
from lab_project import UP
from vm.project import guest_project, timed

from zerolab.cache import cache_dir

pytestmark = pytest.mark.timeout(7200)

FOLDER = "/srv/lab"
SANDBOX = ".zerolab/sandbox/local"


def test_the_sandbox_boots_takes_a_lab_and_leaves_no_trace():
    with guest_project() as lab:
        node = {"role": "control-plane", "training": True, "cores": 2, "memory": "9Gi"}
        stack = {"config": {"zerolab:lab": {"sandbox": {}, "nodes": {"cp-1": node}}}}
        lab.stack_file().write_text(yaml.safe_dump(stack))
        lab.network.start("host", 9)
        lab.network.wait_for("host")

        def zerolab(*arguments):
            cache = f"ZEROLAB_CACHE={cache_dir()}"
            return lab.on("host", "env", "-C", FOLDER, cache, lab.programs / "zerolab", *arguments)

        lab.on("host", "cp", "-r", lab.folder, FOLDER)
        lab.on("host", "modprobe", "--all", "br_netfilter", "overlay", "vxlan")
        with timed("sandbox up"):
            [machine] = json.loads(zerolab("sandbox", "up", "--json").stdout)["machines"].values()
        (lab.folder / SANDBOX).mkdir(parents=True)
        for name in "hosts.json", "id_ed25519":
            text = lab.on("host", "cat", f"{FOLDER}/{SANDBOX}/{name}").stdout
            (lab.folder / SANDBOX / name).write_text(text)
        ports = (f"-L{machine[key]}:127.0.0.1:{machine[key]}" for key in ("ssh_port", "api_port"))
        with lab.start(*lab.network.ssh("host", "-N", *ports)) as tunnel:
            try:
                lab.pulumi("stack", "init")
                with timed("pulumi up"):
                    lab.pulumi(*UP)
                with timed("verify"):
                    assert lab.report("verify", "local", "--wait", "900")["ok"]
            finally:
                tunnel.kill()
        zerolab("sandbox", "down", "--delete")
        assert "zerolab-" not in lab.on("host", "find", "/sys/fs/cgroup", "-maxdepth", "2").stdout
        lab.on("host", "pgrep", "kubelet", status=1)
