"""The runbooks of docs/operations.md, on real API servers."""

from tests.support.scenarios import get_active_count
from tests.support.waiting import wait_until


async def test_quota_of_a_lost_and_decommissioned_worker_is_released_after_a_restart(fleet):
    proxy = await fleet.add_proxy("worker2")
    job = await fleet.start("train", "worker2")
    flags = ("--grace", "1s", "--stuck-after", "1s")
    async with fleet.run_daemon(*flags) as daemon:
        await wait_until(lambda: daemon.get_metric("mkgc_worker_up"), 2)
        proxy.refuse()
        await daemon.wait_for_records("worker_down")
        await fleet.use_workers(["worker1"])
        await fleet.unregister("worker2")
        await daemon.wait_for_records("anomaly", anomaly="worker_unregistered", timeout=30)
        await fleet.deactivate(job)
        await daemon.wait_for_records("quota_stranded")
        assert await get_active_count(fleet, job) == 1
    async with fleet.run_daemon(*flags) as daemon:
        await daemon.wait_for_records("quota_released")
    assert await get_active_count(fleet, job) == 0
