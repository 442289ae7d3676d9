import math
import random
from dataclasses import replace

import pytest

from zerolab.components.addons.keeper.api import GPU
from zerolab.components.addons.keeper.order import AGEING_S, LOW, OPEN_GAP_S, Job, arrange

HOUR, NOW = 3600, 10**6
LAB = {GPU: 8, "cpu": 64, "memory": 2**40, "pods": 50}


def job(key, gpus, waited=0, low=False, base=0, **more):
    """It belongs to the user of its first letter."""
    return Job(key, key[0], LOW if low else base, low, {GPU: gpus}, NOW - waited, **more)


def starting(*jobs, shares=None, now=NOW):
    """As Kueue admits: by priority, and nobody after one that does not fit."""
    places = arrange(jobs, LAB, shares or {}, now)
    held, admitted = [j for j in jobs if j.ends is not None], []
    waiting = (j for j in jobs if j.ends is None)
    for each in sorted(waiting, key=lambda j: (-places[j.key].priority, j.created)):
        rivals = [j for j in held if each.preemptible or not j.preemptible]
        own = sum(j.needs[GPU] for j in (each, *rivals) if j.user == each.user)
        if sum(j.needs[GPU] for j in (each, *rivals)) > LAB[GPU] or own > each.gpu_limit:
            break
        held.append(each)
        admitted.append(each.key)
    return admitted


def test_who_has_used_less_goes_first_until_the_other_has_waited_long():
    shares = {"a": 0.9, "b": 0.1}
    assert starting(job("a1", 8, HOUR), job("b1", 8), shares=shares) == ["b1"]
    assert starting(job("a1", 8, AGEING_S), job("b1", 8), shares=shares) == ["a1"]
    assert starting(job("a1", 8, base=100), job("b1", 8, 9 * AGEING_S), shares=shares) == ["a1"]


@pytest.mark.parametrize(
    ("ends", "waited", "small", "passes"),
    [
        (math.inf, 60, {}, True),
        (math.inf, OPEN_GAP_S, {}, False),
        (math.inf, OPEN_GAP_S, {"limit_s": 60}, False),
        (math.inf, OPEN_GAP_S, {"low": True}, True),
        (NOW + HOUR, OPEN_GAP_S, {"limit_s": HOUR}, True),
        (NOW + HOUR, OPEN_GAP_S, {"limit_s": HOUR + 1}, False),
    ],
)
def test_a_small_job_passes_a_large_one_early_or_where_it_delays_nobody(
    ends, waited, small, passes
):
    jobs = job("a1", 4, ends=ends), job("b1", 8, waited), job("c1", 1, **small)
    assert starting(*jobs) == ["c1"] * passes


def test_a_small_job_takes_what_the_large_one_will_leave_over_and_no_more():
    jobs = job("a1", 4, ends=NOW + HOUR), job("b1", 7, 2 * HOUR), job("c1", 1, 1), job("c2", 1)
    assert starting(*jobs) == ["c1"]


def test_a_high_job_is_not_delayed_even_at_first():
    assert starting(job("a1", 4, ends=math.inf), job("b1", 8, base=100), job("c1", 1)) == []


def test_a_member_at_their_limit_is_in_nobodys_way_and_goes_on_with_low():
    mine = [job("a1", 2, ends=math.inf, gpu_limit=2), job("a2", 1, 2 * HOUR, gpu_limit=2)]
    jobs = *mine, job("a3", 4, low=True), job("b1", 2)
    assert set(starting(*jobs)) == {"a3", "b1"}
    assert "GPU limit" in arrange(jobs, LAB, {}, NOW)["a2"].why


def test_only_a_low_job_keeps_a_priority_that_kueue_preempts():
    jobs = (
        job("a1", 4, low=True, ends=math.inf),
        job("b1", 4, base=LOW, ends=math.inf),
        job("c1", 4),
    )
    places = arrange(jobs, LAB, {}, NOW)
    assert (places["a1"].priority, places["b1"].priority) == (LOW, 0)
    assert starting(*jobs) == ["c1"]


def test_starts_are_estimated_as_far_as_ends_are_known():
    jobs = [
        job("a1", 8, ends=NOW + HOUR),
        job("b1", 8, 3, limit_s=HOUR),
        job("c1", 8, 2),
        job("d1", 8),
    ]
    places = arrange(jobs, LAB, {}, NOW)
    assert [places[key].starts for key in ("b1", "c1", "d1")] == [NOW + HOUR, NOW + 2 * HOUR, None]


@pytest.mark.parametrize("limit_s", [2 * HOUR, math.inf])
@pytest.mark.parametrize("seed", range(3))
def test_an_endless_stream_of_small_jobs_does_not_starve_the_heaviest_users_large_one(
    seed, limit_s
):
    chance, ends = random.Random(seed), {"b0": NOW + HOUR}
    jobs = [job("b0", 1, ends=NOW + HOUR), job("a1", 8)]
    for now in range(NOW, NOW + AGEING_S + 6 * HOUR, 900):
        jobs = [j for j in jobs if ends.get(j.key, math.inf) > now]
        jobs.append(job(f"b{now}", chance.randint(1, 2), NOW - now, limit_s=limit_s))
        if "a1" in (keys := starting(*jobs, shares={"a": 1}, now=now)):
            assert len(ends) > 4
            return
        ends |= {key: now + chance.uniform(0.3, 2) * HOUR for key in keys}
        jobs = [replace(j, ends=now + limit_s) if j.key in keys else j for j in jobs]
    pytest.fail("it never started")
