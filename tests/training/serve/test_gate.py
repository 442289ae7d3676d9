import asyncio

import pytest

from zerolab.training.contract.serving import Serving
from zerolab.training.serve.gate import BatchSize, FullError, Gate


class Crowd:
    """Requests that stay in the batch until they are told to leave."""

    def __init__(self, **changes):
        usual = {"cache_tokens": 3200, "max_batch": 1, "max_wait_ms": 0}
        self.gate = Gate(Serving(**usual | changes))
        self.entered, self.refused, self._tasks = [], [], {}

    async def _stay(self, name, priority, tokens, answers):
        try:
            async with self.gate.place(priority, tokens, answers):
                self.entered.append(name)
                await asyncio.Event().wait()
        except FullError:
            self.refused.append(name)

    async def arrive(self, name, priority=0, tokens=1, answers=1):
        self._tasks[name] = asyncio.create_task(self._stay(name, priority, tokens, answers))
        await self._settle()

    async def leave(self, name=None):
        self._tasks[self.entered[-1] if name is None else name].cancel()
        await self._settle()

    async def _settle(self):
        for _ in range(9):
            await asyncio.sleep(0)


def run(test):
    return lambda: asyncio.run(test())


@run
async def test_a_higher_priority_goes_first_and_equals_go_by_age():
    crowd = Crowd()
    for name, priority in ("in", 0), ("low", -1), ("old", 0), ("young", 0), ("high", 1):
        await crowd.arrive(name, priority)
    for _ in range(4):
        await crowd.leave()
    assert crowd.entered == ["in", "high", "old", "low", "young"]


@run
async def test_an_endless_supply_of_high_priority_leaves_a_quarter_to_the_others():
    crowd = Crowd(max_queue=16)
    for number in range(5):
        await crowd.arrive(f"low{number}")
    for number in range(16):
        await crowd.arrive(f"high{number}", 1)
        await crowd.leave()
    assert [name for name in crowd.entered if "low" in name] == [f"low{n}" for n in range(5)]


@run
async def test_high_priority_takes_the_newest_places_in_a_full_queue_but_not_all():
    crowd = Crowd(max_queue=4)
    for name in "in", "a", "b", "c", "d", "e":
        await crowd.arrive(name)
    for number in range(4):
        await crowd.arrive(number, 1)
    assert (crowd.refused, crowd.gate.waiting) == (["e", "d", "c", "b", 3], 4)


@run
async def test_an_idle_server_waits_for_a_batch_only_until_it_is_full():
    crowd = Crowd(max_batch=3, max_wait_ms=60_000, max_queue=1)
    for name in "ab":
        await crowd.arrive(name)
    assert crowd.entered == []
    await crowd.arrive("c")
    await crowd.leave("a")
    await crowd.arrive("d")
    assert sorted(crowd.entered) == list("abcd")


@run
async def test_a_lone_request_starts_after_the_longest_wait():
    gate = Gate(Serving(cache_tokens=32, max_wait_ms=5))
    async with asyncio.timeout(60), gate.place(0, 1):
        assert gate.running == 1


@run
async def test_the_cache_is_never_overbooked_and_short_requests_do_not_pass_a_long_one():
    crowd = Crowd(max_batch=8, cache_tokens=128)
    for name, tokens in ("a", 33), ("long", 128), ("short", 1):
        await crowd.arrive(name, tokens=tokens)
    assert crowd.entered == ["a"]
    await crowd.leave()
    assert crowd.entered == ["a", "long"]


@run
async def test_a_request_takes_a_place_for_each_answer_and_one_too_large_goes_alone():
    crowd = Crowd(max_batch=4)
    for name, answers in ("three", 3), ("nine", 9), ("one", 1):
        await crowd.arrive(name, answers=answers)
    assert crowd.entered == ["three"]
    await crowd.leave()
    assert (crowd.entered, crowd.gate.running) == (["three", "nine"], 9)


@run
async def test_a_request_that_leaves_the_queue_frees_its_place():
    crowd = Crowd(max_queue=1)
    for name in "in", "gone":
        await crowd.arrive(name)
    await crowd.leave("gone")
    await crowd.arrive("next")
    await crowd.leave("in")
    assert (crowd.entered, crowd.refused, crowd.gate.running) == (["in", "next"], [], 1)


@pytest.mark.parametrize(("target_ms", "least", "most"), [(1000, 32, 32), (200, 10, 15), (1, 2, 3)])
def test_the_batch_size_settles_within_the_latency_target(target_ms, least, most):
    def step_s(size):
        return 0.05 + 0.01 * size

    size = BatchSize(Serving(max_batch=32, latency_target_ms=target_ms), step_s(1))
    for slowdown in 10, 1:  # it comes back after a bad spell
        for _ in range(20_000):
            size.observe(step_s(size.limit) * slowdown, size.limit)
    assert least <= size.limit <= most and step_s(size.limit) <= size.target_s
