"""What pods run: a stock image, a locked environment on each node, and `training/` as files."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from zerolab import training, versions
from zerolab.lab.schema import Lab
from zerolab.plan.cluster.gpus import RUNTIME_CLASS, nccl_variables
from zerolab.plan.cluster.network import NetworkPlan

TRAINING_DIR = Path(training.__file__).parent
ENVIRONMENT_LOCK = TRAINING_DIR / "environment.lock"
ENVIRONMENT_INSTALLER = TRAINING_DIR / "install-environment.sh"

ENVIRONMENTS_ON_NODE = "/var/lib/zerolab/environments"
ENVIRONMENTS_IN_POD = "/opt/zerolab/environments"
# The Ray image's user and group.
POD_USER = 1000
POD_GROUP = 100
_TRUST_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "PIP_CERT")


@dataclass(frozen=True)
class Runtime:
    image: str
    environment: str
    """The folder's name on each node. A new lock gets a new one, so running jobs keep theirs."""
    code: str
    """The name of the ConfigMap that holds `training/`."""
    variables: dict[str, str]
    """For every pod that reaches outside the lab."""
    gpu_variables: dict[str, str]
    gpu_class: str | None
    """The RuntimeClass of pods that hold GPUs."""
    rdma_resource: str | None


def training_code() -> dict[str, str]:
    """The ConfigMap's data. Its keys cannot hold a slash, so they are dotted like modules."""
    return {key: (TRAINING_DIR / path).read_text("utf-8") for key, path in code_paths().items()}


def code_paths() -> dict[str, str]:
    """Where a pod mounts each key of that ConfigMap, below `training/`."""
    paths = sorted(file.relative_to(TRAINING_DIR).as_posix() for file in TRAINING_DIR.rglob("*.py"))
    return {path.replace("/", "."): path for path in paths}


def code_name() -> str:
    return f"training-code-{_digest(training_code())}"


def environment_name(image: str = versions.RAY_IMAGE) -> str:
    # An environment belongs to the Python of one image.
    return _digest([image, ENVIRONMENT_LOCK.read_text("utf-8")])


def plan_runtime(lab: Lab, network: NetworkPlan) -> Runtime:
    image = lab.image or versions.RAY_IMAGE
    variables: dict[str, str] = {}
    # Not HTTP_PROXY: Ray's parts speak plain HTTP to each other, and not all honour ranges.
    if network.proxy:
        variables |= {"HTTPS_PROXY": network.proxy, "NO_PROXY": network.no_proxy}
    if network.private_ca:
        variables |= dict.fromkeys(_TRUST_VARIABLES, f"{ENVIRONMENTS_IN_POD}/ca-bundle.crt")
    return Runtime(
        image=image,
        environment=environment_name(image),
        code=code_name(),
        variables=variables,
        gpu_variables=nccl_variables(lab.nvidia),
        gpu_class=lab.nvidia.runtime_class if lab.kubeconfig else RUNTIME_CLASS,
        rdma_resource=lab.nvidia.rdma_resource,
    )


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:12]
