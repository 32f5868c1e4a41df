"""State that changes between a verdict and the write that follows it."""

import asyncio

from mkgc.sandbox import workloads
from tests.faults.invariants import list_deletes
from tests.faults.steps import wait_until_workers_synced
from tests.support.scenarios import (
    KEEP_PATCH,
    RUNNING,
    build_finalizer_patch,
    list_quota_patches,
    reject_and_reset,
)
from tests.support.waiting import assert_remains, wait_until


async def test_keep_annotation_holds_a_mirror_whose_watch_lags(fleet):
    proxy = await fleet.add_proxy("worker1")
    job = await fleet.start("train")
    async with fleet.run_daemon() as daemon:
        await wait_until_workers_synced(daemon)
        with proxy.hold_events():
            await fleet.worker1.patch(job.workload, KEEP_PATCH)
            await fleet.reject(job)
            await daemon.wait_for_records("rejection")
            await assert_remains(lambda: fleet.get_mirror_kinds(job), RUNNING, seconds=1.5)
        await daemon.wait_for_records("held", 2, guard="keep")
    assert [delete for delete in list_deletes(fleet) if delete.code != 409] == []
    assert daemon.list_records("deleted") + daemon.list_records("absent") == []


async def test_finalizer_is_not_removed_after_the_lease_is_lost(fleet):
    proxy = await fleet.add_proxy("worker1")
    job = await fleet.start("train")
    await fleet.worker1.patch(job.workload, build_finalizer_patch(workloads.FINALIZER))
    async with fleet.run_daemon("--leader-elect") as daemon:
        await daemon.wait_for_records("leading")
        with proxy.hold_response(method="DELETE") as response:
            await fleet.reject(job)
            await response.wait_for_hits()
            lease = await fleet.manager.get("Lease", "mkgc", "default")
            await fleet.manager.patch(lease, {"spec": {"holderIdentity": "other-replica"}})
            await wait_until(lambda: daemon.get_metric("mkgc_leader"), 0)
        await assert_remains(
            lambda: [(w.verb, w.resource) for w in fleet.list_writes("worker1")], [("delete", "workloads")]
        )


async def test_list_that_began_before_a_delete_does_not_restore_the_mirror(fleet):
    proxy = await fleet.add_proxy("worker1")
    job = await fleet.submit("train", workers=["worker1"])
    async with fleet.run_daemon() as daemon:
        await wait_until_workers_synced(daemon)
        with proxy.hold(method="DELETE") as delete:
            await fleet.reject(job)
            await delete.wait_for_hits()
            # A lagging watch leaves the stale list as the newest information.
            proxy.hold(path="/workloads$", when=lambda request: request.watch)
            stale_list = proxy.hold_response(path="/workloads$")
            await proxy.expire_watches("/workloads$")
            await stale_list.wait_for_hits()
            await asyncio.sleep(0.2)
        await daemon.wait_for_records("deleted")
        stale_list.clear()
        await assert_remains(lambda: len(daemon.list_records("intent")), 1, seconds=1.5)
    assert len(list_deletes(fleet)) == 1


async def test_quota_is_not_released_for_a_job_that_the_workers_watch_has_not_delivered(fleet):
    proxy = await fleet.add_proxy("worker1")
    async with fleet.run_daemon() as daemon:
        await wait_until_workers_synced(daemon)
        with proxy.hold_events():
            job = await fleet.start("train")
            await reject_and_reset(fleet, job)
            await daemon.wait_for_records("rejection")
            await asyncio.sleep(1.5)
        await daemon.wait_for_records("quota_released")
        await fleet.wait_until_collected(job)
    [patch] = list_quota_patches(fleet)
    assert [delete.time < patch.time for delete in list_deletes(fleet)] == [True, True]


async def test_renamed_secret_of_an_unreachable_worker_does_not_release_the_quota(fleet):
    proxy = await fleet.add_proxy("worker1")
    job = await fleet.start("train")
    async with fleet.run_daemon("--grace", "0.5s") as daemon:
        await wait_until_workers_synced(daemon)
        proxy.refuse()
        await daemon.wait_for_records("worker_down")
        await reject_and_reset(fleet, job)
        await daemon.wait_for_records("quota_stranded")
        secret = await fleet.manager.get("Secret", "worker1", fleet.kueue_namespace)
        await fleet.manager.create(secret | {"metadata": {"name": "new", "namespace": fleet.kueue_namespace}})
        await fleet.manager.patch(
            {"kind": "MultiKueueCluster", "metadata": {"name": "worker1"}},
            {"spec": {"clusterSource": {"kubeConfig": {"location": "new"}}}},
        )
        await assert_remains(lambda: list_quota_patches(fleet), [], seconds=2.5)
        await proxy.restore()
        await daemon.wait_for_records("quota_released")
    [patch] = list_quota_patches(fleet)
    assert [delete.time < patch.time for delete in list_deletes(fleet)] == [True, True]
