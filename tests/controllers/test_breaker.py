"""The circuit breaker: a running job is not deleted only because the manager lacks its Workload."""

import asyncio

import pytest

from mkgc.sandbox import jobs, workloads
from mkgc.sandbox.fake_kueue import FakeKueue
from tests.faults.steps import wait_until_workers_synced
from tests.support.scenarios import (
    RUNNING,
    index_by_job,
    list_worker_writes,
    start_jobs,
    start_orphans,
    suspend_mirror_job,
    update_mirror_status,
)
from tests.support.waiting import assert_remains, wait_until


async def test_one_running_unobserved_orphan_holds_all_unobserved_orphans_of_its_worker(fleet):
    running = await fleet.start("running")
    queued = await fleet.submit("queued", workers=["worker1"])
    other_worker = await fleet.submit("other-worker", workers=["worker2"])
    await asyncio.gather(*map(fleet.delete, (running, queued, other_worker)))
    async with fleet.run_daemon("--grace", "0.5s") as daemon:
        await fleet.wait_until_collected(other_worker)
        await assert_remains(lambda: fleet.list_writes("worker1"), [])
        held = await daemon.wait_for_records("held", 3, guard="breaker", cluster="worker1")
        assert [await daemon.get_metric("mkgc_breaker_open", cluster=name) for name in fleet.workers] == [
            1,
            0,
        ]
        assert await daemon.get_metric("mkgc_garbage_held", cluster="worker1", guard="breaker") == 3
        assert {event["type"] for event in await fleet.wait_for_events("MirrorHeld")} == {"Warning"}
    assert all("breaker" in record["evidence"] for record in held)
    assert all("--override breaker" in record["command"] for record in held)


async def test_open_breaker_keeps_its_orphans_and_holds_no_other_garbage(fleet):
    unobserved = await start_orphans(fleet, "unobserved", 3)
    observed, rejected = await start_jobs(fleet, "observed", 3), await fleet.start("rejected")
    async with fleet.run_daemon("--grace", "0", "--max-orphans", "2") as daemon:
        held = await daemon.wait_for_records("held", 6)
        assert all("--max-orphans" in record["evidence"] for record in held)
        await fleet.worker1.delete(unobserved[0].job)
        await fleet.worker1.delete(unobserved[0].workload)
        await fleet.reject(rejected)
        await asyncio.gather(*map(fleet.delete, observed))
        for job in (*observed, rejected):
            await fleet.wait_until_collected(job)
        assert [await daemon.get_metric("mkgc_breaker_open", cluster=name) for name in fleet.workers] == [
            1,
            0,
        ]
    assert [await fleet.get_mirror_kinds(job) for job in unobserved] == [{}, RUNNING, RUNNING]


async def test_orphans_stay_held_after_some_are_removed_and_mkgc_restarts(fleet):
    orphans = await start_orphans(fleet, "orphan", 12)
    async with fleet.run_daemon("--grace", "0") as first:
        await first.wait_for_records("held", 24)
        for job in orphans[:2]:
            await fleet.worker1.delete(job.workload)
            await fleet.worker1.delete(job.job)
    async with fleet.run_daemon("--grace", "0") as second:
        await wait_until(lambda: second.list_records("held") or second.list_records("intent"))
        await assert_remains(lambda: list_worker_writes(fleet), [])
        await second.wait_for_records("held", 20, guard="breaker")


async def test_jobs_of_a_second_manager_with_the_default_origin_are_held(fleet):
    fleet.origin = "multikueue"
    await fleet.write_configmap()
    await fleet.unregister("worker2")
    await fleet.use_workers(["worker1"])
    second_manager = FakeKueue(fleet.sandbox, fleet.worker2, [fleet.worker1], namespace=fleet.namespace)
    async with fleet.run_daemon("--grace", "0.5s") as daemon:
        await wait_until_workers_synced(daemon, "worker1")
        for batch in (1, 2):
            await start_jobs(second_manager, f"batch{batch}", 6)
            await assert_remains(
                lambda: [w for w in fleet.list_writes("worker1") if w.resource == "jobs"], []
            )
            await daemon.wait_for_records("held", 12 * batch, guard="breaker")
    assert len(await fleet.worker1.list_names("Job", fleet.namespace)) == 12


@pytest.mark.parametrize("flags", [(), ("--max-orphans", "10")], ids=["default", "limit"])
async def test_namespace_filter_does_not_close_the_breaker(fleet, flags):
    await fleet.create_namespace(other_namespace := f"{fleet.namespace}-other")
    await start_orphans(fleet, "other", 10, namespace=other_namespace)
    await start_orphans(fleet, "selected", 1)
    result = await fleet.run_mkgc(
        "run", "--once", "--no-dry-run", "--grace", "0", "-n", fleet.namespace, *flags
    )
    assert list_worker_writes(fleet) == []
    assert index_by_job(result.list_records("held"), "guard") == {"selected-0": "breaker"}


