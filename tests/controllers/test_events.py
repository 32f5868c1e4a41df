"""What a tenant and an auditor learn: Kubernetes Events, and who did what and when."""

import asyncio
from datetime import datetime

from tests.faults.steps import wait_until_workers_synced
from tests.support.scenarios import (
    KEEP_PATCH,
    build_finalizer_patch,
    index_by_job,
    reject_as,
    start_orphans,
)
from tests.support.waiting import assert_remains


async def test_rejection_is_one_warning_on_the_managers_job_across_a_restart(fleet):
    job = await fleet.start("train")
    async with fleet.run_daemon() as first:
        await wait_until_workers_synced(first)
        await reject_as(fleet, job, "budget-gate", "over budget")
        await fleet.wait_for_events("MultiKueueRejected")
        await fleet.reset(job)
        await first.wait_for_records("quota_released")
    # Kueue before 0.19.16 re-creates a mirror Workload, so the next process has garbage to report too.
    await fleet.release_quota(job)
    await fleet.dispatch(job, ["worker1"])
    async with fleet.run_daemon() as second:
        await second.wait_for_records("deleted")

    [event] = await fleet.list_events("MultiKueueRejected")
    regarding = event["involvedObject"]
    assert (event["type"], regarding["kind"], regarding["name"]) == ("Warning", "Job", "train")
    assert (regarding["namespace"], regarding["uid"]) == (fleet.namespace, job.job["metadata"]["uid"])
    for expected in ("dispatch", "over budget", "budget-gate", "worker1"):
        assert expected in event["message"]
    [rejection] = first.list_records("rejection")
    assert rejection["rejectedBy"] == "budget-gate"
    # Kueue's reset overwrites the check's field manager, and Kueue is not who rejected the job.
    [repeated] = second.list_records("rejection")
    assert (repeated["rejectedBy"], repeated["rejectionId"]) == (None, rejection["rejectionId"])


async def test_rejection_has_the_managers_time_and_one_identity_until_a_reactivation(fleet):
    async def read_rejection():
        [record] = (await fleet.run_mkgc("run", "--once")).list_records("rejection")
        return record

    job = await fleet.submit("train")
    await fleet.reject(job)
    await fleet.age(job, 3600)
    rejected_at = datetime.fromisoformat(job.workload["status"]["admissionChecks"][0]["lastTransitionTime"])
    first, repeated = await read_rejection(), await read_rejection()
    assert abs((datetime.fromisoformat(first["garbageSince"]) - rejected_at).total_seconds()) < 2
    for step in (fleet.reset, fleet.release_quota, fleet.reactivate, fleet.reject):
        await step(job)
    assert first["rejectionId"] == repeated["rejectionId"] != (await read_rejection())["rejectionId"]


async def test_garbage_since_is_the_managers_timestamp_and_the_grace_period_starts_with_the_daemon(fleet):
    job = await fleet.start("train")
    await fleet.finish(job)
    finished_at = datetime.fromisoformat(job.workload["status"]["conditions"][-1]["lastTransitionTime"])
    # Ageing the condition instead would make the mirror younger than it, as after a restore.
    await asyncio.sleep(2)
    async with fleet.run_daemon("--grace", "2s") as daemon:
        deleted = await daemon.wait_for_records("deleted", 2)
    started_at = datetime.fromisoformat(daemon.list_records("started")[0]["time"])
    for record in deleted:
        # The Date header that corrects the clocks has a resolution of 1 s.
        assert abs((datetime.fromisoformat(record["garbageSince"]) - finished_at).total_seconds()) < 2
        assert (datetime.fromisoformat(record["time"]) - started_at).total_seconds() >= 2


async def test_started_record_names_the_kubernetes_user(fleet):
    [started] = (await fleet.run_mkgc("run", "--once")).list_records("started")
    async with fleet.run_daemon() as daemon:
        await daemon.wait_for_records("started")
    assert [record.get("user") for record in (started, *daemon.list_records("started"))] == ["mkgc", "mkgc"]


