"""The controller loop, on a paused clock."""

import asyncio

from structlog.testing import capture_logs

from mkgc.kube.errors import StatusError
from mkgc.runtime.controller import Controller, Result
from mkgc.runtime.tasks import run_in_background
from mkgc.runtime.workqueue import Backoff, WorkQueue
from tests.runtime.paused_clock import get_time, on_paused_clock


async def run_controller(keys, reconcile, seconds, **options):
    """Return the key and time of each call."""
    calls = []

    async def record_call(key):
        calls.append((key, get_time()))
        return await reconcile(key, sum(called == key for called, _ in calls))

    controller = Controller("test", WorkQueue(**options), record_call)
    async with run_in_background(controller.run):
        for key in keys:
            controller.queue.add(key)
        await asyncio.sleep(seconds)
    return calls


@on_paused_clock
async def test_requeue_after_repeats_the_key():
    async def reconcile(key, call_count):
        return Result(requeue_after=60 if call_count < 3 else None)

    assert await run_controller(["a"], reconcile, 3600) == [("a", 0), ("a", 60), ("a", 120)]


@on_paused_clock
async def test_unexpected_exception_is_logged_and_retried_and_stops_no_other_key():
    async def reconcile(key, call_count):
        return 1 / 0 if key == "bad" and call_count < 3 else Result()

    with capture_logs() as logs:
        calls = await run_controller(["bad", "good"], reconcile, 3600)
    assert [key for key, _ in calls] == ["bad", "good", "bad", "bad"]
    assert [entry["key"] for entry in logs] == ["bad", "bad"]


@on_paused_clock
async def test_retry_after_of_an_error_is_honoured():
    async def reconcile(key, call_count):
        if call_count == 1:
            raise StatusError("throttled", 429, retry_after=45)
        return Result()

    assert await run_controller(["a"], reconcile, 3600) == [("a", 0), ("a", 45)]


@on_paused_clock
async def test_retry_backs_off():
    async def reconcile(key, call_count):
        return Result(retry=call_count < 4)

    *_, (_, last_time) = await run_controller(["a"], reconcile, 3600, backoff=Backoff(10, 100))
    assert 35 <= last_time <= 70


@on_paused_clock
async def test_hanging_namespace_does_not_delay_another():
    async def reconcile(key, call_count):
        await asyncio.sleep(1000 if key[0] == "hanging" else 1)
        return Result()

    keys = [*(("hanging", n) for n in range(128)), *(("other", n) for n in range(3))]
    calls = await run_controller(keys, reconcile, 100, concurrency=4, get_group=lambda key: key[0])
    assert max(time for key, time in calls if key[0] == "other") <= 2
    assert sum(key[0] == "other" for key, _ in calls) == 3
    assert sum(key[0] == "hanging" for key, _ in calls) == 4


@on_paused_clock
async def test_drain_waits_for_active_keys_and_busy_includes_failed_ones():
    async def reconcile(key):
        await asyncio.sleep(5)
        raise StatusError("throttled", 429, retry_after=45)

    controller = Controller("test", WorkQueue(), reconcile)
    async with run_in_background(controller.run):
        assert not controller.is_busy
        controller.queue.add("a")
        await asyncio.sleep(1)
        await controller.drain()
        assert 5 <= get_time() < 5.1
        assert controller.is_busy
