"""Members' hard limits, by the stack's own scripts, on XFS behind the kernel's NFS server."""

from pathlib import Path

import pytest
from vm.project import guest_project

from zerolab.components.remote.ssh import SCRIPTS, ScriptError, Target, run_script
from zerolab.components.remote.step_findings import read_findings
from zerolab.jobs.storage import layout_agent
from zerolab.jobs.storage.files import AGENT

pytestmark = pytest.mark.timeout(3600)

FOLDER = "/srv/zerolab/shared"
MIB = 2**20


class Server:
    def __init__(self, lab):
        self.lab, self.address = lab, lab.network.addresses["nas"]

    def step(self, script, action="apply", **values):
        values |= {"NODE": "nas", "FOLDER": FOLDER}
        key = str(self.lab.network.image / "key")
        target = Target(host=self.address, user="ops", key_file=key)
        return run_script(target, (SCRIPTS / script).read_text(), action, values, 600)[0]

    def limits(self, limits, action="apply", **values):
        printed = self.step("limit-storage.sh", action, LIMITS=limits, **values)
        return [(found.field, found.expected, found.actual) for found in read_findings(printed)]

    def write(self, path, mib):
        command = "dd", "if=/dev/zero", f"of=/mnt/{path}", "bs=1M", f"count={mib}", "conv=fsync"
        return self.lab.on("nas", *command, status=None).stderr


@pytest.fixture(scope="module")
def server():
    """Its disk was mounted without quotas, as 0.1.0 did."""
    with guest_project() as lab, lab.network.entered():
        lab.network.start("nas", 2, disks={"zerolab-shared": 1})
        lab.network.wait_for("nas")
        server = Server(lab)
        server.step("mount-disk.sh", SERIAL="zerolab-shared", SIZE_GIB="1", OWNER="1000:100")
        lab.on("nas", "sh", "-c", f"umount {FOLDER} && mount /dev/vdb {FOLDER}")
        export = {"CLIENTS": server.address, "OWNER": "1000", "GROUP": "100", "OWN_DISK": "true"}
        server.step("export-storage.sh", **export)
        lab.on("nas", "mount", "-t", "nfs", f"{server.address}:{FOLDER}", "/mnt")
        lab.on(
            "nas", "bash", "-c", "mkdir -p /mnt/{members,common}/{ada,ben}; echo -n 2 >/mnt/.layout"
        )
        yield server


def test_a_member_is_stopped_at_their_limit_and_nobody_else(server):
    limits = f"ada:{20 * MIB} ben:0"
    server.write("members/ada/old", 8)
    assert server.limits(limits, "check") == [(f"quotas on {FOLDER}", "on", "off")]
    with pytest.raises(ScriptError) as stopped:
        server.limits(limits)
    assert stopped.value.status == 76  # it asks for a drain
    server.limits(limits, DRAINED="true")
    assert server.limits(limits, "check") == []

    assert "error" not in server.write("common/ada/published", 8)
    assert "No space left" in server.write("members/ada/new", 8)
    assert "40+0 records out" in server.write("members/ben/large", 40)
    assert server.limits(f"ada:{40 * MIB} ben:0", "check") == [
        ("storage limit of ada, in KiB", "40960", "20480")
    ]


def test_the_file_agent_knows_that_the_limit_is_hard(server):
    script = f"""
        mkdir -p /shared && mount --bind /mnt/members/ada /shared
        echo '{{"action": "room"}}' | MEMBER=ada STORAGE_LIMIT={20 * MIB} "$1" -c "$0"
    """
    printed = server.lab.on("nas", "sh", "-ec", script, AGENT.read_text(), "python3").stdout
    assert '"limit_is_hard": true' in printed and f'"size_bytes": {20 * MIB}' in printed


def test_the_files_of_one_who_leaves_can_be_moved_and_a_namesake_starts_empty(server):
    for members in ["ben"], ["ada", "ben"]:
        arranging = f"Layout(Path('/mnt'), {members}).arrange(False)"
        source = Path(layout_agent.__file__).read_text().partition("if __name__")[0]
        server.lab.on("nas", "python3", "-c", source + arranging)
    server.lab.on("nas", "sh", "-c", "test -s /mnt/former-members/ada-*/common/published")
    server.limits(f"ada:{20 * MIB} ben:0")
    assert "16+0 records out" in server.write("members/ada/first", 16)
