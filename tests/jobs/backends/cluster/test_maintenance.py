"""Two steps of one deploy change a node's marks side by side."""

import copy

import pytest
from fake_jobs import ADMINISTRATOR

from zerolab.jobs.backends.cluster import maintenance
from zerolab.kube import ApiError


class OneNode:
    """Applies merge patches as the API server does. `meanwhile` runs between read and write."""

    def __init__(self):
        self.node = {"metadata": {"name": "n", "resourceVersion": 1, "annotations": {}}, "spec": {}}
        self.meanwhile = []

    def items(self, path, _selector=""):
        return [copy.deepcopy(self.node)] if path.endswith("/nodes") else []

    def merge(self, _path, change):
        while self.meanwhile:
            self.meanwhile.pop()()
        metadata = self.node["metadata"]
        if change["metadata"].get("resourceVersion") not in (None, metadata["resourceVersion"]):
            raise ApiError(409, "the object has been modified")
        metadata["resourceVersion"] += 1
        marks = metadata["annotations"] | change["metadata"]["annotations"]
        metadata["annotations"] = {key: at for key, at in marks.items() if at}
        self.node["spec"] |= change.get("spec", {})

    def call(self, *_, **__):
        return ADMINISTRATOR

    def find(self, *_, **__):
        return None


@pytest.mark.parametrize("during", ["begin", "end"])
def test_a_node_is_back_once_both_have_ended(during):
    kube = OneNode()
    maintenance.begin_maintenance(kube, ["n"], "export")
    if during == "end":
        maintenance.begin_maintenance(kube, ["n"], "kubelet")
    kube.meanwhile.append(lambda: maintenance.end_maintenance(kube, "export"))
    if during == "begin":
        maintenance.begin_maintenance(kube, ["n"], "kubelet")
        assert maintenance.in_maintenance(kube).keys() == {"n"}
    maintenance.end_maintenance(kube, "kubelet")
    assert (kube.node["metadata"]["annotations"], kube.node["spec"]) == (
        {},
        {"unschedulable": None},
    )
