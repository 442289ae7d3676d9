"""Projects that drive the real Proxmox provider against the fake."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import yaml
from lab_project import Project
from labs import edited

from zerolab.tools.pulumi import INSTALL_PROXMOX_PLUGIN

_NAME = "pulumi-resource-proxmoxve"
_PLUGINS = Path(os.environ.get("PULUMI_HOME") or Path.home() / ".pulumi") / "plugins"
BINARY = shutil.which(_NAME) or next(_PLUGINS.glob(f"resource-proxmoxve-v8*/{_NAME}"), None)
needs_provider = pytest.mark.skipif(
    not BINARY, reason=f"needs the provider's binary: {INSTALL_PROXMOX_PLUGIN}"
)


class ProxmoxProject(Project):
    """Its stack `local` is on `pve`."""

    def __init__(self, folder, pve, programs=None):
        self.own_programs = folder.with_name("programs")
        self.own_programs.mkdir(parents=True)
        (self.own_programs / _NAME).symlink_to(BINARY)
        super().__init__(folder, f"{self.own_programs}:{programs or Path(sys.executable).parent}")
        self.pve = pve
        self.env |= {"SSL_CERT_FILE": str(pve.ca_file), "PROXMOX_VE_API_TOKEN": min(pve.tokens)}
        self.zerolab("init", ".")

    def add_stack(self, stack, lab):
        self.pve.add_pool(f"zerolab-{stack}-{lab['nodes']['cp-1']['address']}")
        super().add_stack(stack, lab)

    def edit(self, changes):
        stack = yaml.safe_load(self.stack_file().read_text())
        lab = edited(stack["config"]["zerolab:lab"], changes)
        lab["nodes"] = {name: node for name, node in lab["nodes"].items() if node}
        self.stack_file().write_text(yaml.safe_dump(stack))

    def said(self, *arguments, fails=False):
        result = self.pulumi(*arguments, status=None)
        assert bool(result.returncode) == fails, (result.stdout + result.stderr)[-6000:]
        assert "Traceback" not in result.stdout, result.stdout
        return result.stdout + result.stderr

    def writes(self, since=0):
        """The requests that were not reads, by the last parts of their path."""
        requests = self.pve.requests[since:]
        return [path.partition("/qemu")[2] or path for call, path, *_ in requests if call[0] != "G"]
