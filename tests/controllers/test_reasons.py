"""Each reason and each guard, from the manager's state to the deletion."""

import time

from mkgc.sandbox import workloads
from mkgc.sandbox.fake_kueue import FakeKueue
from tests.support.scenarios import KEEP_PATCH, RUNNING, index_by_job
from tests.support.waiting import assert_remains, wait_until

REMOVE_KEEP_PATCH = {"metadata": {"annotations": {"mkgc/keep": None}}}


def index_reasons(records):
    return index_by_job(records, "reason")


async def test_other_garbage_is_deleted_after_the_grace_period(fleet):
    names = ("deleted", "job-only", "finished", "paused", "preempted", "restored")
    jobs = {name: await fleet.start(name) for name in names}
    # Only "restored" is an unobserved orphan.
    async with fleet.run_daemon("--grace", "3s", "--max-orphans", "1") as daemon:
        start_time = time.time()
        await fleet.delete(jobs["deleted"])
        await fleet.delete(jobs["job-only"])
        await fleet.worker1.delete(jobs["job-only"].workload)
        await fleet.finish(jobs["finished"])
        await fleet.deactivate(jobs["paused"])
        await fleet.evict(jobs["preempted"])
        await fleet.release_quota(jobs["preempted"])
        await fleet.change(jobs["restored"], lambda workload: workload | {"status": {}})
        deleted = await daemon.wait_for_records("deleted", 11)
        events = await wait_until(
            lambda: fleet.manager.list_objects("Event", "default"),
        )
    assert min(write.time.timestamp() for write in fleet.list_writes()) >= start_time + 3
    assert index_reasons(deleted) == {
        "deleted": "orphaned",
        "job-only": "orphaned",
        "finished": "finished",
        "paused": "withdrawn",
        "preempted": "withdrawn",
        "restored": "orphaned",
    }
    assert {(e["involvedObject"]["kind"], e["involvedObject"]["name"]) for e in events} == {
        ("MultiKueueCluster", "worker1")
    }


async def test_nothing_is_written_while_kueue_cleans_up_in_time(fleet):
    job = await fleet.start("train")
    async with fleet.run_daemon("--grace", "3s") as daemon:
        await fleet.finish(job)
        await wait_until(lambda: daemon.get_metric("mkgc_garbage", reason="finished", action="wait"), 2)
        await fleet.worker1.delete(job.job)
        await fleet.worker1.delete(job.workload)
        await assert_remains(fleet.list_writes, [], seconds=3.5)
    assert [record["event"] for record in daemon.list_records()] == ["started", "stopped"]


async def test_mirrors_that_kueue_still_needs_wait_until_it_frees_the_quota(fleet):
    syncing, succeeded = await fleet.submit("syncing", workers=[]), await fleet.start("done")
    await fleet.worker1.patch_status(succeeded.workload, workloads.finish_workload({})["status"])
    for job in (syncing, succeeded):
        await fleet.reject(job)
        await fleet.reset(job)
    await fleet.dispatch(syncing, ["worker1"])
    async with fleet.run_daemon("--grace", "0") as daemon:
        await wait_until(lambda: daemon.get_metric("mkgc_garbage", action="wait"), 3)
        await assert_remains(lambda: fleet.list_writes("worker1"), [])
        for job in (syncing, succeeded):
            await fleet.release_quota(job)
            await fleet.wait_until_collected(job)


async def test_duplicate_is_reported_once_and_never_deleted(fleet):
    job = await fleet.submit("twice")
    await fleet.run(job, "worker1", alone=False)
    await fleet.run(job, "worker2", alone=False)
    # One cluster under two names is no duplicate.
    await fleet.start("once")
    await fleet.register("alias", fleet.get_cluster("worker1").build_kubeconfig())
    async with fleet.run_daemon("--grace", "0.5s", "--no-events") as daemon:
        await daemon.wait_for_records("held", 6)
        await assert_remains(lambda: len(daemon.list_records("held")), 6)
    assert index_reasons(daemon.list_records("held")) == {"twice": "duplicate"}
    assert fleet.list_writes() == []


