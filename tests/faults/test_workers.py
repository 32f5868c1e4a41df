"""A worker that fails, recovers, flaps or is replaced by another cluster."""

import asyncio
import inspect
from itertools import pairwise

import pytest

from mkgc.controllers.worker_status import BURST
from mkgc.kube.connection import HEARTBEAT
from mkgc.sandbox.jobs import ORIGIN
from tests.faults.invariants import list_deletes
from tests.faults.steps import (
    assert_collects_new_job,
    assert_duration_below,
    build_workload_crd,
    wait_until_workers_synced,
)
from tests.support.proxy import Proxy
from tests.support.scenarios import KEEP_PATCH, LOAD_MARGIN, build_finalizer_patch
from tests.support.waiting import assert_remains, wait_until

RECOVERY_SECONDS = 3 + LOAD_MARGIN
"""Less than the request timeout, so a test fails if recovery waits for that."""


@pytest.mark.parametrize(
    ("fault", "outage_seconds"),
    [("refuse", 2), ("hold", 2), ("drop_traffic", 0), ("black_hole", 1), ("black_hole", 14)],
)
async def test_garbage_is_deleted_when_its_worker_recovers_and_the_other_is_unaffected(
    fleet, fault, outage_seconds
):
    proxy = await fleet.add_proxy("worker1")
    cached = [await fleet.submit(f"cached-{n}") for n in range(4)]
    async with fleet.run_daemon() as daemon:
        await wait_until_workers_synced(daemon)
        if inspect.iscoroutine(injection := getattr(proxy, fault)()):
            await injection
        # No watch reports this job. The others use every idle connection, and open more.
        jobs = [*cached, await fleet.submit("unobserved")]
        await asyncio.gather(*map(fleet.reject, jobs))
        await daemon.wait_for_records("deleted", len(jobs), cluster="worker2", timeout=RECOVERY_SECONDS)
        await asyncio.sleep(outage_seconds)
        with assert_duration_below(RECOVERY_SECONDS, f"the collection after {fault} for {outage_seconds} s"):
            await proxy.restore()
            for job in jobs:
                await fleet.wait_until_collected(job)
    assert {record["event"] for record in daemon.list_records(cluster="worker2")} == {"intent", "deleted"}


async def test_worker_is_probed_less_often_when_idle_and_dropped_traffic_is_still_detected(fleet):
    proxy = await fleet.add_proxy("worker1")

    def list_probe_times():
        return [request.time for request in proxy.requests if request.path == "/version"]

    def count_lists():
        return sum(request.path.endswith("/workloads") and not request.watch for request in proxy.requests)

    async with fleet.run_daemon():
        await wait_until(
            lambda: any(b - a > 2 * HEARTBEAT for a, b in pairwise(list_probe_times())), timeout=15
        )
        proxy.drop_traffic()
        await proxy.restore()
        await wait_until(count_lists, 2, timeout=15)


async def test_unreachable_worker_is_recorded_once_and_causes_no_request_to_the_manager(fleet):
    proxy = await fleet.add_proxy("worker1")
    job = await fleet.start("train")
    async with fleet.run_daemon() as daemon:
        await wait_until_workers_synced(daemon)
        proxy.refuse()
        await daemon.wait_for_records("worker_down")
        await fleet.reject(job)
        await daemon.wait_for_records("failed", 2)
        await assert_remains(daemon.is_ready, seconds=3)
        assert [r for r in fleet.list_requests("manager") if r.name == job.workload_name] == []
        assert await daemon.get_metric("mkgc_oldest_due_garbage_seconds", cluster="worker1") >= 3
        await proxy.restore()
        await daemon.wait_for_records("deleted", 2)
    events = [record["event"] for record in daemon.list_records(cluster="worker1")]
    assert events == ["worker_down", *["failed"] * 2, "worker_up", *["intent"] * 2, *["deleted"] * 2]
    assert proxy.url in daemon.list_records("worker_down")[0]["error"]


async def test_slow_worker_is_not_reported_as_down(fleet):
    proxy = await fleet.add_proxy("worker1")
    job = await fleet.start("train")
    async with fleet.run_daemon() as daemon:
        await wait_until_workers_synced(daemon)
        slow = proxy.delay(3)
        await fleet.reject(job)
        await assert_collects_new_job(fleet, "other-worker", "worker2")
        await fleet.wait_until_collected(job, timeout=30)
    assert not daemon.list_records("worker_down")
    # Only the search for ownerless pods has a fieldSelector. It follows the first list, and is no relist.
    lists = [request for request in slow.hits if "limit" in request.query]
    assert not [request for request in lists if "fieldSelector" not in request.query]


