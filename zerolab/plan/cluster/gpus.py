"""NVIDIA's software: what must agree from the card to torch, and what NCCL may do."""

from zerolab import versions
from zerolab.lab.schema import Lab, Nvidia
from zerolab.plan.cluster.nodes import NodePlan
from zerolab.plan.findings import Findings

RUNTIME_CLASS = "nvidia"
_LAST_FOR_VOLTA = 580


def plan_driver(lab: Lab, source: str, nodes: dict[str, NodePlan], findings: Findings) -> str:
    driver = lab.nvidia.driver or versions.NVIDIA_DRIVER
    branch = int(driver.partition(".")[0])
    if branch < int(versions.NVIDIA_DRIVER):
        message = f"{driver} is too old for CUDA 13, which torch is built for"
        findings.problem("nvidia.driver", message, f"use {versions.NVIDIA_DRIVER} or later")
    if lab.nvidia.driver and source == "kubeconfig":
        findings.problem("nvidia.driver", "zerolab installs nothing on that cluster", "remove it")
    if lab.nvidia.runtime_class and source != "kubeconfig":
        message = f"zerolab makes its own, {RUNTIME_CLASS}"
        findings.problem("nvidia.runtime_class", message, "remove it")

    findings.no_repeats(
        (f"nodes.{name}.gpus.{key}", f"{device} on {node.host or name}")
        for name, node in sorted(lab.nodes.items())
        if node.gpus
        for key in ("pci", "nvswitches")
        for device in getattr(node.gpus, key)
    )
    for name, node in nodes.items():
        if not node.card or node.card.since_turing:
            continue
        if branch > _LAST_FOR_VOLTA:
            message = f"{driver} does not support the {node.card.name} of {name}"
            findings.problem("nvidia.driver", message, f"use {_LAST_FOR_VOLTA}")
        if lab.runs and lab.quota.gpus != 0:
            findings.blocker(
                f"nodes.{name}.gpus.model",
                f"no run could use a {node.card.name}: CUDA 13, which torch is built for, "
                "dropped cards before Turing",
                "remove these GPUs from the lab",
            )
    return driver


def nccl_variables(nvidia: Nvidia) -> dict[str, str]:
    """Shared memory inside a pod, and sockets or RDMA between pods."""
    return {
        "NCCL_P2P_DISABLE": str(int(not nvidia.p2p)),
        "NCCL_IB_DISABLE": str(int(not nvidia.rdma_resource)),
        "NCCL_SOCKET_IFNAME": "eth0",
        "NCCL_CUMEM_HOST_ENABLE": "0",  # it needs NUMA, which a VM does not show by default
        "NCCL_DEBUG": "WARN",
    }
