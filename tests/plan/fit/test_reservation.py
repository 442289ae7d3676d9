import pytest
from labs import example, plan_of

from zerolab.errors import ZerolabError
from zerolab.plan.fit.reservation import Wish, reserve
from zerolab.plan.run_file import hardware_for


@pytest.fixture
def hardware(tmp_path):
    lab = example() | {"users": {"ada": {"gpus": 3}}, "queue": {"time_limit": "8h"}}
    return hardware_for("ada", plan_of(tmp_path, lab).lab)


def test_its_workers_share_one_pod_on_the_node_that_was_asked_for(hardware):
    reserved = reserve("shell", Wish(2, "gpu-2", "90m"), hardware)
    [group] = reserved.pods.groups
    assert (group.pods, group.ranks_per_pod, group.nodes) == (1, 2, ("gpu-2",))
    assert reserved.envelope["time_limit_s"] == 5400


@pytest.mark.parametrize(
    ("wish", "words"),
    [
        (Wish(4), "--gpus: .* your limit is 3"),
        (Wish(3), "--gpus: the nodes cannot hold"),
        (Wish(node="gpu-9"), "--node: gpu-9 is not a node"),
        (Wish(time="9h"), "--time: 9h is more than the lab's 8h"),
        (Wish(time="12"), "--time: .*no unit"),
    ],
)
def test_a_refusal_names_the_option(hardware, wish, words):
    with pytest.raises(ZerolabError, match=words):
        reserve("shell", wish, hardware)
