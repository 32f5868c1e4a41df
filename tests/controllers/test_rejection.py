"""A rejection deletes the job's mirrors on every worker, and nothing else."""

import json
import signal

from mkgc.audit.record import compute_digest
from mkgc.sandbox import jobs, workloads
from tests.support.scenarios import list_worker_writes
from tests.support.waiting import assert_remains, wait_until


def list_object_events(daemon, **fields):
    return [(r["event"], r["object"]["kind"]) for r in daemon.list_records(**fields) if r["object"]]


async def test_queued_mirrors_are_deleted_from_every_worker(fleet):
    job = await fleet.submit("train")
    async with fleet.run_daemon() as daemon:
        await fleet.reject(job)
        await fleet.wait_until_collected(job)
        deleted = await daemon.wait_for_records("deleted", 2)
    assert {(r["cluster"], r["object"]["kind"], r["admitted"]) for r in deleted} == {
        ("worker1", "Workload", False),
        ("worker2", "Workload", False),
    }


async def test_running_job_and_its_pods_are_deleted_after_its_workload(fleet):
    job = await fleet.start("train", "worker2", pods=2, requests={"cpu": "4", "nvidia.com/gpu": "2"})
    await wait_until(lambda: fleet.count_pods(job), {"worker2": 2}, timeout=60)
    uids = [(await fleet.worker2.read(obj))["metadata"]["uid"] for obj in (job.workload, job.job)]
    async with fleet.run_daemon() as daemon:
        await fleet.reject(job, "over budget")
        await fleet.wait_until_collected(job)
        await wait_until(lambda: fleet.count_pods(job), {}, timeout=60)
        [event] = await fleet.wait_for_events("MirrorDeleted")
        await fleet.wait_for_events("MultiKueueRejected")

    deletes = fleet.list_writes("worker2")
    assert [(w.verb, w.resource) for w in deletes] == [("delete", "workloads"), ("delete", "jobs")]
    assert [w.body["preconditions"]["uid"] for w in deletes] == uids
    assert "resourceVersion" in deletes[0].body["preconditions"]
    assert {w.body["propagationPolicy"] for w in deletes} == {"Background"}
    [read] = [r for r in fleet.list_requests("manager") if (r.verb, r.name) == ("get", job.workload_name)]
    assert read.time < deletes[0].time
    assert [(w.verb, w.resource) for w in fleet.list_writes("manager")] == [("create", "events")] * 2
    assert not fleet.list_writes("worker1")

    assert list_object_events(daemon) == [
        ("rejection", "Workload"),
        ("intent", "Workload"),
        ("intent", "Job"),
        ("deleted", "Workload"),
        ("deleted", "Job"),
    ]
    assert daemon.list_records("rejection")[0]["message"] == "over budget"
    record = daemon.list_records("deleted")[1]
    assert record["evidence"] == "check dispatch was Rejected: over budget"
    assert record["object"] == {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "namespace": fleet.namespace,
        "name": "train",
        "uid": uids[1],
    }
    assert record["workload"] == {
        "name": job.workload_name,
        "uid": job.workload["metadata"]["uid"],
        "localQueue": "team",
        "clusterQueue": "main",
        "job": "train",
    }
    assert (record["reason"], record["admitted"], record["attempt"]) == ("rejected", True, 1)
    assert record["requests"] == {"cpu": "8", "nvidia.com/gpu": "4"}
    assert record["garbageSince"] <= record["time"]

    assert (event["reason"], event["type"]) == ("MirrorDeleted", "Normal")
    assert event["involvedObject"]["uid"] == job.workload["metadata"]["uid"]
    assert f"Job {fleet.namespace}/train on worker2" in event["message"]


async def test_rejection_that_was_reset_before_the_start_is_collected(fleet):
    job = await fleet.start("train")
    await fleet.reject(job, "over budget")
    await fleet.reset(job)
    async with fleet.run_daemon() as daemon:
        await fleet.wait_until_collected(job)
        deleted = await daemon.wait_for_records("deleted", 2)
    assert {record["reason"] for record in deleted} == {"rejected"}
    assert [record["message"] for record in daemon.list_records("rejection")] == ["over budget"]


async def test_unrelated_objects_are_untouched(fleet):
    live = await fleet.start("live")
    reactivated = await fleet.submit("reactivated")
    for step in (fleet.reject, fleet.reset, fleet.release_quota, fleet.reactivate):
        await step(reactivated)
    await fleet.add_check("multikueue")
    other_check = await fleet.start("other-check", checks=(workloads.CHECK, "multikueue"))
    await fleet.reject(other_check, check="multikueue")
    rejected = await fleet.start("rejected", workers=["worker1"])
    # Another manager's mirror, and a worker's own job, with the rejected job's names.
    await fleet.worker2.create(workloads.build_mirror_workload(rejected.workload, "another"))
    local_job = jobs.build_mirror_job(rejected.job, rejected.workload_name, "")
    del local_job["metadata"]["labels"][jobs.ORIGIN]
    await fleet.worker2.create(local_job)

    async with fleet.run_daemon("--grace", "0") as daemon:
        await fleet.reject(rejected)
        await daemon.wait_for_records("deleted", 2)
        await assert_remains(lambda: len(daemon.list_records("intent")), 2)
    assert {(w.name, w.verb) for w in fleet.list_writes("worker1")} == {
        (rejected.workload_name, "delete"),
        ("rejected", "delete"),
    }
    assert not fleet.list_writes("worker2")
    for job in (live, reactivated, other_check):
        assert "Workload" in (await fleet.get_mirror_kinds(job))["worker1"]


