"""Kubernetes' programs for the sandbox: conda-forge's, or else built from the Go modules."""

import logging
import re
from pathlib import Path

from zerolab import versions
from zerolab.cache import cached
from zerolab.tools import go
from zerolab.tools.conda import conda_prefix

log = logging.getLogger(__name__)

NODE_PROGRAMS = ("kubeadm", "kubelet", "kubectl")
POD_PROGRAMS = ("kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-proxy")


def programs(version: str) -> Path:
    """The folder that has all of them."""
    if version == versions.SANDBOX_KUBERNETES:
        return conda_prefix(versions.SANDBOX_NODE_PACKAGES) / "bin"
    return cached(f"kubernetes-{version}", lambda folder: _build(folder, version))


def _build(folder: Path, version: str) -> None:
    log.info("Kubernetes %s has no ready-made binaries (about 10 minutes to build)", version)
    module = f"k8s.io/kubernetes@v{version}"
    major, minor, patch = version.split(".")
    # Its go.mod finds these in the source tree. Each is also published as v0.MINOR.PATCH.
    staging = re.findall(r"(\S+) => \./staging/", (go.module_source(module) / "go.mod").read_text())
    stamps = {"gitVersion": f"v{version}", "gitMajor": major, "gitMinor": minor}
    go.build(
        folder,
        module,
        *(f"cmd/{program}" for program in (*NODE_PROGRAMS, *POD_PROGRAMS)),
        link=" ".join(
            f"-X k8s.io/{package}/version.{name}={value}"
            for package in ("component-base", "client-go/pkg")
            for name, value in stamps.items()
        ),
        replace=[f"{name}={name}@v0.{minor}.{patch}" for name in staging],
    )
