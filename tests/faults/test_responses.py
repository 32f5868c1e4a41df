"""Responses that are errors, are truncated, or never arrive."""

import asyncio
from itertools import pairwise

import pytest

from mkgc.sandbox.crds import KUEUE
from tests.faults.invariants import list_deletes
from tests.faults.steps import assert_collects_new_job, revert_rejection, wait_until_workers_synced
from tests.support.proxy import EXPIRED_EVENT
from tests.support.waiting import assert_remains, wait_until

HTML_PAGE = "<html><h1>Not Found</h1></html>"
INCONCLUSIVE_RESPONSES = {
    **{str(status): (status, None) for status in (401, 403, 409, 410, 429, 500, 502, 503, 504)},
    "unnamed": (404, None),
    "other-name": (404, {"kind": "Status", "details": {"group": KUEUE, "kind": "workloads", "name": "x"}}),
    "page": (404, HTML_PAGE),
    "portal": (200, HTML_PAGE),
    "empty": (200, {}),
    "false-success": (200, {"kind": "Status", "status": "Success"}),
    "redirect": (307, HTML_PAGE),
}


async def start_job_per_response(fleet, proxy, method):
    jobs = await asyncio.gather(*(fleet.start(f"job-{name}") for name in INCONCLUSIVE_RESPONSES))
    faults = [
        proxy.respond(status, body, {"Location": "/version"}, method=method, path=job.workload_name)
        for job, (status, body) in zip(jobs, INCONCLUSIVE_RESPONSES.values(), strict=True)
    ]
    return jobs, faults


async def test_delete_that_fails_is_recorded_once_and_retried_until_it_succeeds(fleet):
    proxy = await fleet.add_proxy("worker1")
    jobs, faults = await start_job_per_response(fleet, proxy, "DELETE")
    async with fleet.run_daemon() as daemon:
        await asyncio.gather(*map(fleet.reject, jobs))
        await asyncio.gather(*(fault.wait_for_hits(4) for fault in faults))
        # No job is deleted while its mirror Workload exists.
        assert list_deletes(fleet) == []
        assert sorted(r["workload"]["job"] for r in daemon.list_records("failed")) == sorted(
            j.name for j in jobs
        )
        assert await daemon.get_metric("mkgc_delete_failures_total", cluster="worker1", code="403") >= 3
        await proxy.restore()
        await daemon.wait_for_records("deleted", 2 * len(jobs))
    assert (len(daemon.list_records("intent")), daemon.list_records("absent")) == (2 * len(jobs), [])


async def test_only_a_not_found_that_names_the_workload_proves_an_orphan(fleet):
    proxy = await fleet.add_proxy("manager")
    jobs, faults = await start_job_per_response(fleet, proxy, "GET")
    async with fleet.run_daemon("--grace", "0") as daemon:
        await wait_until_workers_synced(daemon)
        await asyncio.gather(*map(fleet.delete, jobs))
        await asyncio.gather(*(fault.wait_for_hits(3) for fault in faults))
        assert daemon.list_records("intent") == []
        assert {record["workload"]["job"] for record in daemon.list_records("failed")} == {
            j.name for j in jobs
        }
        await proxy.restore()
        await daemon.wait_for_records("deleted", 2 * len(jobs), reason="orphaned")


async def test_retry_after_is_honoured_even_when_the_workload_changes(fleet):
    worker, manager = await fleet.add_proxy("worker1"), await fleet.add_proxy("manager")
    job, retry_after = await fleet.start("train"), {"Retry-After": "2"}
    manager.respond(429, None, retry_after, method="GET", path=job.workload_name, times=1)
    worker.respond(429, None, retry_after, method="DELETE", path=job.workload_name, times=1)
    worker.respond(429, None, retry_after, path="/jobs$", times=1)

    async def touch_workload():
        await fleet.reject(job, f"try {len(worker.requests)}")
        return await fleet.get_mirror_kinds(job)

    async with fleet.run_daemon():
        await wait_until(touch_workload, {}, timeout=30, step=0.2)
    for proxy, path in ((manager, job.workload_name), (worker, job.workload_name), (worker, "/jobs")):
        throttled, retry = [request for request in proxy.requests if request.path.endswith(path)][:2]
        assert throttled.status == 429
        assert retry.time - throttled.time > 1.95


