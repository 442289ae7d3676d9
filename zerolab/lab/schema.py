"""The lab file. `None` means "derive it". Rules that span keys are in `zerolab.plan`."""

from typing import Annotated, Any, Literal, get_args

from pydantic import (
    BeforeValidator,
    Field,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticKnownError

from zerolab.lab.fields import (
    Address,
    Arguments,
    CardName,
    CpuMillis,
    DriverVersion,
    Endpoint,
    HostName,
    Identifier,
    JumpHost,
    KubernetesVersion,
    Name,
    PciAddress,
    Proxy,
    Requirements,
    Seconds,
    SizeBytes,
    Subnet,
    VmId,
    matching,
)
from zerolab.lab.problems import BadValueError
from zerolab.training.contract.jobs import Launcher, Priority
from zerolab.training.contract.settings import TrainSettings
from zerolab.training.contract.values import (
    SEVERAL,
    Count,
    Flag,
    Real,
    Section,
    Text,
    Whole,
    one_of,
    switch,
)

MAX_WORKERS = 4096
ADMINISTRATOR = "admin"
"""Whose jobs are those that no member submitted."""

Role = Literal["control-plane", "worker", "storage"]
Offload = Literal["none", "optimizer", "all", "nvme"]
Precision = Literal["bf16", "fp16", "fp32"]


class Image(Section):
    url: Annotated[Text, matching(r"https?://\S+", "a web address", "https://example.org/a.img")]
    sha256: Annotated[Text, matching(r"[0-9a-fA-F]{64}", "a SHA-256 sum", "sha256sum prints it")]


class Proxmox(Section):
    endpoint: Endpoint
    datastore: Identifier = "local-lvm"
    """Holds the VMs' disks."""
    shared_datastore: Identifier | None = None
    """For the disk of /shared, if it is to be elsewhere."""
    scratch_datastore: Identifier | None = None
    image_datastore: Identifier = "local"
    bridge: Identifier = "vmbr0"
    pool: Identifier | None = None
    """The resource pool of the lab's VMs, which are all that its token may change."""
    image: Image | None = None
    """An uncompressed qcow2 cloud image, in place of the pinned one."""
    template: VmId | None = None
    """To clone, in place of any image."""
    ca_file: Text | None = None
    insecure: Flag = False


class Ssh(Section):
    """What is not set here comes from OpenSSH's own configuration and agent."""

    user: Annotated[Text, matching(r"\w[\w.@-]*", "a user name", "ubuntu")] | None = None
    """Root, or a user whose sudo asks for no password."""
    port: Annotated[Count, Field(le=65535)] | None = None
    key_file: Text | None = None


class Sandbox(Section):
    """Has no settings."""


class Network(Section):
    cidr: Subnet | None = None
    gateway: Address | None = None
    vlan: Annotated[Count, Field(le=4094)] | None = None
    mtu: Annotated[Count, Field(ge=1280, le=9216)] | None = None
    dns: Annotated[list[Address], Field(max_length=3), SEVERAL] = []
    """Without any, VMs get their Proxmox host's."""
    ntp: Annotated[list[HostName], SEVERAL] = []
    proxy: Proxy | None = None
    no_proxy: Annotated[
        list[Annotated[Text, matching(r"[\w.*][\w.:/-]*", "a host or a range", ".example.org")]],
        SEVERAL,
    ] = []
    """Beside the lab's own ranges and names."""
    ca_file: Text | None = None
    """A private certificate authority, for nodes and pods to trust."""
    jump_host: JumpHost | None = None
    link_gbps: Annotated[Real, Field(ge=0.01, le=1600)] | None = None
    """The speed of the network between hosts, by which ZeRO settings are ranked."""
    pod_cidr: Subnet = "10.244.0.0/16"
    service_cidr: Subnet = "10.96.0.0/12"


class Nvidia(Section):
    driver: DriverVersion | None = None
    p2p: Flag = False
    """Whether NCCL may copy straight between cards. Under an IOMMU that often hangs."""
    runtime_class: Name | None = None
    """For a cluster that exists already, if its GPU pods need one."""


class Gpus(Section):
    model: CardName
    pci: Annotated[list[PciAddress], SEVERAL] = []
    """The cards' addresses on the Proxmox host."""
    nvswitches: Annotated[list[PciAddress], SEVERAL] = []
    """Those of an HGX board's switches, without which its cards do not work."""
    count: Annotated[Count, Field(le=16)] | None = None
    """For machines that exist already."""
    memory_bytes: SizeBytes | None = Field(default=None, alias="memory")
    """Of each card, in place of the table's figure."""


class Node(Section):
    role: Annotated[Role, one_of("control-plane", "worker", "storage")] = "worker"
    host: Identifier | None = None
    """The Proxmox host."""
    address: Address | None = None
    gpus: Gpus | None = None
    cores: Annotated[Count, Field(le=4096)] | None = None
    memory_bytes: SizeBytes | None = Field(default=None, alias="memory")
    disk_bytes: SizeBytes | None = Field(default=None, alias="disk")
    scratch_bytes: SizeBytes | None = Field(default=None, alias="scratch")
    vm_id: VmId | None = None
    cpu_type: (
        Annotated[Text, matching(r"host|custom-[\w.-]+", "host or a custom model", "custom-mine")]
        | None
    ) = None
    datastore: Identifier | None = None
    template: VmId | None = None
    """Like `datastore`, in place of the one under `proxmox`."""
    training: Flag | None = None
    """Whether training pods run here: on workers, and on a control plane that has GPUs."""


class Quota(Section):
    cpu_millis: CpuMillis | None = Field(default=None, alias="cpu")
    memory_bytes: SizeBytes | None = Field(default=None, alias="memory")
    gpus: Annotated[Whole, Field(le=MAX_WORKERS)] | None = None
    pods: Count | None = None


class Storage(Section):
    size_bytes: SizeBytes | None = Field(default=None, alias="size")
    nfs: Annotated[Text, matching(r"\w[\w.-]*:/.*", "an NFS export", "nas:/export/lab")] | None = (
        None
    )
    protect: Flag = True
    """Whether Pulumi refuses to remove what serves /shared."""


class Queue(Section):
    time_limit_s: Seconds | None = Field(default=None, alias="time_limit")
    """For every job, from when it leaves the queue."""
    gpus_per_member: Annotated[Count, Field(le=MAX_WORKERS)] | None = None
    """What one member's jobs may hold together."""


class User(Section):
    gpus: Annotated[Count, Field(le=MAX_WORKERS)] | None = None
    """In place of the queue's `gpus_per_member`."""


def _named(value: object) -> object:
    """Names alone will do, as a list or on one line."""
    names = value.replace(",", " ").split() if isinstance(value, str) else value
    if not isinstance(names, list):
        return value
    if not all(isinstance(name, str) for name in names):
        raise BadValueError(
            "is a list with more than names in it", "write it like {ada: {gpus: 2}, ben: {}}"
        )
    return {name: {} for name in names}


class Drift(Section):
    ignore: Annotated[list[Text], SEVERAL] = []
    """Differences that are meant, each as `RESOURCE FIELD`, where * stands for any text."""


def _not_cpu(value: object) -> object:
    if str(value).lower() in ("cpu", "true"):
        raise BadValueError(
            "does not say what goes to RAM", "use optimizer, or all for weights too"
        )
    return value


class Zero(Section):
    stage: Annotated[Whole, Field(le=3)] | None = None
    offload: (
        Annotated[Offload, one_of("none", "optimizer", "all", "nvme"), BeforeValidator(_not_cpu)]
        | None
    ) = None
    bucket_size: Annotated[Whole, Field(ge=1000)] | None = None
    """The elements that are reduced or gathered at once."""


class Run(TrainSettings):
    """Adds the keys that the planner uses or settles."""

    enabled: Flag = True
    """A run that is not enabled is neither planned nor published."""
    check_memory: Flag = True
    """Whether a run that does not fit is refused."""
    script: Text | None = None
    """A Python program to run in place of zerolab's. `model` and `data` are then optional."""
    args: Arguments = []
    workdir: Text | None = None
    """The folder that is copied for it. Default: the script's own."""
    pip: Requirements = []
    launcher: Annotated[Launcher, one_of(*get_args(Launcher))] | None = None
    """`ray` starts it once, and `deepspeed` for each rank. Default: by whether it imports Ray."""
    priority: Annotated[Priority, one_of(*get_args(Priority))] = "normal"
    time_limit_s: Seconds | None = Field(default=None, alias="time_limit")
    model: Text = Field(default="", validate_default=True)
    """A hub name, a folder, or a config.json to train from random weights."""
    revision: Text | None = None
    """A hub model's branch, tag or commit."""
    data: Text = Field(default="", validate_default=True)
    """A file, or the name of a data set on the hub."""
    workers: Annotated[Count, Field(le=MAX_WORKERS)] | None = None
    nodes: Annotated[list[Name], SEVERAL] = []
    """Where its workers may run. Without any, on every node that trains."""
    gpus_per_pod: Count | None = None
    cpu_per_worker_millis: CpuMillis | None = Field(default=None, alias="cpu_per_worker")
    memory_per_worker_bytes: SizeBytes | None = Field(default=None, alias="memory_per_worker")
    global_batch: Count | None = None
    """Rows in one optimizer step, over all workers."""
    micro_batch: Count | None = None
    sequence_length: Annotated[Count, Field(ge=2)] | None = None
    zero: Zero | None = None
    deepspeed_config: Text | None = None
    precision: Annotated[Precision, one_of("bf16", "fp16", "fp32")] | None = None
    gradient_checkpointing: Flag | None = None
    epochs: Count | None = None
    learning_rate: Annotated[Real, Field(gt=0, le=1)] = 2e-5
    gradient_clipping: Real = 1.0
    max_restarts: Whole = 3
    """How often a submission starts again by itself from one checkpoint."""

    @field_validator("model", "data", mode="wrap")
    @classmethod
    def _needed_without_a_script(
        cls, value: object, check: ValidatorFunctionWrapHandler, info: ValidationInfo
    ) -> object:
        if value != "":
            return check(value)
        if info.data.get("script", "one that is not valid") is None:
            raise PydanticKnownError("missing")
        return value


class Lab(Section):
    schema_version: Annotated[Count, Field(le=1)] = Field(default=1, alias="schema")
    proxmox: Proxmox | None = None
    ssh: Ssh | None = None
    sandbox: Annotated[Sandbox, BeforeValidator(lambda v: {} if v is True else v)] | None = None
    kubeconfig: Text | None = None
    kubernetes: KubernetesVersion | None = None
    """Without it, a lab keeps the version that it has."""
    network: Network = Network()
    nvidia: Nvidia = Nvidia()
    nodes: dict[Name, Node] = {}
    quota: Quota = Quota()
    storage: Storage = Storage()
    image: Annotated[Text, matching(r"\w[\w./:@-]*", "an image", "example.org/ray:1")] | None = None
    """Replaces the stock Ray image, under the same locked environment."""
    queue: Annotated[Queue | None, BeforeValidator(switch)] = Queue()
    """None leaves Kueue out, for a cluster that has its own."""
    users: Annotated[dict[Name, User], BeforeValidator(_named)] = {}
    drift: Drift = Drift()
    runs: dict[Name, Run] = {}

    @model_validator(mode="before")
    @classmethod
    def _bare_source(cls, data: Any) -> Any:
        """A bare `sandbox:` or `ssh:` still says where the machines come from."""
        if not isinstance(data, dict):
            return data
        return {k: {} if v is None and k in ("sandbox", "ssh") else v for k, v in data.items()}

    def gpu_limit(self, user: str) -> int | None:
        if user not in self.users or not self.queue:
            return None
        return self.users[user].gpus or self.queue.gpus_per_member