async def test_default_is_a_dry_run_that_writes_nothing(fleet):
    job = await fleet.start("train")
    async with fleet.run_daemon("--leader-elect", "--grace", "0", dry_run=True) as daemon:
        await fleet.reject(job)
        await daemon.wait_for_records("would_delete", 2)
        await fleet.reset(job)
        await assert_remains(lambda: len(daemon.list_records("would_delete")), 2)
    assert fleet.list_writes() == []
    assert not daemon.list_records("intent")
    assert await fleet.get_mirror_kinds(job) == {"worker1": ["Workload", "Job"]}


async def test_live_read_spares_what_the_cache_still_shows_as_rejected(fleet):
    proxy = await fleet.add_proxy("manager")
    job = await fleet.start("train")
    async with fleet.run_daemon() as daemon:
        with proxy.hold(method="GET", path=job.workload_name) as read:
            await fleet.reject(job)
            await read.wait_for_hits()
            with proxy.hold_events():
                await fleet.change(job, lambda w: workloads.set_check_state(w, workloads.CHECK, "Ready"))
                read.clear()
                spared = await daemon.wait_for_records("spared", 2)
        await assert_remains(lambda: list_worker_writes(fleet), [])
    assert {record["reason"] for record in spared} == {"live"}


async def test_mirror_created_during_the_live_read_is_not_confirmed_by_it(fleet):
    proxy = await fleet.add_proxy("manager")
    job = await fleet.submit("train", workers=["worker1"])
    async with fleet.run_daemon() as daemon:
        with proxy.hold_response(method="GET", path=job.workload_name) as read:
            await fleet.reject(job)
            await read.wait_for_hits()
            with proxy.hold_events():
                await fleet.worker1.delete(job.workload)
                await fleet.change(job, lambda w: workloads.set_check_state(w, workloads.CHECK, "Pending"))
                await fleet.dispatch(job, ["worker1"])
                await fleet.run(job, "worker1")
                await wait_until(lambda: daemon.get_metric("mkgc_garbage"), 2)
                read.clear()
                await daemon.wait_for_records("spared", 2)
    assert list_worker_writes(fleet) == []


async def test_workers_are_watched_and_dropped_as_their_registration_changes(fleet):
    await fleet.unregister("worker2")
    await fleet.use_workers(["worker1"])
    job, remaining = await fleet.submit("train"), await fleet.submit("remaining")
    await fleet.reject(job)
    async with fleet.run_daemon() as daemon:
        await wait_until(lambda: fleet.get_mirror_kinds(job), {"worker2": ["Workload"]})
        # No MultiKueueConfig lists worker2.
        await fleet.register("worker2", fleet.get_cluster("worker2").build_kubeconfig())
        await fleet.wait_until_collected(job)
        await fleet.unregister("worker2")
        [removed] = await daemon.wait_for_records("worker_removed")
        assert [s for s in await daemon.list_metric_samples() if s.labels.get("cluster") == "worker2"] == []
    assert (removed["cluster"], [m["name"] for m in removed["mirrors"]]) == (
        "worker2",
        [remaining.workload_name],
    )


async def test_kubeconfigs_directory_overrides_a_secret(fleet):
    await fleet.register("worker1", "not a kubeconfig")
    directory = fleet.write_yaml(
        "workers/worker1.yaml", fleet.get_cluster("worker1").build_kubeconfig()
    ).parent
    job = await fleet.start("train")
    await fleet.reject(job)
    async with fleet.run_daemon("--kubeconfigs", directory):
        await fleet.wait_until_collected(job)


async def test_records_are_chained_and_the_same_on_standard_output(fleet):
    job = await fleet.start("train")
    await fleet.reject(job)
    async with fleet.run_daemon(env={"MKGC_GRACE": "1m"}) as daemon:
        await daemon.wait_for_records("deleted", 2)
        assert await daemon.get("/healthz") == (200, "ok\n")
        assert await daemon.stop(signal.SIGINT) == 0
    lines, records = daemon.stdout.splitlines(), daemon.list_records()
    assert [json.loads(line) for line in lines] == records
    assert [r["seq"] for r in records] == list(range(1, len(records) + 1))
    assert [r["prev"] for r in records] == [None, *(compute_digest(line.encode()) for line in lines[:-1])]
    assert (records[0]["event"], records[0]["settings"]["grace"]) == ("started", 60)
    assert records[-1]["event"] == "stopped"
    assert all({"time", "level", "message"} <= json.loads(line).keys() for line in daemon.stderr.splitlines())
