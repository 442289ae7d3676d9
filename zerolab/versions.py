"""Every pinned version and checksum. Python packages are pinned in pyproject.toml and uv.lock."""

from datetime import date
from typing import NamedTuple


class KubernetesMinor(NamedTuple):
    newest: str
    support_ends: date


# A lab may have any of these. None is ever taken out, since a lab upgrades through each in turn.
KUBERNETES_MINORS = {
    "1.34": KubernetesMinor("1.34.3", date(2026, 10, 27)),
    "1.35": KubernetesMinor("1.35.12", date(2027, 2, 28)),
    "1.36": KubernetesMinor("1.36.8", date(2027, 6, 28)),
}
KUBERNETES = KUBERNETES_MINORS["1.36"].newest
"""A new lab's."""
SANDBOX_KUBERNETES = "1.34.3"
"""A new sandbox lab's: the newest that conda-forge has built."""

PULUMI = "3.277.0"
PULUMI_KUBERNETES = "4.24.1"
PULUMI_PROXMOX = "8.6.0"
FLANNEL = "0.28.11"
KUBE_ROUTER = "2.10.0"
KUBERAY = "1.8.0"
KUEUE = "0.17.8"
RAY = "2.61.0"
VLLM = "0.30.0"

RAY_IMAGE = f"docker.io/rayproject/ray:{RAY}-py311-cu130"
VLLM_IMAGE = f"docker.io/vllm/vllm-openai:v{VLLM}"
VLLM_CPU_IMAGE = f"docker.io/vllm/vllm-openai-cpu:v{VLLM}"
PAUSE_IMAGE = "registry.k8s.io/pause:3.10.1"
FLANNEL_IMAGE = f"ghcr.io/flannel-io/flannel:v{FLANNEL}"
FLANNEL_CNI_IMAGE = "ghcr.io/flannel-io/flannel-cni-plugin:v1.10.0-flannel1"
KUBE_ROUTER_IMAGE = f"docker.io/cloudnativelabs/kube-router:v{KUBE_ROUTER}"

# The driver's branch is the first that runs CUDA 13, which the image and torch are built for.
NVIDIA_DRIVER = "580"
NVIDIA_TOOLKIT = "1.20.2"
DEVICE_PLUGIN = "0.20.2"
DEVICE_PLUGIN_IMAGE = f"nvcr.io/nvidia/k8s-device-plugin:v{DEVICE_PLUGIN}"
DCGM_IMAGE = "nvcr.io/nvidia/k8s/dcgm-exporter:4.5.3-4.8.2-distroless"

UBUNTU_IMAGE_URL = (
    "https://cloud-images.ubuntu.com/releases/noble/release-20261017/"
    "ubuntu-24.04-server-cloudimg-amd64.img"
)
UBUNTU_IMAGE_SHA256 = "04e8f2461a16a44e78a370284471f29616cdd9baf1893df25807b71f985b6c94"

KUBERAY_CRD_SHA256 = {
    "ray.io_rayclusters.yaml": "f5c8e7119844c045d8a5503e68a6096be1cd776003ae7bbbaef253593a78b61a",
    "ray.io_raycronjobs.yaml": "111308fb86bdb250aead6e0b515ed843e0ad67ab8996a74e31dcc0d8673ee2d6",
    "ray.io_rayjobs.yaml": "2bae65f8772117ab673c59f68f4c6441bf655d16f482035078cb852aead63876",
    "ray.io_rayservices.yaml": "429a82d0569d2e05920c175005ff4e9ea875700902ac4ba6efc1af7ae612e578",
}
KUEUE_CRD_SHA256 = {
    f"kueue.x-k8s.io_{plural}.yaml": sha256
    for plural, sha256 in {
        "admissionchecks": "312793990d5108ce9a4de194c493708516cb59f6f7cf0a558d51890911059dbb",
        "clusterqueues": "666f5466bf85ace8c494a9a790ba87c4c18ddf3ab3eb9f18c878927d396869f3",
        "cohorts": "25fce81a539c3c22a031a501c3c9382f763221016f624c7e227eb47d3abb6f59",
        "localqueues": "dd10ef8d3578e7212fa52763549e7b6be0949793a5b924495fcd293330109fed",
        "multikueueclusters": "45d7b81f34f383c214d3395cf771b49bf1ba0964734e69d7b8d02f992d60ebf8",
        "multikueueconfigs": "af4c24fe9418749448001179df67e273f3256f08aa6aabb07215b7c3c5a8bd98",
        "provisioningrequestconfigs": "9dbc797939057426497189e0fd394d987526ab140d89a23e6802793efbaf118e",
        "resourceflavors": "19e339c47e9ca3fa2c9eeddd27715a512f765c4794ed859733408a9715720173",
        "topologies": "0debce5049a3931db15c99d8acddb0cc509c24fedc98f0bb0235095f7092fc11",
        "workloadpriorityclasses": "b6c089d45938adf9afd21da05a6c613f29408989aa66afc09db189eb724db5a3",
        "workloads": "75ea8518856e1518b5554aa3f1414191c6fa0c8db7a99df48a1408c7796ef162",
    }.items()
}

# Go modules, for where the official downloads cannot be reached and for the sandbox's images.
PULUMI_MODULE = f"github.com/pulumi/pulumi/pkg/v3@v{PULUMI}"
PULUMI_SDK_MODULE = f"github.com/pulumi/pulumi/sdk/v3@v{PULUMI}"
# The last release that has Python's language host inside the SDK's module.
PULUMI_LANGUAGE_MODULE = "github.com/pulumi/pulumi/sdk/v3@v3.68.0"
# The provider's module has no tags; this commit is just after 4.24.1.
PULUMI_KUBERNETES_MODULE = (
    "github.com/pulumi/pulumi-kubernetes/provider/v4@v4.0.0-20260115033456-f47bc2d6f199"
)
FLANNEL_MODULE = f"github.com/flannel-io/flannel@v{FLANNEL}"
KUBE_ROUTER_MODULE = f"github.com/cloudnativelabs/kube-router/v2@v{KUBE_ROUTER}"

# conda-forge packages and the Debian release from which the sandbox is made.
GO_PACKAGES = ("go-nocgo=1.26",)
SANDBOX_NODE_PACKAGES = (
    f"kubernetes-server={SANDBOX_KUBERNETES}",
    f"kubernetes-node={SANDBOX_KUBERNETES}",
    f"kubernetes-client={SANDBOX_KUBERNETES}",
    "coredns=1.8.4",
    "cni-plugins=1.3.0",
)
SANDBOX_PYTHON_PACKAGES = ("python=3.11", "pip")
SANDBOX_DEBIAN = "trixie"