async def test_delete_whose_response_is_lost_is_recorded_as_deleted_and_the_job_follows(fleet):
    proxy = await fleet.add_proxy("worker1")
    job = await fleet.start("train")
    proxy.drop_response(method="DELETE", path="/workloads/", times=1)
    proxy.drop_response(method="DELETE", path="/jobs/", times=1)
    async with fleet.run_daemon() as daemon:
        await fleet.reject(job)
        deleted = await daemon.wait_for_records("deleted", 2)
        assert await daemon.get_metric("mkgc_deletions_total") == 2
    assert [record["object"]["kind"] for record in deleted] == ["Workload", "Job"]
    assert all("the response was lost" in record["error"] for record in deleted)


async def test_delete_on_a_broken_connection_is_not_sent_again_without_a_new_verdict(fleet):
    proxy = await fleet.add_proxy("worker1")
    job = await fleet.start("live-again")
    async with fleet.run_daemon() as daemon:
        held = proxy.hold(method="DELETE", times=1)
        await fleet.reject(job)
        await held.wait_for_hits()
        await revert_rejection(fleet, job)
        await daemon.wait_for_records("intent", 2)
        await wait_until(lambda: daemon.get_metric("mkgc_garbage"), None)
        proxy.disconnect()
        await daemon.wait_for_records("spared", 2)
    assert [request.method for request in proxy.requests].count("DELETE") == 1


async def test_recreated_mirror_survives_the_delete_of_its_predecessor(fleet):
    proxy = await fleet.add_proxy("worker1")
    job = await fleet.submit("train", workers=["worker1"])
    async with fleet.run_daemon() as daemon:
        with proxy.hold(method="DELETE") as held:
            await fleet.reject(job)
            await held.wait_for_hits()
            await fleet.worker1.delete(job.workload)
            await revert_rejection(fleet, job)
            await fleet.dispatch(job, ["worker1"])
        await daemon.wait_for_records("absent")
    assert [delete.code for delete in list_deletes(fleet)] == [409]
    assert await fleet.get_mirror_kinds(job) == {"worker1": ["Workload"]}


@pytest.mark.parametrize("status", [None, 410], ids=["reset", "expired"])
async def test_list_that_fails_between_pages_causes_no_orphans(fleet, status):
    proxy = await fleet.add_proxy("manager")
    job = await fleet.start("train")
    await fleet.reject(job)
    truncation = proxy.truncate_lists(status, path="/workloads$")
    async with fleet.run_daemon("--grace", "0", ready=False) as daemon:
        await truncation.wait_for_hits(5, timeout=30)
        assert not await daemon.is_ready()
        assert await daemon.get_metric("mkgc_garbage") is None
        truncation.clear()
        await fleet.wait_until_collected(job)


async def test_job_waits_for_a_mirror_workload_that_the_watch_has_not_delivered(fleet):
    proxy = await fleet.add_proxy("worker1")
    lagging = proxy.hold(path="/workloads$", when=lambda request: request.watch)
    async with fleet.run_daemon() as daemon:
        await lagging.wait_for_hits()
        job = await fleet.start("train")
        await fleet.reject(job)
        await daemon.wait_for_records("intent")
        await assert_remains(
            lambda: fleet.get_mirror_kinds(job), {"worker1": ["Workload", "Job"]}, seconds=0.5
        )
        with proxy.respond(503, method="GET", path=job.workload_name):
            await daemon.wait_for_records("failed")
        assert not list_deletes(fleet)
        lagging.clear()
        await fleet.wait_until_collected(job)
    assert [delete.name for delete in list_deletes(fleet)] == [job.workload_name, "train"]


async def test_expired_watch_causes_a_new_list_with_exponential_back_off(fleet):
    proxy = await fleet.add_proxy("worker1")
    path = "/workloads$"
    expired = proxy.respond(200, f"{EXPIRED_EVENT}\n", path=path, when=lambda request: request.watch, times=4)
    async with fleet.run_daemon() as daemon:
        await expired.wait_for_hits(4)
        await assert_collects_new_job(fleet, "train")
        await assert_remains(lambda: daemon.list_records("worker_down"), [], seconds=0.2)
    requests = [request for request in proxy.requests if request.path.endswith("/workloads")]
    assert [request.watch for request in requests[:8]] == [False, True] * 4
    delays = [later.time - earlier.time for earlier, later in pairwise(expired.hits)]
    assert all(delay >= minimum for delay, minimum in zip(delays, (0.05, 0.1, 0.2), strict=True))
