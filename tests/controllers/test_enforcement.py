"""A staged rollout: garbage outside --enforce-reasons and --enforce-namespace-selector is a dry run."""

from tests.support.scenarios import (
    RUNNING,
    delete_mirrors,
    index_by_job,
    list_quota_patches,
    reject_and_reset,
)
from tests.support.waiting import assert_remains, wait_until


async def label_namespace(fleet, name, value):
    namespace = {"kind": "Namespace", "metadata": {"name": name}}
    await fleet.manager.patch(namespace, {"metadata": {"labels": {"mkgc": value}}})


async def test_only_the_enforced_reasons_are_deleted_and_released(fleet):
    rejected, finished, evicted = [await fleet.start(name) for name in ("rejected", "finished", "evicted")]
    await reject_and_reset(fleet, rejected)
    await fleet.finish(finished)
    await fleet.deactivate(evicted)
    await delete_mirrors(fleet.worker1, evicted)
    async with fleet.run_daemon("--grace", "0", "--enforce-reasons", "rejected") as daemon:
        await daemon.wait_for_records("quota_released")
        await daemon.wait_for_records("would_delete", 2)
        await wait_until(lambda: daemon.get_metric("mkgc_stranded_quota_dry_run_workloads"), 1)
        assert await daemon.get_metric("mkgc_stranded_quota_workloads") == 1
        assert await daemon.get_metric("mkgc_garbage_dry_run", cluster="worker1", reason="finished") == 2
        assert await daemon.get_metric("mkgc_oldest_due_garbage_seconds") == 0
        await fleet.wait_for_events("QuotaReleased")
    assert index_by_job(daemon.list_records("intent"), "reason") == {"rejected": "rejected"}
    assert index_by_job(daemon.list_records("would_delete"), "reason") == {"finished": "finished"}
    assert daemon.list_records("held") == []
    assert [patch.name for patch in list_quota_patches(fleet)] == ["rejected"]
    assert await fleet.get_mirror_kinds(finished) == RUNNING
    regarded = {event["involvedObject"]["name"] for event in await fleet.list_events()}
    assert regarded <= {rejected.name, rejected.workload_name}


async def test_namespace_selector_follows_the_labels_on_the_manager(fleet):
    await fleet.create_namespace(second_namespace := f"{fleet.namespace}-second")
    await label_namespace(fleet, fleet.namespace, "enforce")
    first, after_removal = await fleet.start("first"), await fleet.start("after-removal")
    second = await fleet.start("second", namespace=second_namespace)
    await reject_and_reset(fleet, first, second)
    async with fleet.run_daemon("--grace", "0", "--enforce-namespace-selector", "mkgc=enforce") as daemon:
        await daemon.wait_for_records("quota_released")
        await daemon.wait_for_records("would_delete", 2)
        await fleet.wait_for_events("QuotaReleased")
        assert (await fleet.get_mirror_kinds(first), await fleet.get_mirror_kinds(second)) == ({}, RUNNING)
        assert await fleet.manager.list_objects("Event", second_namespace) == []

        # One watch delivers both changes in order, so the second proves that the first has arrived.
        await label_namespace(fleet, fleet.namespace, None)
        await label_namespace(fleet, second_namespace, "enforce")
        await daemon.wait_for_records("quota_released", 2)
        await fleet.reject(after_removal)
        await daemon.wait_for_records("would_delete", 4)
        await assert_remains(lambda: fleet.get_mirror_kinds(after_removal), RUNNING, seconds=0.5)
    assert index_by_job(daemon.list_records("deleted"), "reason").keys() == {"first", "second"}


async def test_enforcement_flags_do_not_end_a_dry_run(fleet):
    await fleet.reject(await fleet.start("train"))
    result = await fleet.run_mkgc("run", "--once", "--enforce-reasons", "rejected")
    assert (result.code, len(result.list_records("would_delete")), fleet.list_writes()) == (0, 2, [])
