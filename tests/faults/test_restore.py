"""A manager that loses state: restored from a backup, or with its Workload CRD re-created."""

import asyncio

import pytest

from mkgc.sandbox import workloads
from tests.faults.invariants import list_deletes
from tests.faults.steps import assert_collects_new_job, build_workload_crd, wait_until_workers_synced
from tests.support.scenarios import (
    build_finalizer_patch,
    delete_mirrors,
    index_by_job,
    list_quota_patches,
    reject_and_reset,
    start_jobs,
)
from tests.support.waiting import assert_remains, wait_until


async def readmit(fleet, job):
    await fleet.reactivate(job)
    await fleet.dispatch(job)
    await fleet.run(job)


async def test_jobs_newer_than_the_backup_are_held_and_rejections_are_still_collected(fleet):
    manager = fleet.get_cluster("manager")
    rejected = await fleet.start("train")
    backup = await asyncio.to_thread(manager.save)
    await start_jobs(fleet, "live-since-the-backup", 3)
    async with fleet.run_daemon("--grace", "0", "--leader-elect") as daemon:
        await wait_until_workers_synced(daemon)
        await asyncio.to_thread(manager.restore, backup)
        await wait_until(lambda: daemon.list_records("held") or daemon.list_records("intent"), timeout=30)
        assert daemon.list_records("intent") == []
        held = await daemon.wait_for_records("held", 6, guard="breaker")
        assert await daemon.get_metric("mkgc_breaker_open", cluster="worker1") == 1
        await fleet.reject(rejected)
        await fleet.wait_until_collected(rejected)
    assert all("breaker" in record["evidence"] for record in held)


async def test_jobs_readmitted_since_the_backup_are_held_across_a_restart_until_the_manager_catches_up(fleet):
    manager = fleet.get_cluster("manager")
    evicted, rejected, stranded = readmitted = await start_jobs(fleet, "live-readmitted", 3)
    await fleet.evict(evicted)
    await reject_and_reset(fleet, rejected, stranded)
    for job in readmitted:
        await delete_mirrors(fleet.worker1, job)
        if job is not stranded:
            await fleet.release_quota(job)
        await fleet.age(job, 60)
    backup = await asyncio.to_thread(manager.save)
    for job in readmitted:
        await readmit(fleet, job)
    expected_reasons = {evicted.name: "withdrawn", rejected.name: "rejected", stranded.name: "rejected"}

    async def assert_held(daemon):
        await wait_until(lambda: daemon.list_records("held") or daemon.list_records("intent"), timeout=30)
        await assert_remains(lambda: daemon.list_records("intent") + list_quota_patches(fleet), [])
        held = await daemon.wait_for_records("held", 6, guard="rollback")
        assert index_by_job(held, "reason") == expected_reasons
        assert all("rollback" in r["evidence"] and "--override rollback" in r["command"] for r in held)

    async with fleet.run_daemon("--grace", "0", "--max-orphans", "500") as first:
        await wait_until_workers_synced(first)
        await asyncio.to_thread(manager.restore, backup)
        await assert_held(first)
    async with fleet.run_daemon("--grace", "0") as second:
        await assert_held(second)
        await asyncio.gather(*map(fleet.reactivate, readmitted))
        await wait_until(lambda: second.get_metric("mkgc_garbage"), None)


@pytest.mark.parametrize("worker_clock_shift", [600, -600], ids=["worker ahead", "worker behind"])
async def test_rollback_is_detected_on_corrected_clocks(fleet, worker_clock_shift):
    manager, worker = await fleet.add_proxy("manager"), await fleet.add_proxy("worker1")
    manager.clock_shift, worker.clock_shift = -worker_clock_shift, worker_clock_shift
    rolled_back, rejected = await fleet.start("live-rolled-back"), await fleet.start("rejected")
    queued = await fleet.submit("queued", workers=["worker1"])
    for job in (rolled_back, queued):
        await fleet.change(
            job, lambda workload: workloads.backdate_transitions(workloads.reject_check(workload), 60)
        )
    await fleet.reject(rejected)
    result = await fleet.run_mkgc(
        "run", "--once", "--no-dry-run", "--audit-log", fleet.directory / "once/audit"
    )
    assert index_by_job(result.list_records("deleted"), "reason").keys() == {"rejected", "queued"}
    assert index_by_job(result.list_records("held"), "guard") == {rolled_back.name: "rollback"}


async def test_deletions_that_the_removal_of_the_crd_causes_are_no_evidence(fleet):
    await start_jobs(fleet, "live", 4)
    # Without Kueue's finalizer, the watch reports each Workload as deleted before the CRD disappears.
    for workload in await fleet.manager.list_objects("Workload"):
        await fleet.manager.patch(workload, build_finalizer_patch())
    crd = build_workload_crd()
    async with fleet.run_daemon("--grace", "2s") as daemon:
        await wait_until_workers_synced(daemon)
        await fleet.manager.delete(crd)
        await wait_until(lambda: fleet.manager.get(crd["kind"], crd["metadata"]["name"]), None, timeout=30)
        await fleet.manager.install([crd])
        await wait_until(lambda: daemon.list_records("held") or daemon.list_records("intent"), timeout=30)
        assert daemon.list_records("intent") == []
        await daemon.wait_for_records("held", 12, guard="breaker")
        assert list_deletes(fleet) == []
        await assert_collects_new_job(fleet, "train")
