import os
import subprocess
import uuid

import pytest

from zerolab.sandbox import cgroups

FREEZER = cgroups.ROOT / "freezer"


@pytest.mark.skipif(not os.access(FREEZER, os.W_OK), reason="needs root and cgroup v1")
def test_a_frozen_process_is_thawed_only_so_that_it_can_die():
    cgroups.make(group := FREEZER / f"zerolab-test-{uuid.uuid4().hex}")
    process = subprocess.Popen(["sleep", "600"])
    try:
        (group / "cgroup.procs").write_text(str(process.pid))
        (group / "freezer.state").write_text("FROZEN")
        cgroups.thaw_killed([group])
        assert (group / "freezer.state").read_text() != "THAWED\n"
    finally:
        cgroups.destroy([group], timeout_s=10)
    assert process.wait() < 0
