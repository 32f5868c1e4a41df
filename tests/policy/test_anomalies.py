"""Which states are anomalies once they have lasted for --stuck-after."""

import pytest

from mkgc.sandbox import workloads as wl
from tests.policy.in_memory_fleet import STUCK_AFTER, InMemoryFleet
from tests.policy.objects import (
    ELASTIC,
    KUEUE,
    RunningJob,
    mark_inactive,
    mark_kept,
    mark_queued,
)

RUN = RunningJob()
WORKLOAD, MIRRORS = RUN.workload, RUN.mirrors
ON_WORKER2 = wl.admit_workload(WORKLOAD, "worker2")
RESET = wl.reset_rejected_check(wl.reject_check(WORKLOAD))

TABLE = {
    "running": (WORKLOAD, MIRRORS, []),
    "queued on the worker": (wl.reserve_quota(RUN.queued), [mark_queued(RUN.mirror)], []),
    "queued on the manager": (RUN.queued, [], []),
    "finished": (wl.finish_workload(WORKLOAD), [], []),
    "evicted while its job runs": (wl.evict_workload(WORKLOAD), MIRRORS, ["eviction_stalled"]),
    "waiting for an inactive mirror": (RESET, [mark_inactive(RUN.mirror), RUN.job], ["eviction_stalled"]),
    "waiting for a result": (RESET, [wl.finish_workload(RUN.mirror), RUN.job], ["eviction_stalled"]),
    "rejected, and Kueue does not react": (wl.reject_check(WORKLOAD), [], ["eviction_stalled"]),
    "evicted, of a kind with no patch": (
        wl.evict_workload(RunningJob(kind="StatefulSet").workload),
        [],
        ["eviction_stalled"],
    ),
    "evicted on the worker": (WORKLOAD, [wl.evict_workload(RUN.mirror), RUN.job], ["eviction_stalled"]),
    "evicted, with mirrors that are due": (RESET, MIRRORS, []),
    "evicted, with mirrors that are held": (mark_kept(RESET), MIRRORS, []),
    "evicted, and not MultiKueue's": (wl.evict_workload(wl.reserve_quota(RUN.queued, ["budget"])), [], []),
    "running on another worker": (ON_WORKER2, MIRRORS, ["cluster_mismatch"]),
    "admitted with no mirror": (WORKLOAD, [], ["cluster_mismatch"]),
    "admitted on an unknown worker": (wl.admit_workload(WORKLOAD, "worker3"), [], ["worker_unregistered"]),
}


def list_anomaly_types(fleet, now):
    return [anomaly.type for evaluation in fleet.evaluate_all(now) for anomaly in evaluation.anomalies]


@pytest.mark.parametrize(("workload", "mirrors", "expected"), TABLE.values(), ids=TABLE)
def test_anomaly_is_as_in_the_table_after_the_timeout_and_not_before(workload, mirrors, expected):
    fleet = InMemoryFleet().put_mirrors(*mirrors).put_workloads(workload)
    assert list_anomaly_types(fleet, 0) == list_anomaly_types(fleet, STUCK_AFTER - 1) == []
    assert list_anomaly_types(fleet, STUCK_AFTER) == expected


@pytest.mark.parametrize("stays_watched", [True, False])
def test_running_job_becomes_an_anomaly_when_its_worker_is_unregistered(stays_watched):
    fleet = InMemoryFleet(stuck_after=0).put_workloads(WORKLOAD).put_mirrors(*MIRRORS)
    assert list_anomaly_types(fleet, 0) == []
    fleet.unregister("worker1", stays_watched=stays_watched)
    assert list_anomaly_types(fleet, 1) == ["worker_unregistered"]


def test_unreachable_worker_is_no_cluster_mismatch():
    fleet = InMemoryFleet(stuck_after=0).put_workloads(WORKLOAD)
    fleet.disconnect("worker1")
    assert list_anomaly_types(fleet, 0) == []


def test_timeout_restarts_after_the_state_was_consistent():
    fleet = InMemoryFleet().put_mirrors(*MIRRORS)
    for now, workload in enumerate((ON_WORKER2, WORKLOAD, ON_WORKER2)):
        list_anomaly_types(fleet.put_workloads(workload), now)
    assert list_anomaly_types(fleet, STUCK_AFTER + 1) == []
    assert list_anomaly_types(fleet, STUCK_AFTER + 2) == ["cluster_mismatch"]


def test_elastic_job_that_runs_only_for_a_replacement_that_stays_queued_is_not_silent():
    run = RunningJob(annotations=ELASTIC)
    replacement = run.build_sibling(**{f"{KUEUE}/workload-slice-replacement-for": f"default/{run.name}"})
    fleet = InMemoryFleet().put_workloads(run.workload, replacement).put_mirrors(*run.mirrors)
    fleet.put_workloads(wl.release_quota(wl.deactivate_workload(run.workload))).evaluate_all(0)
    assert list_anomaly_types(fleet, STUCK_AFTER) or fleet.summarize(STUCK_AFTER) != "keep live"
