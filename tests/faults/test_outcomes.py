"""Every write has an intent before it and a true outcome after it, even if its response is lost."""

import os
import time
from datetime import datetime

from mkgc.sandbox import jobs
from tests.faults.steps import revert_rejection, wait_until_workers_synced
from tests.support.scenarios import (
    build_finalizer_patch,
    get_active_count,
    list_quota_patches,
    reject_and_reset,
)
from tests.support.waiting import wait_until

QUOTA_EVENTS = ("quota_intent", "quota_released", "quota_unchanged", "quota_failed")


def list_quota_events(daemon):
    return [record["event"] for record in daemon.list_records() if record["event"] in QUOTA_EVENTS]


async def start_stranded_job(fleet):
    job = await fleet.start("train")
    await reject_and_reset(fleet, job)
    return job


async def test_quota_patch_whose_response_is_lost_is_recorded_as_released(fleet):
    proxy = await fleet.add_proxy("manager")
    job = await start_stranded_job(fleet)
    proxy.drop_response(method="PATCH", times=1)
    async with fleet.run_daemon() as daemon:
        [released] = await daemon.wait_for_records("quota_released")
    assert list_quota_events(daemon) == ["quota_intent", "quota_released"]
    [intent], [patch] = daemon.list_records("quota_intent"), list_quota_patches(fleet)
    assert datetime.fromisoformat(intent["time"]) <= patch.time
    assert intent["object"]["uid"] == job.workload["metadata"]["uid"]
    assert released["error"]


async def test_quota_patch_in_flight_at_shutdown_has_an_intent_and_an_outcome(fleet):
    proxy = await fleet.add_proxy("manager")
    job = await start_stranded_job(fleet)
    proxy.hold_response(method="PATCH")
    async with fleet.run_daemon() as daemon:
        await wait_until(lambda: get_active_count(fleet, job), 0)
        assert list_quota_events(daemon) == ["quota_intent"]
    assert list_quota_events(daemon) in (["quota_intent", "quota_failed"], ["quota_intent", "quota_released"])


async def test_quota_patch_that_loses_to_a_reactivation_is_recorded_as_unchanged(fleet):
    proxy = await fleet.add_proxy("manager")
    job = await start_stranded_job(fleet)
    patch = proxy.hold(method="PATCH")
    async with fleet.run_daemon() as daemon:
        await patch.wait_for_hits()
        await fleet.reactivate(job)
        await fleet.manager.patch(job.job, jobs.build_suspend_patch(job.kind, False))
        patch.clear()
        await daemon.wait_for_records("quota_unchanged")
    assert list_quota_events(daemon) == ["quota_intent", "quota_unchanged"]
    assert await get_active_count(fleet, job) == 1


async def test_delete_whose_response_is_lost_before_a_reactivation_is_not_recorded_as_spared(fleet):
    proxy = await fleet.add_proxy("worker1")
    job = await fleet.submit("train", workers=["worker1"])
    await fleet.worker1.patch(job.workload, build_finalizer_patch("example.com/slow"))

    async def is_terminating():
        return "deletionTimestamp" in (await fleet.worker1.read(job.workload))["metadata"]

    async with fleet.run_daemon() as daemon:
        await wait_until_workers_synced(daemon)
        proxy.hold_response(method="DELETE", times=1)
        with proxy.hold_events():
            await fleet.reject(job)
            await wait_until(is_terminating)
            await revert_rejection(fleet, job)
            await wait_until(lambda: daemon.get_metric("mkgc_garbage"), None)
            proxy.disconnect()
        await wait_until(lambda: daemon.list_records("terminating") + daemon.list_records("spared"))
        assert daemon.list_records("spared") == []
        await fleet.worker1.patch(job.workload, build_finalizer_patch())
        await daemon.wait_for_records("deleted")
    assert daemon.list_records("spared") == []


async def test_delete_in_flight_at_shutdown_gets_an_outcome(fleet):
    proxy = await fleet.add_proxy("worker1")
    await fleet.reject(await fleet.start("train"))
    delete = proxy.hold(method="DELETE")
    async with fleet.run_daemon() as daemon:
        await delete.wait_for_hits()
    events = [
        [r["event"] for r in daemon.list_records(object=i["object"])] for i in daemon.list_records("intent")
    ]
    # The Workload's DELETE may have taken effect. The job's was never sent.
    assert events == [["intent", "failed"], ["intent", "spared"]]
    assert daemon.list_records()[-1]["event"] == "stopped"


async def test_refusal_is_not_the_last_record_of_a_retry_that_is_in_flight_at_shutdown(fleet):
    proxy = await fleet.add_proxy("worker1")
    job = await fleet.submit("train", workers=["worker1"])
    await fleet.reject(job)
    proxy.respond(403, method="DELETE", times=1)
    proxy.hold_response(method="DELETE")
    async with fleet.run_daemon() as daemon:
        await fleet.wait_until_collected(job)
    last = daemon.list_records(cluster="worker1")[-1]
    assert "403" not in (last["error"] or "")


async def test_only_a_daemon_applies_retention(fleet):
    log_directory = fleet.directory / "shared/audit"
    await fleet.run_mkgc("run", "--once", "--audit-log", log_directory)
    [old_file] = log_directory.glob("*.jsonl")
    os.utime(old_file, (time.time() - 500 * 86400,) * 2)
    for mode in ("--dry-run", "--no-dry-run"):
        result = await fleet.run_mkgc("run", "--once", mode, "--audit-log", log_directory)
        assert (result.code, result.list_records("log_removed"), old_file.exists()) == (0, [], True)
    async with fleet.run_daemon(audit_log=log_directory):
        await wait_until(old_file.exists, False)
