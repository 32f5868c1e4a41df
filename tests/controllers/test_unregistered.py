"""A worker whose MultiKueueCluster is deleted while it still has mirrors."""

import pytest

from mkgc.sandbox.jobs import KINDS
from tests.faults.steps import wait_until_workers_synced
from tests.support.scenarios import (
    LOAD_MARGIN,
    RUNNING,
    delete_multikueue_cluster,
    index_by_job,
    list_quota_patches,
    list_worker_writes,
    reject_and_reset,
)
from tests.support.waiting import assert_remains, wait_until


async def unregister_worker1(fleet, daemon):
    await wait_until_workers_synced(daemon)
    await delete_multikueue_cluster(fleet, "worker1")
    await wait_until(lambda: daemon.get_metric("mkgc_worker_up", cluster="worker1"), None)


async def test_rejected_mirrors_are_deleted_and_the_quota_is_released_last(fleet):
    job = await fleet.start("train")
    async with fleet.run_daemon("--grace", "0") as daemon:
        await unregister_worker1(fleet, daemon)
        await reject_and_reset(fleet, job)
        await daemon.wait_for_records("quota_released")
        assert await fleet.get_mirror_kinds(job) == {}
        [removed] = await daemon.wait_for_records("worker_removed")
    resources = [write.resource for write in fleet.list_writes() if write.resource != "events"]
    assert resources == ["workloads", "jobs", "jobs/status"]
    assert (removed["cluster"], removed["mirrors"]) == ("worker1", [])
    assert daemon.list_records("worker_down") == []


async def test_other_garbage_is_held_and_blocks_its_quota_until_the_worker_is_registered_again(fleet):
    finished, deactivated, deleted = [await fleet.start(n) for n in ("finished", "deactivated", "deleted")]
    async with fleet.run_daemon("--grace", "0") as daemon:
        await unregister_worker1(fleet, daemon)
        await fleet.finish(finished)
        await fleet.deactivate(deactivated)
        await fleet.delete(deleted)
        await assert_remains(lambda: list_quota_patches(fleet) + list_worker_writes(fleet), [])
        held = await daemon.wait_for_records("held", 6, guard="unregistered")
        assert all("unregistered" in record["evidence"] for record in held)
        assert all("--worker-context" in record["command"] for record in held)
        await fleet.register("worker1", fleet.get_cluster("worker1").build_kubeconfig())
        await daemon.wait_for_records("deleted", 6)
        await daemon.wait_for_records("quota_released")
        await wait_until_workers_synced(daemon)


async def test_held_pod_group_that_waits_for_its_quota_is_reported(fleet):
    group = await fleet.start("group", kind=KINDS["Pod"], pods=2)
    async with fleet.run_daemon("--grace", "0", "--stuck-after", "2s") as daemon:
        await wait_until_workers_synced(daemon)
        await fleet.manager.patch(group.workload, {"spec": {"active": False}})
        await delete_multikueue_cluster(fleet, "worker1")
        await fleet.deactivate(group)
        await wait_until(
            lambda: daemon.list_records("held") + daemon.list_records("anomaly"), timeout=2 + LOAD_MARGIN
        )
    assert list_worker_writes(fleet) == []


async def test_worker_context_lifts_the_guard(fleet):
    job = await fleet.start("train")
    await delete_multikueue_cluster(fleet, "worker1")
    await fleet.finish(job)
    async with fleet.run_daemon("--grace", "0", "--worker-context", "worker1=worker1"):
        await fleet.wait_until_collected(job)


async def test_job_on_an_unregistered_worker_counts_as_a_duplicate(fleet):
    job = await fleet.start("train")
    async with fleet.run_daemon("--grace", "0.5s") as daemon:
        await unregister_worker1(fleet, daemon)
        await fleet.dispatch(job, ["worker2"])
        await fleet.run(job, "worker2", alone=False)
        held = await daemon.wait_for_records("held", 4, guard="duplicate")
    assert {record["cluster"] for record in held} == {"worker1", "worker2"}
    assert list_worker_writes(fleet) == []


@pytest.mark.parametrize("is_restarted", [False, True], ids=["same process", "restarted"])
async def test_quota_is_stranded_while_the_job_may_run_on_an_unreachable_unregistered_worker(
    fleet, is_restarted
):
    proxy = await fleet.add_proxy("worker1")
    job = await fleet.start("train")

    async def remove_worker_and_reject():
        proxy.refuse()
        await fleet.unregister("worker1")
        await reject_and_reset(fleet, job)

    if is_restarted:
        await remove_worker_and_reject()
    async with fleet.run_daemon("--grace", "0.5s", "--stuck-after", "1s") as daemon:
        if not is_restarted:
            await wait_until_workers_synced(daemon)
            await remove_worker_and_reject()
        await assert_remains(lambda: list_quota_patches(fleet), [], seconds=2)
        stranded = await daemon.wait_for_records("quota_stranded")
    assert "worker1" in index_by_job(stranded, "evidence")["train"]
    assert list_quota_patches(fleet) == []
    assert await fleet.get_mirror_kinds(job) == RUNNING
