"""The ConfigMaps: ZeRO presets, each run's contract, the lab's limits and the training code."""

import pulumi

from zerolab.components.cluster.manifests import Namespace, declare, manifest
from zerolab.plan.planner import Plan
from zerolab.plan.published import config_maps


class ZeroConfigs(pulumi.ComponentResource):
    def __init__(
        self,
        name: str,
        plan: Plan,
        namespace: Namespace,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("zerolab:index:ZeroConfigs", name, None, opts)
        self.config_maps = {
            map_name: declare(
                self,
                manifest("v1", "ConfigMap", map_name, data=files),
                namespace,
                # A job that was submitted before an upgrade still mounts the old code.
                retain_on_delete=map_name == plan.runtime.code,
            )
            for map_name, files in config_maps(plan).items()
        }
        self.register_outputs({})
