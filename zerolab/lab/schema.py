"""The lab file. `None` means "derive it". Rules that span keys are in `zerolab.plan`.

A key's docstring is its row in docs/reference/, which `make docs` writes.
"""

import functools
import operator
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    Field,
    PrivateAttr,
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
from zerolab.lab.sweeps import swept_values
from zerolab.training.contract import trackers
from zerolab.training.contract.data_settings import Data
from zerolab.training.contract.jobs import Launcher, Priority
from zerolab.training.contract.records import Combination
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
    """Where the Proxmox host downloads it."""
    sha256: Annotated[Text, matching(r"[0-9a-fA-F]{64}", "a SHA-256 sum", "sha256sum prints it")]
    """Of that file."""


class Proxmox(Section):
    endpoint: Endpoint
    """Any one host of the cluster, like `https://pve1:8006`."""
    datastore: Identifier = "local-lvm"
    """For the VMs' disks. It must have room for all of them, even if it is thin."""
    shared_datastore: Identifier | None = None
    """For the disk of `/shared`. Default: `datastore`."""
    scratch_datastore: Identifier | None = None
    """For scratch disks. Default: `datastore`."""
    image_datastore: Identifier = "local"
    """Holds the downloaded image, as content kind `import`."""
    bridge: Identifier = "vmbr0"
    """The host's bridge for the VMs."""
    pool: Identifier | None = None
    """The VMs' resource pool, which is all that the token may change. Default:
    `zerolab-STACK-ADDRESS`, with the control plane's address."""
    image: Image | None = None
    """An uncompressed qcow2 file, whatever its name. Default: a dated Ubuntu 24.04 cloud image."""
    template: VmId | None = None
    """A template's id, to clone in place of an image: Ubuntu 24.04 with cloud-init, bootable by
    UEFI, and with one disk, on `scsi0`."""
    ca_file: Text | None = None
    """For Proxmox's own certificate, its `pve-root-ca.pem`. Default: the system's trust store."""
    insecure: Flag = False
    """Accepts any certificate."""


class Ssh(Section):
    """What is not set here comes from OpenSSH's own configuration and agent."""

    user: Annotated[Text, matching(r"\w[\w.@-]*", "a user name", "ubuntu")] | None = None
    """Root, or a user whose sudo asks for no password."""
    port: Annotated[Count, Field(le=65535)] | None = None
    """Of every machine."""
    key_file: Text | None = None
    """A private key."""


class Sandbox(Section):
    """Has no settings."""


class Network(Section):
    cidr: Subnet | None = None
    """The nodes' subnet. Needed for `proxmox`, and for `ssh` with a proxy."""
    gateway: Address | None = None
    """Needed for `proxmox`."""
    vlan: Annotated[Count, Field(le=4094)] | None = None
    """For VMs only."""
    mtu: Annotated[Count, Field(ge=1280, le=9216)] | None = None
    """For VMs only. Default: the bridge's."""
    dns: Annotated[list[Address], Field(max_length=3), SEVERAL] = []
    """Up to three servers, for VMs only. Default: the Proxmox host's."""
    ntp: Annotated[list[HostName], SEVERAL] = []
    """Servers for systemd-timesyncd. Default: the image's."""
    proxy: Proxy | None = None
    """An HTTP proxy without a password, for apt, containerd and pods. A Proxmox host uses its own,
    and your computer `HTTPS_PROXY`."""
    no_proxy: Annotated[
        list[Annotated[Text, matching(r"[\w.*][\w.:/-]*", "a host or a range", ".example.org")]],
        SEVERAL,
    ] = []
    """Hosts, `.domains` and ranges to reach directly. The lab's own are always added. apt knows
    only single hosts."""
    ca_file: Text | None = None
    """A private certificate authority as PEM, up to 512 KiB, for nodes and pods to trust."""
    jump_host: JumpHost | None = None
    """`user@host:port`, or a name from your SSH configuration. `ssh` must get in without a
    question. SSH and the Kubernetes API go through it; the Proxmox API does not."""
    link_gbps: Annotated[Real, Field(ge=0.01, le=1600)] | None = None
    """The speed between hosts, by which ZeRO settings are ranked. Default: 10."""
    pod_cidr: Subnet = "10.244.0.0/16"
    """Must not overlap `service_cidr`, `cidr`, or anything that nodes talk to."""
    service_cidr: Subnet = "10.96.0.0/12"
    """The range of Services, under the same rule."""