async def test_keep_holds_until_it_is_removed_but_has_no_effect_on_a_job(fleet):
    owner, mirror, tenant = [await fleet.start(name) for name in ("owner", "mirror", "tenant")]
    paused = await fleet.start("paused", "worker2")
    registration = {"kind": "MultiKueueCluster", "metadata": {"name": "worker2"}}
    annotated = [
        (fleet.manager, owner.workload),
        (fleet.worker1, mirror.workload),
        (fleet.manager, registration),
    ]
    for client, obj in [*annotated, (fleet.worker1, tenant.job)]:
        await client.patch(obj, KEEP_PATCH)
    async with fleet.run_daemon() as daemon:
        for job in (owner, mirror, tenant, paused):
            await fleet.reject(job)
        await fleet.wait_until_collected(tenant)
        held = await daemon.wait_for_records("held", 6)
        assert all("mkgc/keep" in record["evidence"] for record in held)
        assert set(index_reasons(daemon.list_records("intent"))) == {"tenant"}
        for client, obj in annotated:
            await client.patch(obj, REMOVE_KEEP_PATCH)
        for job in (owner, mirror, paused):
            await fleet.wait_until_collected(job)
    assert len(daemon.list_records("held")) == 6
    assert await fleet.list_events("MirrorHeld") == []


async def test_namespaces_and_reasons_limit_what_is_deleted(fleet):
    excluded, unwatched = f"{fleet.namespace}-excluded", f"{fleet.namespace}-unwatched"
    for namespace in (excluded, unwatched):
        await fleet.create_namespace(namespace)
    rejected, finished = await fleet.start("rejected"), await fleet.start("finished")
    others = [await fleet.start("retained", namespace=namespace) for namespace in (excluded, unwatched)]
    await fleet.finish(finished)
    for job in (rejected, *others):
        await fleet.reject(job)
    flags = ["-n", fleet.namespace, "-n", excluded, "--exclude-namespace", excluded, "--reasons", "rejected"]
    async with fleet.run_daemon(*flags, "--grace", "0") as daemon:
        await fleet.wait_until_collected(rejected)
        held = await daemon.wait_for_records("held", 4)
    assert {(r["object"]["namespace"], r["reason"]) for r in held} == {
        (fleet.namespace, "finished"),
        (excluded, "rejected"),
    }
    for job in (finished, *others):
        assert await fleet.get_mirror_kinds(job) == RUNNING


async def test_unknown_origin_is_refused_until_it_is_given(fleet):
    job = await fleet.start("train")
    await fleet.reject(job)
    await fleet.manager.purge("ConfigMap", fleet.kueue_namespace)
    async with fleet.run_daemon(ready=False) as daemon:
        assert await daemon.wait() == 2
    assert "origin is unknown" in daemon.stderr
    assert "--origin" in daemon.stderr
    assert fleet.list_writes() == []
    async with fleet.run_daemon("--origin", fleet.origin):
        await fleet.wait_until_collected(job)


async def test_two_managers_that_share_a_worker_ignore_each_others_mirrors(fleet):
    # worker2 manages worker1 too, under another origin.
    other = FakeKueue(
        fleet.sandbox, fleet.worker2, [fleet.worker1], origin="other", namespace=fleet.namespace
    )
    await other.configure()
    await other.unregister("worker2")
    await fleet.unregister("worker2")
    ours = [await fleet.start(f"ours-{n}", workers=["worker1"]) for n in range(2)]
    theirs = [await other.start(f"theirs-{n}") for n in range(2)]
    async with (
        fleet.run_daemon("--grace", "0") as first,
        fleet.run_daemon("--grace", "0", "--context", "worker2") as second,
    ):
        await fleet.reject(ours[0])
        await other.reject(theirs[0])
        await first.wait_for_records("deleted", 2)
        await second.wait_for_records("deleted", 2)
        await assert_remains(lambda: fleet.worker1.list_names("Job", fleet.namespace), ["ours-1", "theirs-1"])
    assert index_reasons(first.list_records("intent")) == {"ours-0": "rejected"}
    assert index_reasons(second.list_records("intent")) == {"theirs-0": "rejected"}


async def test_job_resubmitted_under_its_name_is_distinguished_from_the_old_one(fleet):
    old = await fleet.start("train")
    async with fleet.run_daemon("--grace", "1s") as daemon:
        await fleet.delete(old)
        new = await fleet.start("train", "worker2")
        await daemon.wait_for_records("deleted", 2)
        await assert_remains(lambda: fleet.get_mirror_kinds(new), {"worker2": ["Workload", "Job"]})
    assert {record["workload"]["name"] for record in daemon.list_records("intent")} == {old.workload_name}
