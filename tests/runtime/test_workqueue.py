"""The work queue, on a paused clock."""

import asyncio

import pytest

from mkgc.runtime.once import OnceSet
from mkgc.runtime.workqueue import OVERCOMMIT_FACTOR, Backoff, WorkQueue
from tests.runtime.paused_clock import get_time, on_paused_clock


def take_all(queue):
    return list(iter(queue.get_nowait, None))


def build_queue(keys, **options):
    queue = WorkQueue(get_group=lambda key: key[0], **options)
    for key in keys:
        queue.add(key)
    return queue


def test_key_is_queued_once():
    assert take_all(build_queue(["a1", "a1", "a2"], concurrency=9)) == ["a1", "a2"]


def test_key_that_is_added_while_active_is_queued_after_done():
    queue = build_queue(["a1"], concurrency=9)
    take_all(queue)
    queue.add("a1")
    assert take_all(queue) == []
    queue.done("a1")
    assert take_all(queue) == ["a1"]


def test_groups_are_served_round_robin():
    assert take_all(build_queue(["a1", "a2", "a3", "b1", "b2"], concurrency=9)) == [
        "a1",
        "b1",
        "a2",
        "b2",
        "a3",
    ]


def test_group_that_holds_every_slot_blocks_only_itself():
    queue = build_queue(["a1", "a2", "a3"], concurrency=2)
    assert take_all(queue) == ["a1", "a2"]
    queue.add("b1")
    queue.add("b2")
    assert take_all(queue) == ["b1"]
    queue.done("b1")
    assert take_all(queue) == ["b2"]


def test_many_groups_do_not_lift_the_limit():
    assert len(take_all(build_queue([(n,) for n in range(100)], concurrency=2))) == 2 * OVERCOMMIT_FACTOR


@on_paused_clock
async def test_add_after_uses_the_latest_delay():
    queue = WorkQueue()
    queue.add_after("a", 10)
    queue.add_after("a", 3600)
    assert (await queue.get(), get_time()) == ("a", 3600)


@on_paused_clock
async def test_activation_cancels_the_timer():
    queue = WorkQueue()
    queue.add_after("a", 10)
    queue.add("a")
    queue.done(await queue.get())
    await asyncio.sleep(60)
    assert len(queue) == 0


@pytest.mark.parametrize(("retryable", "maximum"), [(True, 8), (False, 64)])
@on_paused_clock
async def test_back_off_doubles_up_to_its_maximum_until_forget(retryable, maximum):
    queue = build_queue(["a"], backoff=Backoff(1, 8, 64))

    async def measure_delay():
        start = get_time()
        queue.add_rate_limited("a", retryable=retryable)
        queue.done("a")
        await queue.get()
        return get_time() - start

    await queue.get()
    for expected in [min(2**n, maximum) for n in range(10)]:
        assert expected / 2 <= await measure_delay() <= expected
    queue.forget("a")
    assert await measure_delay() <= 1


def test_back_off_does_not_overflow():
    assert 1.25 <= Backoff().get_delay(100_000, retryable=True) <= 2.5


@pytest.mark.parametrize(("retry_after", "expected"), [(0, 1), (30, 30)])
@on_paused_clock
async def test_change_cuts_a_back_off_short_but_not_a_retry_after(retry_after, expected):
    queue = build_queue(["a"], backoff=Backoff(100, 100))
    queue.add_rate_limited(await queue.get(), retry_after=retry_after)
    queue.done("a")
    await asyncio.sleep(1)
    queue.add("a")
    queue.add_after("a", 1)
    await queue.get()
    assert get_time() == expected


def test_once_set_reports_a_token_again_only_after_it_has_ended():
    reported = OnceSet(limit=2)
    assert [reported.add("key", token) for token in "aabc"] == [True, False, True, False]
    reported.retain("key", ["b"])
    assert [reported.add("key", token) for token in "ba"] == [False, True]
    reported.retain("key", [])
    assert "key" not in reported