class Nvidia(Section):
    driver: DriverVersion | None = None
    """A branch, or one version in quotes. Default: 580."""
    p2p: Flag = False
    """Lets NCCL copy straight between cards. Under passthrough that often hangs, so run `zerolab
    verify` after turning it on."""
    rdma_resource: (
        Annotated[Text, matching(r"rdma/[\w.-]+", "an RDMA resource", "rdma/hca_shared")] | None
    ) = None
    """For InfiniBand or RoCE between nodes: the resource of an RDMA device plugin that you have
    installed. Each pod with GPUs then gets one, and NCCL uses it. Default: sockets."""
    runtime_class: Name | None = None
    """For `kubeconfig`, where zerolab installs no driver or device plugin: the RuntimeClass of GPU
    pods."""


class Gpus(Section):
    model: CardName
    """Like `rtx-3090`, `RTX 3090 24GB`, `GA102 [GeForce RTX 3090]` or `NVIDIA A100-SXM4-80GB`."""
    pci: Annotated[list[PciAddress], SEVERAL] = []
    """The cards' addresses on the Proxmox host."""
    nvswitches: Annotated[list[PciAddress], SEVERAL] = []
    """The addresses of an HGX board's switches, without which its cards do not work."""
    count: Annotated[Count, Field(le=16)] | None = None
    """In place of `pci`, except for `proxmox`."""
    memory_bytes: SizeBytes | None = Field(default=None, alias="memory")
    """Of each card, as `nvidia-smi` shows it. Default: the model's."""


class Node(Section):
    role: Annotated[Role, one_of("control-plane", "worker", "storage")] = "worker"
    """A lab has exactly one control plane, and at most one storage node, which is outside
    Kubernetes."""
    host: Identifier | None = None
    """The Proxmox host."""
    address: Address | None = None
    """The machine's IPv4 address, outside the cluster's own ranges. Not for `sandbox`."""
    gpus: Gpus | None = None
    """Its cards. Runs need Turing or later."""
    cores: Annotated[Count, Field(le=4096)] | None = None
    """`pulumi up` refuses a machine that has fewer. Default: 4 for each GPU (or once, without
    GPUs), plus the system's share."""
    memory_bytes: SizeBytes | None = Field(default=None, alias="memory")
    """`pulumi up` refuses a machine that has less. Default: 16Gi for each GPU (or once, without
    GPUs), plus the system's share."""
    disk_bytes: SizeBytes | None = Field(default=None, alias="disk")
    """A VM's system disk. Default: 100Gi, or 40Gi without training."""
    scratch_bytes: SizeBytes | None = Field(default=None, alias="scratch")
    """The size of a VM's XFS disk at `/var/lib/zerolab/scratch`, for NVMe offload."""
    vm_id: VmId | None = None
    """The VM's id. Default: from the address, so that 192.0.2.11 gets 100002011."""
    cpu_type: (
        Annotated[Text, matching(r"host|custom-[\w.-]+", "host or a custom model", "custom-mine")]
        | None
    ) = None
    """`host`, or a `custom-` model. Intel's desktop processors need one with fewer address bits for
    their GPUs, which the doctor prints. Default: `host`."""
    datastore: Identifier | None = None
    """For a host that has its own. Default: `proxmox.datastore`."""
    template: VmId | None = None
    """For a host that has its own. Default: `proxmox.template`."""
    training: Flag | None = None
    """Whether training pods run here. Default: true on workers, and on a control plane with
    GPUs."""


class Quota(Section):
    cpu_millis: CpuMillis | None = Field(default=None, alias="cpu")
    """May be lowered, never raised. Default: the sum of the nodes' room."""
    memory_bytes: SizeBytes | None = Field(default=None, alias="memory")
    """May be lowered, never raised. Default: the sum of the nodes' room."""
    gpus: Annotated[Whole, Field(le=MAX_WORKERS)] | None = None
    """May be lowered, never raised. Default: the sum of the nodes' room."""
    pods: Count | None = None
    """The most pods at once. Default: 2 + twice the number of GPUs or of nodes, whichever is
    larger, and at least 10."""


class Storage(Section):
    size_bytes: SizeBytes | None = Field(default=None, alias="size")
    """Of the VM's disk for `/shared`. On `ssh` and `sandbox` machines that is a folder,
    `/srv/zerolab/shared`, with the space that its disk has. Default: 500Gi."""
    nfs: Annotated[Text, matching(r"\w[\w.-]*:/.*", "an NFS export", "nas:/export/lab")] | None = (
        None
    )
    """`host:/export`, in place of a node of the lab. User 1000 must be able to write there."""
    protect: Flag = True
    """While true, `pulumi destroy` is refused."""


