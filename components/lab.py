"""A whole lab, from machines to ZeRO configs."""

import pulumi

from zerolab.components.addons.gpus import Gpus
from zerolab.components.addons.kuberay import KubeRay
from zerolab.components.addons.kueue import Kueue
from zerolab.components.addons.queue import Queue
from zerolab.components.addons.runtime import TrainingRuntime
from zerolab.components.addons.zero_configs import ZeroConfigs
from zerolab.components.cluster.flannel import PodNetwork
from zerolab.components.cluster.kubeadm import Cluster
from zerolab.components.cluster.manifests import cluster_provider
from zerolab.components.cluster.training_nodes import TrainingNodes
from zerolab.components.machines.hosts import Machines
from zerolab.components.machines.storage import SharedStorage
from zerolab.components.record import Record
from zerolab.components.tenancy.members import Members, MemberSpaces
from zerolab.components.tenancy.training_space import TrainingSpace
from zerolab.lab.schema import ADMINISTRATOR
from zerolab.lab.stack import Stack
from zerolab.plan.planner import Plan
from zerolab.plan.published import NAMESPACE
from zerolab.plan.spaces import namespace_of


def declare_lab(stack: Stack, plan: Plan) -> dict[str, pulumi.Input[object]]:
    """Returns the stack's outputs."""
    secrets = pulumi.Config("zerolab")
    nfs_server = plan.storage.server
    ready: list[pulumi.Resource] = []
    machines = storage = None
    record = Record()

    if plan.lab.kubeconfig:
        kubeconfig = pulumi.Output.from_input(str(stack.local_path(plan.lab.kubeconfig)))
        provider = cluster_provider(kubeconfig, None, [])
    else:
        machines = Machines("machines", stack, plan, secrets.get_secret("ssh_key"))
        if plan.storage.node:
            storage = SharedStorage("storage", plan, machines)
            ready.append(storage.export)
            nfs_server = machines.by_name[plan.storage.node].address
        cluster = Cluster("cluster", plan, machines)
        kubeconfig = cluster.kubeconfig
        provider = cluster_provider(kubeconfig, cluster.identifier, [cluster])
        in_cluster = pulumi.ResourceOptions(providers=[provider], transformations=[record.note])
        ready.append(PodNetwork("network", in_cluster, plan.lab.network))

    def after(*resources: pulumi.Resource) -> pulumi.ResourceOptions:
        return pulumi.ResourceOptions(
            providers=[provider], depends_on=[*ready, *resources], transformations=[record.note]
        )

    assert nfs_server
    # A cluster that is not ours may have Ray clusters of others.
    watched = [] if machines else list(map(namespace_of, [ADMINISTRATOR, *sorted(plan.lab.users)]))
    kuberay = KubeRay("kuberay", kubeconfig, after(), watched)
    operators: list[pulumi.Resource] = [kuberay]
    if plan.lab.queue:
        operators.append(Kueue("kueue", kubeconfig, kuberay.namespace, after(kuberay)))
    # After the operators, so that on destroy they are still there to let go of the jobs.
    space = TrainingSpace("training", plan, nfs_server, after(*operators))
    namespaces = kuberay.namespace, space.namespace
    spaces = MemberSpaces("spaces", plan, nfs_server, after(*operators))
    queue = []
    if plan.lab.queue:
        queue.append(
            Queue("queue", plan, nfs_server, *namespaces, spaces.namespaces, after(*operators))
        )
    runtime = TrainingRuntime(
        "runtime", plan, nfs_server, kuberay.namespace, space, secrets, after()
    )
    configs = ZeroConfigs("zero", plan, space.namespace, after())
    all_else = after(spaces, runtime, configs, *queue)
    members = Members("members", plan, *namespaces, spaces, kubeconfig, secrets, all_else)
    if storage and plan.vms:
        storage.limit_members(members.folders)
    outputs: dict[str, pulumi.Input[object]] = {
        "kubeconfig": kubeconfig,
        "namespace": NAMESPACE,
        "runs": sorted(plan.runs),
    }
    if machines:
        has_gpus = any(node.card for node in plan.nodes.values())
        gpus = [Gpus("gpus", kuberay.namespace, after())] if has_gpus else []
        TrainingNodes("nodes", plan, machines.by_name, after(runtime, *gpus))
        if machines.vms:
            outputs["ssh_key"] = machines.vms.private_key
    record.close(stack, machines.vms.declared if machines and machines.vms else {})
    return outputs