async def test_flapping_worker_does_not_flood_the_logs(fleet):
    proxy = await fleet.add_proxy("worker1")
    refused, held = await fleet.start("refused"), await fleet.start("live-kept")
    await fleet.manager.patch(held.workload, KEEP_PATCH)
    proxy.respond(403, method="DELETE")
    async with fleet.run_daemon() as daemon:
        await asyncio.gather(fleet.reject(refused), fleet.reject(held))
        await daemon.wait_for_records("failed")
        log_sizes = []
        for _ in range(BURST // 2 + 2):
            with proxy.respond(503):
                proxy.disconnect()
                await wait_until_workers_synced(daemon, "worker1", value=0)
            await wait_until_workers_synced(daemon, "worker1")
            log_sizes.append((len(daemon.list_records()), daemon.stderr.count("a worker is")))
    assert log_sizes[-1] == log_sizes[-2]
    assert len(daemon.list_records("worker_down") + daemon.list_records("worker_up")) == BURST
    assert (len(daemon.list_records("intent")), len(daemon.list_records("held"))) == (2, 2)
    assert daemon.stderr.count('"cannot list"') <= 4


async def test_deletion_restarts_on_a_worker_that_is_restored_from_a_backup(fleet):
    job, cluster = await fleet.submit("train", workers=["worker1"]), fleet.get_cluster("worker1")
    backup = await asyncio.to_thread(cluster.save)
    await fleet.worker1.patch(job.workload, build_finalizer_patch("example.com/slow"))
    async with fleet.run_daemon() as daemon:
        await fleet.reject(job)
        await daemon.wait_for_records("terminating")
        await asyncio.to_thread(cluster.restore, backup)
        await daemon.wait_for_records("deleted")
        await fleet.wait_until_collected(job)
    assert len(daemon.list_records("intent")) == 2


async def test_deletion_gets_its_outcome_when_the_worker_returns_with_another_api_version(fleet):
    proxy = await fleet.add_proxy("worker1")
    job = await fleet.submit("train", workers=["worker1"])
    async with fleet.run_daemon() as daemon:
        failing = proxy.respond(500, method="DELETE")
        await fleet.reject(job)
        await failing.wait_for_hits()
        await daemon.wait_for_records("failed")
        proxy.refuse()
        await fleet.worker1.delete(job.workload)
        try:
            await fleet.worker1.install([build_workload_crd("v1beta1")])
            await proxy.restore()
            await wait_until(lambda: daemon.list_records("absent") + daemon.list_records("deleted"))
        finally:
            await fleet.worker1.install([build_workload_crd()])


@pytest.mark.parametrize("changed", ["kubeconfig", "address"])
async def test_worker_that_is_pointed_at_another_cluster_is_evaluated_on_that_clusters_objects(
    fleet, changed
):
    await fleet.unregister("worker2")
    job, other = await fleet.start("train"), await fleet.start("other", "worker2")
    # The other cluster's own job, with the name of the mirror that mkgc is deleting.
    original = await fleet.worker1.read(job.workload)
    labels = {k: v for k, v in original["metadata"]["labels"].items() if k != ORIGIN}
    metadata = {"name": job.workload_name, "namespace": fleet.namespace, "labels": labels}
    await fleet.worker2.create({"kind": "Workload", "metadata": metadata, "spec": original["spec"]})
    async with Proxy(fleet.get_cluster("worker1")) as proxy:
        directory = fleet.write_yaml("workers/worker1", proxy.build_kubeconfig()).parent
        async with fleet.run_daemon("--kubeconfigs", directory) as daemon:
            with proxy.respond(500, None, {"Retry-After": "2"}, method="DELETE", path=job.workload_name):
                await asyncio.gather(fleet.reject(job), fleet.reject(other))
                # No DELETE is in flight during the Retry-After.
                await daemon.wait_for_records("failed")
                if changed == "kubeconfig":
                    fleet.write_yaml("workers/worker1", fleet.get_cluster("worker2").build_kubeconfig())
                else:
                    proxy.redirect_to(fleet.get_cluster("worker2"))
                await fleet.wait_until_collected(other)
            await wait_until(lambda: daemon.get_metric("mkgc_garbage"), None)
    assert await fleet.get_mirror_kinds(job) == {"worker1": ["Workload", "Job"], "worker2": ["Workload"]}
    assert {d.name for d in list_deletes(fleet) if d.code == 200} == {"other", other.workload_name}
    assert {record["workload"]["job"] for record in daemon.list_records("deleted")} == {"other"}