class Queue(Section):
    time_limit_s: Seconds | None = Field(default=None, alias="time_limit")
    """For every job, from when it leaves the queue. Like `90m`, `12h` or `2d`."""
    gpus_per_member: Annotated[Count, Field(le=MAX_WORKERS)] | None = None
    """What one member's jobs may hold together, apart from `low` ones."""


class User(Section):
    gpus: Annotated[Count, Field(le=MAX_WORKERS)] | None = None
    """What this member's jobs may hold together. Default: `queue.gpus_per_member`."""
    storage_bytes: SizeBytes | None = Field(default=None, alias="storage")
    """For their own folder and what they publish together, like `500Gi`. Default: no limit."""
    high_priority: Flag = False
    """Whether they may use `priority: high`."""
    secrets: Annotated[list[Annotated[str, one_of("hf_token", *trackers.SECRETS)]], SEVERAL] = []
    """Those of the stack's secrets that their jobs get, and that they can so read: `hf_token`, or
    a tracker's."""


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
    """Differences that are meant, each as `RESOURCE FIELD`, where `*` stands for any text."""


def _not_cpu(value: object) -> object:
    if str(value).lower() in ("cpu", "true"):
        raise BadValueError(
            "does not say what goes to RAM", "use optimizer, or all for weights too"
        )
    return value


class Zero(Section):
    stage: Annotated[Whole, Field(le=3)] | None = None
    """0 to 3. Default: chosen."""
    offload: (
        Annotated[Offload, one_of("none", "optimizer", "all", "nvme"), BeforeValidator(_not_cpu)]
        | None
    ) = None
    """`optimizer` keeps its state in RAM, `all` the parameters too, and `nvme` both on the nodes'
    `scratch`. The last two imply stage 3. Default: chosen."""
    bucket_size: Annotated[Whole, Field(ge=1000)] | None = None
    """The elements that are reduced or gathered at once. Default: chosen."""


