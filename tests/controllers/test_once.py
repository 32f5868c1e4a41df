"""mkgc run --once: a single pass."""

import asyncio


async def test_default_is_a_dry_run_that_counts_the_grace_period_from_timestamps(fleet):
    old, _ = await fleet.start("old"), await fleet.start("live")
    await fleet.finish(old)
    # The grace period also counts from the mirror's creationTimestamp, which cannot be changed.
    await asyncio.sleep(4)
    result = await fleet.run_mkgc("run", "--once", "--grace", "3s")
    assert (result.code, len(result.list_records("would_delete")), fleet.list_writes()) == (0, 2, [])
    assert result.stderr.splitlines()[-2:] == [
        "Dry run: would delete 2 mirrors.",
        "Pass --no-dry-run to delete.",
    ]


async def test_no_dry_run_deletes_only_what_is_past_its_grace_period(fleet):
    rejected, fresh = await fleet.start("rejected"), await fleet.start("fresh")
    await fleet.reject(rejected)
    await fleet.reset(rejected)
    await fleet.finish(fresh)
    result = await fleet.run_mkgc("run", "--once", "--no-dry-run", "--grace", "1m")
    assert result.code == 0
    assert result.stderr.splitlines()[-3:] == [
        "Deleted 2 mirrors.",
        "Others: 2 left to Kueue for now. mkgc plan shows what is left.",
        "Released the quota of 1 Workload.",
    ]
    assert await fleet.worker1.list_names("Job", fleet.namespace) == ["fresh"]
    events = await fleet.manager.list_objects("Event", fleet.namespace)
    assert sorted(event["reason"] for event in events) == [
        "MirrorDeleted",
        "MultiKueueRejected",
        "QuotaReleased",
    ]


async def test_unreadable_worker_gives_exit_code_3_and_the_others_are_cleared(fleet):
    (await fleet.add_proxy("worker2")).refuse()
    job = await fleet.submit("train")
    await fleet.reject(job)
    result = await fleet.run_mkgc("run", "--once", "--no-dry-run")
    assert (result.code, await fleet.get_mirror_kinds(job)) == (3, {"worker2": ["Workload"]})
    assert 'Worker "worker2" could not be read' in result.stderr


async def test_hanging_worker_does_not_block_the_other_workers(fleet):
    (await fleet.add_proxy("worker2")).hold(path="workloads")
    job = await fleet.submit("train")
    await fleet.reject(job)
    result = await fleet.run_mkgc("run", "--once", "--no-dry-run", "--timeout", "4s")
    assert (result.code, await fleet.get_mirror_kinds(job)) == (3, {"worker2": ["Workload"]})


async def test_exit_code_is_1_if_garbage_remains_at_the_timeout(fleet):
    (await fleet.add_proxy("worker1")).respond(403, method="DELETE")
    await fleet.reject(await fleet.start("train"))
    result = await fleet.run_mkgc("run", "--once", "--no-dry-run", "--timeout", "4s")
    assert result.code == 1
    assert "2 due but not deleted" in result.stderr
    assert [(r["object"]["kind"], "403" in r["error"]) for r in result.list_records("failed")] == [
        ("Workload", True)
    ]


async def test_single_pass_does_not_wait_for_an_operators_finalizer(fleet):
    job = await fleet.start("train")
    await fleet.worker1.patch(job.job, {"metadata": {"finalizers": ["example.com/operator"]}})
    await fleet.reject(job)
    result = await fleet.run_mkgc("run", "--once", "--no-dry-run", timeout=30)
    assert (result.code, "1 still terminating" in result.stderr) == (0, True)
