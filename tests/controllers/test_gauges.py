"""The gauges that show what garbage costs now, and whether it remains by choice."""

from tests.support.scenarios import KEEP_PATCH, delete_mirrors, reject_and_reset
from tests.support.waiting import wait_until

REQUESTS = {"cpu": "500m", "memory": "1Gi", "nvidia.com/gpu": "2"}


async def get_series(daemon, name, label):
    """The non-zero values of a gauge, by cluster and `label`."""
    samples = [
        sample for sample in await daemon.list_metric_samples() if sample.name == name and sample.value
    ]
    return {(sample.labels["cluster"], sample.labels[label]): sample.value for sample in samples}


async def test_resources_of_admitted_garbage_are_counted_once_in_base_units(fleet):
    running = await fleet.start("running", pods=2, requests=REQUESTS)
    queued = await fleet.submit("queued", requests=REQUESTS)
    await fleet.start("live", requests=REQUESTS)
    for job in (running, queued):
        await fleet.reject(job)
    async with fleet.run_daemon(dry_run=True) as daemon:
        await daemon.wait_for_records("would_delete", 4)
        assert await get_series(daemon, "mkgc_garbage_resources", "resource") == {
            ("worker1", "cpu"): 1,
            ("worker1", "memory"): 2 * 2**30,
            ("worker1", "nvidia.com/gpu"): 4,
        }
        assert await get_series(daemon, "mkgc_garbage_dry_run", "reason") == {
            ("worker1", "rejected"): 3,
            ("worker2", "rejected"): 1,
        }
        await wait_until(lambda: daemon.get_metric("mkgc_oldest_due_garbage_seconds", cluster="worker1"))
        await delete_mirrors(fleet.worker1, running)
        await wait_until(lambda: get_series(daemon, "mkgc_garbage_resources", "resource"), {})


async def test_held_garbage_and_stranded_quota_show_what_remains_by_choice(fleet):
    held, stranded = await fleet.start("held"), await fleet.start("stranded")
    for job in (held, stranded):
        await fleet.manager.patch(job.workload, KEEP_PATCH)
    await fleet.reject(held)
    await reject_and_reset(fleet, stranded)
    await delete_mirrors(fleet.worker1, stranded)
    async with fleet.run_daemon("--grace", "0") as daemon:
        await daemon.wait_for_records("quota_stranded")
        await daemon.wait_for_records("held", 2)
        assert await get_series(daemon, "mkgc_garbage_held", "guard") == {("worker1", "keep"): 2}
        assert await get_series(daemon, "mkgc_garbage_dry_run", "reason") == {}
        assert await daemon.get_metric("mkgc_stranded_quota_workloads") == 1
        assert await daemon.get_metric("mkgc_stranded_quota_dry_run_workloads") == 1
