import json

import pytest
from labs import write_stack
from typer.testing import CliRunner

from zerolab import versions
from zerolab.cli.main import app


@pytest.fixture
def doctor(tmp_path, monkeypatch):
    """Returns the exit code, and the checks that are not ok."""
    monkeypatch.setenv("PULUMI_HOME", str(tmp_path / "pulumi"))
    plugin = tmp_path / f"pulumi/plugins/resource-proxmoxve-v{versions.PULUMI_PROXMOX}"
    plugin.mkdir(parents=True)
    (plugin / "pulumi-resource-proxmoxve").touch()

    def run(lab):
        result = CliRunner().invoke(app, ["doctor", str(write_stack(tmp_path, lab)), "--json"])
        assert result.stdout, result.exception
        report = json.loads(result.stdout)
        assert report["ok"] == (result.exit_code == 0)
        found = report["checks"] or report["problems"]
        return result.exit_code, [check for check in found if check.get("status") != "ok"]

    return run
