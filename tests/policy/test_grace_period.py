"""When a grace period starts, restarts and ends."""

import time

from mkgc.policy.rules import POD_GROUP_DELAY
from mkgc.sandbox import jobs
from mkgc.sandbox import workloads as wl
from tests.policy.in_memory_fleet import GRACE, InMemoryFleet, decode_workload
from tests.policy.objects import (
    WORKERS,
    RunningJob,
    mark_queued,
    with_metadata,
    with_new_uid,
)


def test_grace_period_counts_from_the_first_observation_regardless_of_timestamps():
    run = RunningJob()
    fleet = InMemoryFleet().put_workloads(wl.backdate_transitions(wl.finish_workload(run.workload), 3600))
    fleet.put_mirrors(
        *(with_metadata(mirror, creationTimestamp=wl.format_timestamp(7200)) for mirror in run.mirrors)
    )
    assert {finding.verdict.due_at for finding in fleet.list_findings(100)} == {100 + GRACE}
    assert fleet.summarize(100 + GRACE - 0.01) == "wait finished"
    assert fleet.summarize(100 + GRACE) == "delete finished"


def test_grace_period_continues_when_the_reason_changes():
    run = RunningJob()
    fleet = InMemoryFleet().put_workloads(wl.finish_workload(run.workload)).put_mirrors(*run.mirrors)
    fleet.list_findings(0)
    fleet.delete_workloads(run.workload)
    assert fleet.summarize(GRACE) == "delete orphaned"


def test_grace_period_restarts_after_the_workload_was_live():
    run = RunningJob()
    paused = wl.deactivate_workload(run.workload)
    fleet = InMemoryFleet().put_mirrors(*run.mirrors)
    for now, workload in enumerate((paused, run.workload, paused)):
        fleet.put_workloads(workload).list_findings(now)
    assert fleet.summarize(GRACE + 1) == "wait withdrawn"
    assert fleet.summarize(GRACE + 2) == "delete withdrawn"


def test_nothing_is_evaluated_during_a_manager_outage_and_the_grace_period_restarts():
    fleet = InMemoryFleet(max_orphans=1).put_mirrors(*RunningJob().mirrors)
    fleet.list_findings(0)
    fleet.disconnect(None)
    assert fleet.summarize(100) == fleet.summarize_confirmed(now=100) == ""
    fleet.connect(None)
    assert (fleet.summarize(200), fleet.summarize(200 + GRACE)) == ("wait orphaned", "delete orphaned")


def test_time_as_a_duplicate_does_not_count_towards_the_grace_period():
    run = RunningJob()
    fleet = (
        InMemoryFleet()
        .put_workloads(run.workload)
        .put_mirrors(run.job)
        .put_mirrors(with_new_uid(run.job), worker="worker2")
    )
    assert (fleet.summarize(0), fleet.summarize(100)) == ("keep live", "hold duplicate by duplicate")
    assert fleet.put_workloads(wl.finish_workload(run.workload)).summarize(100) == "wait finished"


def test_job_on_an_unreachable_worker_makes_no_duplicate():
    run = RunningJob()
    fleet = (
        InMemoryFleet()
        .put_workloads(run.workload)
        .put_mirrors(run.job)
        .put_mirrors(with_new_uid(run.job), worker="worker2")
    )
    fleet.disconnect("worker2")
    assert fleet.summarize(0, mirrors=[run.job]) == fleet.summarize(100, mirrors=[run.job]) == "keep live"


def test_pod_group_is_deleted_once_its_check_has_stayed_rejected():
    run = RunningJob(pods=jobs.build_pod_group("group"))
    fleet = InMemoryFleet().put_workloads(wl.reject_check(run.workload)).put_mirrors(*run.mirrors)
    assert [fleet.summarize(now) for now in (0, 0.1, POD_GROUP_DELAY)] == ["wait rejected"] * 2 + [
        "delete rejected"
    ]


def test_single_pass_does_not_let_a_truncated_timestamp_shorten_a_pod_groups_wait():
    run = RunningJob(pods=jobs.build_pod_group("group"))
    workload = wl.reject_check(run.workload)
    fleet = InMemoryFleet(single_pass=True, clock_offsets=dict.fromkeys((None, *WORKERS), 0))
    fleet.put_workloads(workload).put_mirrors(*run.mirrors)
    second = decode_workload(workload).changed_at
    assert [fleet.summarize(now) for now in (second + 0.9, second + 2)] == [
        "wait rejected",
        "delete rejected",
    ]


def test_single_pass_reads_each_timestamp_on_its_own_clusters_clock():
    def get_verdict(finished_ago, created_ago):
        # The manager's clock is an hour behind the workers'.
        clock_offsets = {None: time.time() - 3600} | dict.fromkeys(WORKERS, time.time())
        run, fleet = RunningJob(), InMemoryFleet(single_pass=True, grace=600, clock_offsets=clock_offsets)
        workload = with_metadata(
            wl.finish_workload(run.workload), creationTimestamp=wl.format_timestamp(9000)
        )
        fleet.put_workloads(wl.backdate_transitions(workload, 3600 + finished_ago))
        mirror = with_metadata(mark_queued(run.mirror), creationTimestamp=wl.format_timestamp(created_ago))
        return fleet.put_mirrors(mirror).summarize(0)

    assert get_verdict(900, 900) == "delete finished"
    assert get_verdict(300, 900) == get_verdict(900, 300) == "wait finished"
