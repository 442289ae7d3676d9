"""The lab file. `None` means "derive it". Rules that span keys are in `zerolab.plan`.

A key's docstring is its row in docs/reference/, which `make docs` writes.
"""

from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    model_validator,
)

from zerolab.lab.fields import (
    Address,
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
    Seconds,
    SizeBytes,
    Subnet,
    VmId,
    matching,
)
from zerolab.lab.problems import BadValueError
from zerolab.lab.run_schema import MAX_WORKERS, Run
from zerolab.training.contract import trackers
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

ADMINISTRATOR = "admin"
"""Whose jobs are those that no member submitted."""

Role = Literal["control-plane", "worker", "storage"]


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
