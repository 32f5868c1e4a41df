"""Inconsistent states that mkgc reports after --stuck-after and never resolves by deleting."""

import pytest

from mkgc.sandbox import workloads
from tests.faults.steps import wait_until_workers_synced
from tests.support.scenarios import (
    RUNNING,
    delete_multikueue_cluster,
    list_quota_patches,
    list_worker_writes,
    update_mirror_status,
)
from tests.support.waiting import assert_remains, wait_until

NO_ANOMALIES = {"eviction_stalled": 0, "cluster_mismatch": 0, "worker_unregistered": 0}
FLAGS = ("--grace", "0.5s", "--stuck-after", "1s")


async def get_anomaly_counts(daemon):
    return {
        s.labels["type"]: s.value for s in await daemon.list_metric_samples() if s.name == "mkgc_anomalies"
    }


async def evict_on_manager(fleet, job):
    await fleet.evict(job)


async def evict_on_worker(fleet, job):
    await update_mirror_status(fleet.worker1, job, workloads.evict_workload)


async def name_other_worker(fleet, job):
    await fleet.manager.patch_status(job.workload, {"clusterName": "worker2"})


async def unregister_worker(fleet, _):
    await delete_multikueue_cluster(fleet, "worker1")


@pytest.mark.parametrize(
    ("transition", "expected_type"),
    [
        (evict_on_manager, "eviction_stalled"),
        (evict_on_worker, "eviction_stalled"),
        (name_other_worker, "cluster_mismatch"),
        (unregister_worker, "worker_unregistered"),
    ],
)
async def test_anomaly_gets_one_record_one_event_and_a_gauge(fleet, transition, expected_type):
    job = await fleet.start("train")
    await fleet.start("healthy", "worker2")
    async with fleet.run_daemon(*FLAGS) as daemon:
        await wait_until_workers_synced(daemon)
        assert await get_anomaly_counts(daemon) == NO_ANOMALIES
        await transition(fleet, job)
        await daemon.wait_for_records("anomaly")
        [event] = await fleet.wait_for_events("MultiKueueAnomaly")
        assert await get_anomaly_counts(daemon) == NO_ANOMALIES | {expected_type: 1}
        assert list_worker_writes(fleet) + list_quota_patches(fleet) == []
        assert await fleet.get_mirror_kinds(job) == RUNNING
        await fleet.worker1.delete(job.job)
        await fleet.worker1.delete(job.workload)
        await fleet.delete(job)
        await wait_until(lambda: get_anomaly_counts(daemon), NO_ANOMALIES)
    [record] = daemon.list_records("anomaly")
    assert (record["anomaly"], record["workload"]["name"]) == (expected_type, job.workload_name)
    assert record["command"].startswith(("kubectl ", "mkgc "))
    assert (event["type"], event["involvedObject"]["name"]) == ("Warning", job.workload_name)


async def test_worker_that_was_unregistered_before_the_start_is_reported(fleet):
    job = await fleet.start("train")
    await fleet.unregister("worker1")
    async with fleet.run_daemon(*FLAGS) as daemon:
        [record] = await daemon.wait_for_records("anomaly")
    assert (record["anomaly"], record["object"]["name"]) == ("worker_unregistered", job.workload_name)
    assert "worker1" in record["evidence"]


async def test_state_that_ends_before_the_timeout_is_no_anomaly(fleet):
    job = await fleet.start("train")
    async with fleet.run_daemon("--stuck-after", "3s") as daemon:
        await wait_until_workers_synced(daemon)
        await name_other_worker(fleet, job)
        await assert_remains(lambda: get_anomaly_counts(daemon), NO_ANOMALIES, seconds=0.5)
        await fleet.manager.patch_status(job.workload, {"clusterName": "worker1"})
        await assert_remains(lambda: get_anomaly_counts(daemon), NO_ANOMALIES, seconds=3)
    assert [record["event"] for record in daemon.list_records()] == ["started", "stopped"]
    assert fleet.list_writes() == []
