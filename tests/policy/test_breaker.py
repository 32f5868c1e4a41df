"""Which orphans count for the circuit breaker, and which it holds."""

import pytest

from mkgc.sandbox import jobs
from tests.policy.in_memory_fleet import STUCK_AFTER, InMemoryFleet
from tests.policy.objects import (
    UNDECODABLE_STATUS,
    RunningJob,
    mark_kept,
    mark_queued,
    mark_terminating,
    with_new_uid,
)

HELD = "hold orphaned by breaker"


def build_orphans(count):
    runs = [RunningJob(f"job-{n}") for n in range(count)]
    return runs, InMemoryFleet(grace=0, max_orphans=2).put_mirrors(
        *(mirror for run in runs for mirror in run.mirrors)
    )


def test_breaker_counts_workloads_and_opens_past_its_limit():
    assert build_orphans(2)[1].summarize() == "delete orphaned"
    assert build_orphans(3)[1].summarize() == HELD


def test_first_orphan_is_not_deleted_before_the_others_are_counted():
    runs, fleet = build_orphans(3)
    assert {
        f.verdict.action for f in fleet.evaluator.evaluate_key(("default", runs[0].name), 0).findings
    } == {"wait"}


def test_held_orphans_stay_held_as_the_count_falls():
    runs, fleet = build_orphans(3)
    for finding in fleet.list_findings():
        if finding.workload_name != runs[0].name:
            fleet.add_tombstone(finding.mirror)
    assert fleet.summarize() == HELD


def test_breaker_is_per_worker():
    _, fleet = build_orphans(3)
    other = RunningJob("other")
    assert (
        fleet.put_mirrors(*other.mirrors, worker="worker2").summarize(mirrors=other.mirrors)
        == "delete orphaned"
    )


def test_deletions_that_were_observed_do_not_count():
    runs, fleet = build_orphans(4)
    fleet.put_workloads(
        *(run.workload for run in runs[:2]), *(mark_terminating(run.workload) for run in runs[2:])
    )
    fleet.delete_workloads(*(run.workload for run in runs[:2]))
    fleet.replace_workloads()
    assert fleet.summarize() == "delete orphaned"


def test_deletion_is_remembered_until_a_worker_returns_with_its_mirrors():
    run, fleet = RunningJob(), InMemoryFleet(grace=0)
    fleet.put_workloads(run.workload).delete_workloads(run.workload)
    assert fleet.put_mirrors(*run.mirrors).summarize() == "delete orphaned"


def test_workloads_that_vanish_between_lists_or_come_back_from_a_backup_count():
    runs, fleet = build_orphans(3)
    assert fleet.put_workloads(*(run.workload for run in runs)).summarize() == "keep live"
    fleet.replace_workloads()
    assert fleet.summarize() == HELD
    assert fleet.put_workloads(*(with_new_uid(run.queued) for run in runs)).summarize() == HELD


def test_breaker_closes_when_the_managers_watch_catches_up():
    runs, fleet = build_orphans(3)
    fleet.list_findings()
    assert fleet.put_workloads(*(run.workload for run in runs)).summarize() == "keep live"
    assert all(("default", run.name) not in fleet.evaluator.breakers["worker1"] for run in runs)


def test_orphan_that_a_live_read_contradicts_does_not_count():
    runs, fleet = build_orphans(3)
    evaluations = fleet.evaluate_all(0, live_workloads=[run.workload for run in runs])
    assert {f.verdict.action for evaluation in evaluations for f in evaluation.findings} == {"wait"}


def test_idle_orphans_do_not_count_but_are_held_while_running_ones_are():
    running, idle = RunningJob("running"), [mark_queued(RunningJob(f"idle-{n}").mirror) for n in range(3)]
    fleet = InMemoryFleet(grace=0).put_mirrors(*idle, *running.mirrors)
    assert fleet.summarize() == HELD
    assert fleet.delete_mirrors(*running.mirrors).summarize() == "delete orphaned"


def test_deletions_that_precede_the_removal_of_the_crd_are_forgotten():
    run = RunningJob()
    fleet = InMemoryFleet(grace=0).put_workloads(run.workload).put_mirrors(*run.mirrors)
    fleet.delete_workloads(run.workload).remove_workload_crd()
    assert fleet.summarize() == HELD


def test_deletion_is_no_evidence_against_a_later_workload_of_the_same_name():
    run = RunningJob(pods=jobs.build_pod_group("group"))
    fleet = InMemoryFleet(grace=0).put_workloads(run.workload).delete_workloads(run.workload)
    fleet.put_workloads(with_new_uid(run.workload)).put_mirrors(*run.mirrors)
    assert fleet.replace_workloads().summarize() == HELD


@pytest.mark.parametrize("guard", ["keep", "undecodable"])
def test_running_orphan_that_another_guard_holds_does_not_leave_the_others_waiting(guard):
    run, idle = RunningJob(), mark_queued(RunningJob("idle").mirror)
    fleet = InMemoryFleet(grace=0).put_mirrors(idle, run.job)
    if guard == "keep":
        fleet.put_mirrors(mark_kept(run.mirror))
    else:
        fleet.put_mirrors(run.mirror).put_workloads(run.workload | UNDECODABLE_STATUS)
    fleet.evaluate_all(0)
    assert fleet.summarize(STUCK_AFTER, [idle]) in ("delete orphaned", HELD)