async def test_explicit_max_orphans_deletes_running_orphans(fleet):
    await start_orphans(fleet, "orphan", 12)
    async with fleet.run_daemon("--grace", "0", "--max-orphans", "500") as daemon:
        await daemon.wait_for_records("deleted", 24, reason="orphaned")
    assert daemon.list_records("held") == []


async def test_unobserved_job_without_a_mirror_workload_is_held_while_it_runs(fleet):
    [job] = await start_orphans(fleet, "running", 1)
    await fleet.worker1.delete(job.workload)
    result = await fleet.run_mkgc("run", "--once", "--no-dry-run", "--grace", "0")
    assert list_worker_writes(fleet) == []
    assert index_by_job(result.list_records("held"), "guard") == {job.name: "breaker"}


async def test_unobserved_jobs_without_a_mirror_workload_are_deleted_if_suspended_or_finished(fleet):
    suspended, finished = orphans = await start_orphans(fleet, "orphan", 2)
    await suspend_mirror_job(fleet.worker1, suspended)
    [pod] = await wait_until(
        lambda: fleet.worker1.list_objects("Pod", fleet.namespace, labels=f"job-name={finished.name}"),
        timeout=60,
    )
    await fleet.worker1.patch_status(pod, {"phase": "Succeeded"})

    async def are_both_stopped():
        statuses = [(await fleet.worker1.read(job.job))["status"] for job in orphans]
        return not statuses[0].get("active") and "completionTime" in statuses[1]

    await wait_until(are_both_stopped)
    for job in orphans:
        await fleet.worker1.delete(job.workload)
    async with fleet.run_daemon("--grace", "0") as daemon:
        await daemon.wait_for_records("deleted", 2, reason="orphaned")
    assert daemon.list_records("held") == []


async def test_unobserved_orphan_with_a_result_that_the_manager_lacks_is_held(fleet):
    [job] = await start_orphans(fleet, "succeeded", 1)
    await update_mirror_status(fleet.worker1, job, workloads.finish_workload)
    result = await fleet.run_mkgc("run", "--once", "--no-dry-run", "--grace", "0")
    assert list_worker_writes(fleet) == []
    assert index_by_job(result.list_records("held"), "guard") == {job.name: "breaker"}


async def delete_from_manager(fleet, job):
    await fleet.delete(job)


async def recreate_workload(fleet, job):
    await fleet.manager.delete(job.workload, force=True)
    await fleet.manager.create(workloads.build_workload(job.job))


async def put_on_hold(fleet, job):
    await fleet.change(
        job, lambda w: workloads.set_condition(workloads.release_quota(w), "QuotaReserved", False, "OnHold")
    )


@pytest.mark.parametrize(
    ("has_tenant_annotation", "transition", "expected_reason"),
    [
        (True, delete_from_manager, "orphaned"),
        (False, recreate_workload, "orphaned"),
        (False, put_on_hold, "withdrawn"),
    ],
    ids=["tenant's prebuilt annotation", "re-created", "on hold"],
)
async def test_observed_change_does_not_open_the_breaker(
    fleet, has_tenant_annotation, transition, expected_reason
):
    async def start_job(index):
        annotations = {jobs.PREBUILT: f"missing-{index}"} if has_tenant_annotation else {}
        return await fleet.run(await fleet.submit(f"job-{index}", annotations=annotations), link="label")

    started = await asyncio.gather(*map(start_job, range(11)))
    async with fleet.run_daemon("--grace", "2s") as daemon:
        await wait_until_workers_synced(daemon)
        await asyncio.gather(*(transition(fleet, job) for job in started))
        await wait_until(lambda: daemon.list_records("held") or len(daemon.list_records("deleted")) == 22)
        assert daemon.list_records("held") == []
        assert await daemon.get_metric("mkgc_breaker_open") == 0
    assert {record["reason"] for record in daemon.list_records("deleted")} == {expected_reason}


async def test_mirrors_ahead_of_the_manager_watch_do_not_open_the_breaker(fleet):
    proxy = await fleet.add_proxy("manager")
    async with fleet.run_daemon("--grace", "1s") as daemon:
        await wait_until_workers_synced(daemon)
        with proxy.hold_events():
            await start_jobs(fleet, "new", 11)
            await assert_remains(lambda: daemon.get_metric("mkgc_breaker_open"), 0, seconds=2)
            # The live read contradicts the cache, so mkgc lists again although no event arrives.
            await wait_until(lambda: daemon.get_metric("mkgc_garbage"), None)
    assert daemon.list_records("held") == []
    assert fleet.list_writes() == []


async def test_orphan_whose_live_read_fails_waits_with_one_warning_and_is_then_held(fleet):
    proxy = await fleet.add_proxy("manager")
    job = await fleet.start("train")
    await fleet.delete(job)
    refusal = proxy.respond(503, method="GET", path=job.workload_name)
    async with fleet.run_daemon("--grace", "0") as daemon:
        await refusal.wait_for_hits(3)
        assert await daemon.get_metric("mkgc_garbage", action="wait") == 2
        refusal.clear()
        await daemon.wait_for_records("held", 2, guard="breaker")
    assert daemon.stderr.count("garbage waits for a live read that fails") == 1
