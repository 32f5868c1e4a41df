"""Releasing the manager's quota. Kueue frees it once the manager's job looks inactive."""

import time

import pytest

from mkgc.sandbox import jobs, workloads
from tests.support.scenarios import get_active_count, list_quota_patches, reject_and_reset
from tests.support.waiting import assert_remains, wait_until


async def start_rejected_job(fleet, name, worker="worker1", **options):
    job = await fleet.start(name, worker, **options)
    await reject_and_reset(fleet, job)
    return job


async def test_job_is_marked_inactive_once_its_mirror_is_deleted_and_kueue_has_suspended_it(fleet):
    await fleet.add_check("budget")
    job = await fleet.start("train", checks=(workloads.CHECK, "budget"))
    async with fleet.run_daemon() as daemon:
        await fleet.reject(job)
        await fleet.wait_until_collected(job)
        await fleet.change(job, workloads.reset_rejected_check)
        await assert_remains(lambda: get_active_count(fleet, job), 1, seconds=0.5)
        suspended = await fleet.manager.patch(job.job, jobs.build_suspend_patch(job.kind, True))
        [record] = await daemon.wait_for_records("quota_released")
    assert await get_active_count(fleet, job) == 0
    [patch] = list_quota_patches(fleet)
    assert patch.resource == "jobs/status"
    assert patch.body == {
        "metadata": {key: suspended["metadata"][key] for key in ("uid", "resourceVersion")},
        "status": {"active": 0, "ready": 0},
    }
    assert (record["reason"], record["object"]["name"]) == ("rejected", job.workload_name)
    assert "QuotaReleased" in [
        e["reason"] for e in await fleet.manager.list_objects("Event", fleet.namespace)
    ]


async def test_quota_is_released_after_a_restart_immediately_if_rejected_and_else_after_the_grace_period(
    fleet,
):
    rejected, preempted = await start_rejected_job(fleet, "rejected"), await fleet.start("preempted")
    await fleet.evict(preempted)
    for job in (rejected, preempted):
        await fleet.worker1.delete(job.job)
        await fleet.worker1.delete(job.workload)
    start_time = time.time()
    async with fleet.run_daemon("--grace", "3s") as daemon:
        await daemon.wait_for_records("quota_released", 2)
    first, second = list_quota_patches(fleet)
    assert (first.name, second.name) == ("rejected", "preempted")
    assert second.time.timestamp() >= start_time + 3


async def test_quota_stays_while_the_job_is_on_a_worker_or_is_not_the_workloads_own(fleet):
    draining = await fleet.start("draining")
    await fleet.evict(draining)
    replaced = await start_rejected_job(fleet, "replaced")
    await fleet.manager.delete(replaced.job)
    await fleet.manager.create(jobs.build_job("replaced", fleet.namespace) | {"status": jobs.JOB.active})
    local = jobs.build_job("local", fleet.namespace) | {"status": jobs.JOB.active}
    del local["spec"]["managedBy"]
    workload = workloads.reserve_quota(workloads.build_workload(await fleet.manager.create(local)))
    await fleet.manager.create(workloads.evict_workload(workload))
    async with fleet.run_daemon("--grace", "0") as daemon:
        await fleet.wait_until_collected(replaced)
        await assert_remains(lambda: list_quota_patches(fleet), [])
    assert not daemon.list_records("quota_stranded")


async def test_job_that_kueue_recreates_holds_the_quota_only_while_it_may_run(fleet):
    job = await fleet.start("train")
    async with fleet.run_daemon() as daemon:
        await fleet.reject(job)
        await fleet.wait_until_collected(job)
        await fleet.change(job, workloads.reset_rejected_check)
        await fleet.dispatch(job, ["worker2"])
        recreated = jobs.build_mirror_job(job.job, job.workload_name, fleet.origin)
        recreated["spec"]["managedBy"] = "example.com/nobody"
        recreated = await fleet.worker2.create(recreated)
        await wait_until(lambda: daemon.get_metric("mkgc_garbage", action="wait"), 2)
        await fleet.manager.patch(job.job, jobs.build_suspend_patch(job.kind, True))
        await assert_remains(lambda: list_quota_patches(fleet), [])
        await fleet.worker2.patch_status(recreated, job.kind.active)
        await fleet.worker2.patch(recreated, jobs.build_suspend_patch(job.kind, True))
        await assert_remains(lambda: list_quota_patches(fleet), [], seconds=2.5)
        await fleet.worker2.patch_status(recreated, {"active": 0, "ready": 0})
        await daemon.wait_for_records("quota_released")
    assert await get_active_count(fleet, job) == 0
    assert fleet.list_writes("worker2") == []


async def test_unreadable_worker_strands_only_the_quota_of_jobs_that_it_may_hold(fleet):
    proxy = await fleet.add_proxy("worker2")
    reachable, unreachable = await fleet.start("reachable"), await fleet.start("unreachable", "worker2")
    async with fleet.run_daemon("--grace", "1s") as daemon:
        await wait_until(lambda: daemon.get_metric("mkgc_worker_up"), 2)
        proxy.refuse()
        await daemon.wait_for_records("worker_down")
        for job in (reachable, unreachable):
            await fleet.reject(job)
            await fleet.reset(job)
        [stranded] = await daemon.wait_for_records("quota_stranded")
        assert (stranded["workload"]["job"], await daemon.get_metric("mkgc_stranded_quota_workloads")) == (
            "unreachable",
            1,
        )
        assert "worker2" in stranded["evidence"]
        assert [await get_active_count(fleet, job) for job in (reachable, unreachable)] == [0, 1]
        await proxy.restore()
        await daemon.wait_for_records("quota_released", 2)
        assert await daemon.get_metric("mkgc_stranded_quota_workloads") == 0


@pytest.mark.parametrize(
    ("flag", "expected_cause"),
    [("--no-release-quota", "--no-release-quota"), ("--cluster=worker1", "worker2")],
)
async def test_quota_that_the_settings_exclude_is_reported(fleet, flag, expected_cause):
    await start_rejected_job(fleet, "train", "worker2")
    async with fleet.run_daemon("--grace", "0.5s", flag) as daemon:
        [stranded] = await daemon.wait_for_records("quota_stranded")
    assert expected_cause in stranded["evidence"]
    assert list_quota_patches(fleet) == []


async def test_refused_patch_is_reported_once_and_retried(fleet):
    proxy = await fleet.add_proxy("manager")
    job = await start_rejected_job(fleet, "train")
    refusal = proxy.respond(403, method="PATCH")
    async with fleet.run_daemon("--grace", "0") as daemon:
        await refusal.wait_for_hits(3)
        refusal.clear()
        await daemon.wait_for_records("quota_released")
    [stranded] = daemon.list_records("quota_stranded")
    assert "403" in stranded["evidence"]
    assert await get_active_count(fleet, job) == 0
