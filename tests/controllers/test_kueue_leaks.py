"""States that Kueue never leaves by itself. Each is resolved or reported."""

import asyncio
import dataclasses
from functools import partial

import pytest

from mkgc.sandbox import workloads
from mkgc.sandbox.jobs import KINDS
from tests.faults.steps import wait_until_workers_synced
from tests.support.scenarios import (
    LOAD_MARGIN,
    add_sibling_workload,
    delete_mirrors,
    get_active_count,
    index_by_job,
    install_kinds,
    list_quota_patches,
    suspend_mirror_job,
    update_mirror_status,
)
from tests.support.waiting import assert_remains, wait_until


@pytest.mark.parametrize("finished_reason", ["OutOfSync", "OwnerNotFound"])
async def test_abandoned_mirror_of_an_evicted_workload_is_deleted_and_the_quota_released(
    fleet, finished_reason
):
    job = await fleet.start("train")
    await update_mirror_status(fleet.worker1, job, partial(workloads.finish_workload, reason=finished_reason))
    await suspend_mirror_job(fleet.worker1, job)
    await fleet.change(job, lambda workload: workloads.set_check_state(workload, workloads.CHECK, "Retry"))
    await fleet.evict(job, "AdmissionCheck")
    async with fleet.run_daemon("--grace", "0.5s") as daemon:
        await daemon.wait_for_records("quota_released")
    assert (await fleet.get_mirror_kinds(job), await get_active_count(fleet, job)) == ({}, 0)
    assert [record["reason"] for record in daemon.list_records("deleted")] == ["withdrawn"] * 2
    resources = [write.resource for write in fleet.list_writes() if write.resource != "events"]
    assert resources == ["workloads", "jobs", "jobs/status"]


async def test_ray_service_is_released_whichever_field_suspends_it(fleet):
    await install_kinds(fleet, KINDS["RayService"])
    fields = {"top-level": "suspend", "nested": "rayClusterConfig.suspend"}
    services = await asyncio.gather(
        *(
            fleet.start(name, kind=dataclasses.replace(KINDS["RayService"], suspend=field))
            for name, field in fields.items()
        )
    )
    for service in services:
        await fleet.deactivate(service)
        await delete_mirrors(fleet.worker1, service)
    async with fleet.run_daemon("--grace", "0") as daemon:
        await daemon.wait_for_records("quota_released", 2)
    for service in services:
        [ready] = (await fleet.manager.read(service.job))["status"]["conditions"]
        assert ready["status"] == "False"


async def test_evicted_pod_group_with_running_manager_pods_is_reported_as_stranded(fleet):
    group = await fleet.start("group", kind=KINDS["Pod"], pods=2)
    await fleet.deactivate(group)
    await delete_mirrors(fleet.worker1, group)
    async with fleet.run_daemon("--grace", "0.5s", "--stuck-after", "1s") as daemon:
        [stranded] = await daemon.wait_for_records("quota_stranded")
        assert await daemon.get_metric("mkgc_stranded_quota_workloads") == 1
    assert stranded["object"]["name"] == group.workload_name
    assert list_quota_patches(fleet) == []


async def test_job_that_kueue_never_suspends_is_reported_as_stranded(fleet):
    job = await fleet.start("train")
    await fleet.reject(job)
    await fleet.change(job, workloads.reset_rejected_check)
    async with fleet.run_daemon("--grace", "0.5s", "--stuck-after", "1s") as daemon:
        [stranded] = await daemon.wait_for_records("quota_stranded")
        assert await daemon.get_metric("mkgc_stranded_quota_workloads") == 1
    assert "suspend" in stranded["evidence"]
    assert list_quota_patches(fleet) == []


async def test_only_quota_that_kueue_never_frees_is_released_without_the_grace_period(fleet):
    await install_kinds(fleet, KINDS["JobSet"])
    deactivated, preempted, batch_job = await asyncio.gather(
        fleet.start("deactivated", kind=KINDS["JobSet"]),
        fleet.start("preempted", kind=KINDS["JobSet"]),
        fleet.start("batch"),
    )
    async with fleet.run_daemon("--grace", "1m") as daemon:
        await wait_until_workers_synced(daemon)
        await fleet.evict(preempted)
        await fleet.deactivate(batch_job)
        await fleet.deactivate(deactivated)
        for job in (preempted, batch_job, deactivated):
            await delete_mirrors(fleet.worker1, job)
        await daemon.wait_for_records("quota_released", timeout=3 + LOAD_MARGIN)
        await assert_remains(lambda: len(daemon.list_records("quota_intent")), 1)
    assert [patch.name for patch in list_quota_patches(fleet)] == ["deactivated"]
    assert index_by_job(daemon.list_records("quota_released"), "reason") == {"deactivated": "withdrawn"}


async def test_leaked_mirror_workload_of_a_shared_job_is_deleted_and_the_job_stays(fleet):
    await install_kinds(fleet, KINDS["LeaderWorkerSet"])
    job = await fleet.start("serve", kind=KINDS["LeaderWorkerSet"])
    replica = await add_sibling_workload(fleet, job, "leaderworkerset-serve-1")
    await update_mirror_status(
        fleet.worker1, replica, lambda w: workloads.admit_workload(workloads.reserve_quota(w, ()))
    )
    async with fleet.run_daemon("--grace", "0.5s") as daemon:
        await wait_until_workers_synced(daemon)
        await fleet.finish(replica)
        await daemon.wait_for_records("deleted")
        await assert_remains(lambda: [w.name for w in fleet.list_writes("worker1")], [replica.workload_name])
    assert await fleet.get_mirror_kinds(job) == {"worker1": ["Workload", "LeaderWorkerSet"]}


@pytest.mark.parametrize("has_mirror_workload", [True, False])
async def test_pods_that_an_old_kueue_orphaned_before_the_start_are_in_the_plan(fleet, has_mirror_workload):
    job = await fleet.start("train", pods=2)
    await wait_until(lambda: fleet.count_pods(job), {"worker1": 2}, timeout=60)
    await fleet.reject(job)
    await fleet.reset(job)
    await fleet.worker1.delete(job.job, propagation="Orphan")
    await wait_until(lambda: fleet.get_mirror_kinds(job), {"worker1": ["Workload"]}, timeout=60)
    if not has_mirror_workload:
        await fleet.worker1.delete(job.workload)
    items = (await fleet.run_mkgc("plan", "-o", "json")).json()["items"]
    expected = await fleet.worker1.list_names("Pod", fleet.namespace)
    assert sorted(item["name"] for item in items if item["kind"] == "Pod") == expected
