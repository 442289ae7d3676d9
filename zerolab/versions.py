"""Every pinned program and image. Python packages are pinned in pyproject.toml and uv.lock."""

PULUMI = "3.277.0"
PULUMI_KUBERNETES = "4.24.1"
PULUMI_PROXMOX = "8.6.0"
KUBERNETES = "1.34.3"
FLANNEL = "0.28.11"
KUBERAY = "1.8.0"
RAY = "2.61.0"

RAY_IMAGE = f"docker.io/rayproject/ray:{RAY}-py311-cu130"
KUBERAY_IMAGE = f"quay.io/kuberay/operator:v{KUBERAY}"
FLANNEL_IMAGE = f"ghcr.io/flannel-io/flannel:v{FLANNEL}"
FLANNEL_CNI_IMAGE = "ghcr.io/flannel-io/flannel-cni-plugin:v1.10.0-flannel1"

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

KUBERAY_CRD_URL = f"https://raw.githubusercontent.com/ray-project/kuberay/v{KUBERAY}/ray-operator/config/crd/bases"
KUBERAY_CRD_SHA256 = {
    "ray.io_rayclusters.yaml": "f5c8e7119844c045d8a5503e68a6096be1cd776003ae7bbbaef253593a78b61a",
    "ray.io_raycronjobs.yaml": "111308fb86bdb250aead6e0b515ed843e0ad67ab8996a74e31dcc0d8673ee2d6",
    "ray.io_rayjobs.yaml": "2bae65f8772117ab673c59f68f4c6441bf655d16f482035078cb852aead63876",
    "ray.io_rayservices.yaml": "429a82d0569d2e05920c175005ff4e9ea875700902ac4ba6efc1af7ae612e578",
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
KUBERAY_MODULE = f"github.com/ray-project/kuberay/ray-operator@v{KUBERAY}"
FLANNEL_MODULE = f"github.com/flannel-io/flannel@v{FLANNEL}"

# conda-forge packages and the Debian release from which the sandbox is made.
GO_PACKAGES = ("go-nocgo=1.26",)
SANDBOX_NODE_PACKAGES = (
    f"kubernetes-server={KUBERNETES}",
    f"kubernetes-node={KUBERNETES}",
    f"kubernetes-client={KUBERNETES}",
    "coredns=1.8.4",
    "cni-plugins=1.3.0",
)
SANDBOX_PYTHON_PACKAGES = ("python=3.11", "pip")
SANDBOX_DEBIAN = "trixie"