async def test_stuck_mirror_is_a_warning_with_the_command_that_removes_the_finalizer(fleet):
    job = await fleet.start("train")
    await fleet.worker1.patch(job.job, build_finalizer_patch("example.com/operator"))
    await fleet.reject(job)
    async with fleet.run_daemon("--stuck-after", "1s") as daemon:
        [event] = await fleet.wait_for_events("MirrorStuck")
    assert (event["type"], event["metadata"]["namespace"]) == ("Warning", fleet.namespace)
    assert "example.com/operator" in event["message"]
    [stuck] = daemon.list_records("stuck")
    assert all(word in stuck["command"] for word in ("kubectl", "patch", "train", fleet.namespace))


async def test_garbage_that_is_held_by_choice_raises_no_warning(fleet):
    await fleet.create_namespace(excluded_namespace := f"{fleet.namespace}-excluded")
    kept, paused = await fleet.start("kept"), await fleet.start("paused", "worker2")
    excluded = await fleet.start("excluded", namespace=excluded_namespace)
    disabled = await fleet.start("disabled")
    await fleet.manager.patch(kept.workload, KEEP_PATCH)
    await fleet.manager.patch({"kind": "MultiKueueCluster", "metadata": {"name": "worker2"}}, KEEP_PATCH)
    await asyncio.gather(*map(fleet.finish, (kept, paused, excluded)), fleet.deactivate(disabled))
    flags = ("--reasons", "finished,orphaned", "--exclude-namespace", excluded_namespace)
    async with fleet.run_daemon("--grace", "0", "--stuck-after", "0.5s", *flags) as daemon:
        held = await daemon.wait_for_records("held", 8)
        await assert_remains(fleet.list_events, [], seconds=1.5)
        assert await daemon.get_metric("mkgc_anomalies") == 0
    assert index_by_job(held, "guard") == {
        "kept": "keep",
        "paused": "paused",
        "excluded": "excluded_namespace",
        "disabled": "disabled_reason",
    }
    assert fleet.list_writes() == []


async def test_rejection_that_is_held_by_choice_is_a_warning_only_after_the_hold_is_lifted(fleet):
    job = await fleet.start("train")
    await fleet.manager.patch(job.workload, KEEP_PATCH)
    async with fleet.run_daemon() as daemon:
        await fleet.reject(job)
        await daemon.wait_for_records("held", 2)
        await assert_remains(fleet.list_events, [], seconds=1)
        await fleet.manager.patch(job.workload, {"metadata": {"annotations": {"mkgc/keep": None}}})
        [event] = await fleet.wait_for_events("MultiKueueRejected")
    assert (event["involvedObject"]["name"], len(daemon.list_records("rejection"))) == ("train", 1)


async def test_rejection_that_is_held_by_choice_is_no_warning_before_its_worker_is_listed(fleet):
    kept, paused = await fleet.start("kept"), await fleet.start("paused", "worker2")
    await fleet.manager.patch(kept.workload, KEEP_PATCH)
    await fleet.manager.patch({"kind": "MultiKueueCluster", "metadata": {"name": "worker2"}}, KEEP_PATCH)
    for worker in ("worker1", "worker2"):
        (await fleet.add_proxy(worker)).hold(method="GET")
    await asyncio.gather(fleet.reject(kept), fleet.reject(paused))
    async with fleet.run_daemon() as daemon:
        await daemon.wait_for_records("rejection", 2)
        await assert_remains(fleet.list_events, [], seconds=1)


async def test_dry_run_writes_no_event_for_a_rejection_a_hold_or_an_anomaly(fleet):
    await start_orphans(fleet, "orphan", 1)
    await fleet.reject(await fleet.start("rejected"))
    await fleet.evict(await fleet.start("stalled"))
    async with fleet.run_daemon("--grace", "0", "--stuck-after", "0.5s", dry_run=True) as daemon:
        for event in ("would_delete", "held", "anomaly"):
            await daemon.wait_for_records(event)
    assert fleet.list_writes() == []
