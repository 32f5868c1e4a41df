"""A live read, the cache and a request's result, when they disagree."""

import pytest

from mkgc.sandbox import workloads as wl
from tests.policy.in_memory_fleet import InMemoryFleet
from tests.policy.objects import (
    ELASTIC,
    UNDECODABLE_STATUS,
    RunningJob,
    mark_terminating,
)


def test_live_read_spares_what_was_reactivated_since_the_cache_saw_it():
    run = RunningJob()
    reset = wl.reset_rejected_check(wl.reject_check(run.workload))
    fleet = InMemoryFleet().put_workloads(reset).put_mirrors(*run.mirrors)
    assert fleet.summarize() == fleet.summarize_confirmed(reset) == "delete rejected"
    assert fleet.summarize_confirmed(wl.reactivate_workload(reset)) == "keep live"


def test_live_read_that_the_watch_has_overtaken_deletes_nothing():
    run = RunningJob()
    fleet = InMemoryFleet().put_workloads(run.workload).put_mirrors(*run.mirrors)
    assert fleet.summarize_confirmed(wl.reject_check(run.workload)) == "keep live"


def test_live_read_spares_a_shared_job_for_a_sibling_that_the_cache_lacks():
    run = RunningJob(annotations=ELASTIC)
    rejected = wl.reject_check(run.workload)
    fleet = InMemoryFleet().put_workloads(rejected).put_mirrors(*run.mirrors)
    assert fleet.summarize_confirmed(rejected, wl.reserve_quota(run.build_sibling())) == "keep live"


def test_unrelated_workloads_in_the_namespaces_list_do_not_hold_a_shared_job():
    run = RunningJob(annotations=ELASTIC)
    fleet = InMemoryFleet(grace=0, max_orphans=1).put_mirrors(*run.mirrors)
    undecodable = RunningJob("other").workload | UNDECODABLE_STATUS
    assert fleet.summarize_confirmed(undecodable, RunningJob().workload) == "delete orphaned"


def test_late_event_does_not_restore_a_mirror_that_has_a_tombstone():
    run = RunningJob()
    fleet = InMemoryFleet().put_mirrors(run.job)
    fleet.add_tombstone(fleet.list_findings()[0].mirror)
    assert fleet.put_mirrors(mark_terminating(run.job)).list_findings() == []


@pytest.mark.parametrize(
    ("requested_at", "expected_count"), [(9, 0), (11, 1)], ids=["stale", "restored worker"]
)
def test_list_restores_a_deleted_mirror_only_if_it_was_requested_after_the_deletion(
    requested_at, expected_count
):
    run = RunningJob()
    fleet = InMemoryFleet().put_mirrors(run.job)
    fleet.add_tombstone(fleet.list_findings()[0].mirror, now=10)
    fleet.replace_mirrors("worker1", "Job", [run.job], requested_at)
    assert len(fleet.list_findings(12)) == expected_count