class Run(TrainSettings):
    """Adds the keys that the planner uses or settles."""

    enabled: Flag = True
    """false parks the run: it is neither planned nor published."""
    check_memory: Flag = True
    """false plans a run that does not fit, with the setting that is nearest to fitting, and one
    whose memory cannot be known."""
    script: Text | None = None
    """A Python file to run in place of zerolab's loop. `model` and `data` are then optional."""
    args: Arguments = []
    """A script's arguments. No shell reads them."""
    workdir: Text | None = None
    """The folder that is copied with a script, and in which it runs. Default: the script's own."""
    pip: Requirements = []
    """For a script: requirements, a `requirements.txt` or wheels, installed beside the lab's
    packages for this job alone."""
    launcher: Annotated[Launcher, one_of(*get_args(Launcher))] | None = None
    """`ray` starts a script once, and `deepspeed` for each rank. Default: `ray` if the script
    imports it."""
    priority: Annotated[Priority, one_of(*get_args(Priority))] = "normal"
    """Its place in the queue. A `low` job may use idle GPUs beyond its member's limit, and is
    preempted when others need them."""
    time_limit_s: Seconds | None = Field(default=None, alias="time_limit")
    """From when it leaves the queue. Default: `queue.time_limit`."""
    model: Text = Field(default="", validate_default=True)
    """A hub name, a folder, or a `config.json` (random weights, with the tokenizer beside it)."""
    revision: Text | None = None
    """A hub model's branch, tag or commit. Default: the newest."""
    data: Data = Field(default="", validate_default=True)
    """A file, `owner/name` on the hub, or a list of those."""
    workers: Annotated[Count, Field(le=MAX_WORKERS)] | None = None
    """Ranks. Default: every GPU of the quota; without GPUs, one for each training node."""
    nodes: Annotated[list[Name], SEVERAL] = []
    """Where its workers may run, such as on the larger cards. The defaults of `workers` and
    `precision` follow them. Default: all that train."""
    gpus_per_pod: Count | None = None
    """The size of a worker pod. Default: a pod on each node, which holds its GPUs."""
    cpu_per_worker_millis: CpuMillis | None = Field(default=None, alias="cpu_per_worker")
    """A request, and no limit. Default: its share of the quota."""
    memory_per_worker_bytes: SizeBytes | None = Field(default=None, alias="memory_per_worker")
    """A limit. Default: its share of the quota."""
    global_batch: Count | None = None
    """Rows in a step, or pairs for `dpo` and `orpo`: `workers` x `micro_batch` x accumulation.
    Default: 32, or the nearest that the workers divide."""
    micro_batch: Count | None = None
    """Rows or pairs in one pass of one worker. Default: chosen."""
    sequence_length: Annotated[Count, Field(ge=2)] | None = None
    """The most tokens of a row. See `long_rows`. Default: 2048, or the model's limit if that is
    less."""
    zero: Zero | None = None
    """DeepSpeed's ZeRO setting."""
    deepspeed_config: Text | None = None
    """In place of `zero`, a preset: `zero_stage1`, `zero_stage2`, `zero_stage3`, each also with
    `_offload`, or `zero_stage3_offload_all`. Or the path of your own file: what it sets counts as
    set by the run, and its `"auto"` values follow the run."""
    precision: Annotated[Precision, one_of("bf16", "fp16", "fp32")] | None = None
    """Of the weights and the passes. Default: `bf16`. With a card older than Ampere, `fp16`, or
    `fp32` for a model that overflows in it. Without GPUs, `fp32`."""
    gradient_checkpointing: Flag | None = None
    """Computes every decoder layer again in the backward pass. Default: chosen, also for only
    half of them."""
    epochs: Count | None = None
    """The run's length, unless `steps` is set. Default: 1."""
    learning_rate: Annotated[Real, Field(gt=0, le=1)] = 2e-5
    """AdamW's. Default: 2e-5, or 1e-6 with preferences. Ten times that with LoRA."""
    gradient_clipping: Real = 1.0
    """The most that the gradients' norm may be."""
    max_restarts: Whole = 3
    """How often a submission starts again by itself from one checkpoint."""
    sweep: Annotated[dict[str, list[Any]], BeforeValidator(swept_values)] = {}
    """Lists of values by their keys, like `{learning_rate: [1e-4, 2e-4], lora.rank: [8, 32]}`. Each
    combination, up to 64, is a run of its own: `NAME-1`, `NAME-2` and so on."""

    _combination: Combination | None = PrivateAttr(None)

    @property
    def combination(self) -> Combination | None:
        """If this is one run of a sweep."""
        return self._combination

    def as_combination(self, of: str, paths: Iterable[str]) -> Self:
        keys = self.model_dump(mode="json", by_alias=True)
        values = {path: functools.reduce(operator.getitem, path.split("."), keys) for path in paths}
        run = self.model_copy()
        run._combination = Combination(of=of, values=values)
        return run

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
    """The version of this file's format."""
    proxmox: Proxmox | None = None
    """VMs that the stack creates."""
    ssh: Ssh | None = None
    """Hosts that exist: Ubuntu 24.04 with systemd. What you leave out comes from OpenSSH's
    configuration and agent."""
    sandbox: Annotated[Sandbox, BeforeValidator(lambda v: {} if v is True else v)] | None = None
    """`{}` gives stand-in machines on this computer. Without `nodes`, two that suit a two-core
    host."""
    kubeconfig: Text | None = None
    """The file of a cluster that exists, without a KubeRay of its own. To deploy, give
    `storage.nfs`, and `quota` or `nodes`."""
    kubernetes: KubernetesVersion | None = None
    """A minor version or a patch release. No effect with `kubeconfig`. Default: what the lab has. A
    new one gets 1.36, or in the sandbox 1.34."""
    network: Network = Network()
    nvidia: Nvidia = Nvidia()
    nodes: dict[Name, Node] = {}
    quota: Quota = Quota()
    storage: Storage = Storage()
    image: Annotated[Text, matching(r"\w[\w./:@-]*", "an image", "example.org/ray:1")] | None = None
    """Another image for all of the lab's pods. It needs bash, coreutils and Python 3.11 to 3.13
    with pip, and gets the same locked environment. Default: Ray's CUDA image."""
    vllm_image: Annotated[Text, matching(r"\w[\w./:@-]*", "an image", "a.org/vllm:1")] | None = None
    """Another image for model servers, such as a mirror's copy. Default: vLLM's official one."""
    queue: Annotated[Queue | None, BeforeValidator(switch)] = Queue()
    """`false` installs no Kueue, for a cluster that has its own."""
    users: Annotated[dict[Name, User], BeforeValidator(_named)] = {}
    """The members' names, as a list or with keys of their own."""
    drift: Drift = Drift()
    runs: dict[Name, Run] = {}

    @model_validator(mode="before")
    @classmethod
    def _bare_source(cls, data: Any) -> Any:
        """A bare `sandbox:` or `ssh:` still says where the machines come from."""
        if not isinstance(data, dict):
            return data
        return {k: {} if v is None and k in ("sandbox", "ssh") else v for k, v in data.items()}

    def written_name(self, run: str) -> str:
        """Under which the file has that run's keys."""
        return combination.of if (combination := self.runs[run].combination) else run

    def gpu_limit(self, user: str) -> int | None:
        if user not in self.users or not self.queue:
            return None
        return self.users[user].gpus or self.queue.gpus_per_member
