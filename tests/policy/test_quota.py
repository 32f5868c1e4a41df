"""When the manager's quota counts as stranded, and what prevents its release."""

import pytest

from mkgc.policy.quota import KUEUE_REACTION_TIME, awaits_release
from mkgc.sandbox import jobs
from mkgc.sandbox import workloads as wl
from tests.policy.in_memory_fleet import GRACE, InMemoryFleet, decode_workload
from tests.policy.objects import (
    ELASTIC,
    KEEP,
    RunningJob,
    mark_inactive,
    mark_terminating,
    with_metadata,
    with_new_uid,
)

RUN = RunningJob()
RESET = wl.reset_rejected_check(wl.reject_check(RUN.workload))


def find_stranded_quota(fleet, now=0):
    return next((quota for e in fleet.evaluate_all(now) for quota in e.stranded_quotas), None)


def get_obstacle(fleet):
    """An empty string if mkgc may release the quota, and None if it is not stranded."""
    quota = find_stranded_quota(fleet)
    return quota and quota.obstacle


@pytest.mark.parametrize(
    ("workload", "expected"),
    [
        (RESET, True),
        (wl.evict_workload(RUN.workload), True),
        (wl.evict_workload(RunningJob(kind="PipelineRun").workload), True),
        (RUN.workload, False),
        (wl.reject_check(RUN.workload), False),
        (wl.release_quota(RESET), False),
        (wl.finish_workload(RESET), False),
        (mark_terminating(RESET), False),
        (with_metadata(RESET, ownerReferences=[]), False),
        (wl.evict_workload(wl.reserve_quota(RUN.queued, ["budget"])), False),
        (wl.evict_workload(RunningJob(kind="StatefulSet").workload), False),
    ],
)
def test_only_an_evicted_multikueue_job_with_quota_awaits_release(workload, expected):
    assert awaits_release(decode_workload(workload), frozenset({wl.CHECK})) is expected


def test_quota_is_released_once_no_worker_has_the_job():
    fleet = InMemoryFleet().put_workloads(RESET).put_mirrors(*RUN.mirrors)
    assert get_obstacle(fleet) is None
    fleet.add_tombstone(fleet.list_findings()[1].mirror)
    assert get_obstacle(fleet) == ""
    fleet.disconnect("worker2")
    assert get_obstacle(fleet) == ""


def put_recreated_mirrors(fleet, worker="worker2"):
    return fleet.put_mirrors(with_new_uid(mark_inactive(RUN.mirror)), with_new_uid(RUN.job), worker=worker)


def build_fleet_after_deletion():
    fleet = InMemoryFleet().put_workloads(RESET).put_mirrors(*RUN.mirrors)
    for finding in fleet.list_findings():
        fleet.add_tombstone(finding.mirror)
    return fleet


def test_job_that_kueue_recreated_beside_an_inactive_workload_does_not_hold_the_quota():
    assert get_obstacle(put_recreated_mirrors(build_fleet_after_deletion())) == ""


def test_job_that_ran_is_not_mistaken_for_a_recreated_one():
    assert (
        get_obstacle(InMemoryFleet().put_workloads(RESET).put_mirrors(mark_inactive(RUN.mirror), RUN.job))
        is None
    )
    assert (
        get_obstacle(
            build_fleet_after_deletion().put_mirrors(with_new_uid(RUN.mirror), with_new_uid(RUN.job))
        )
        is None
    )
    assert (
        get_obstacle(put_recreated_mirrors(build_fleet_after_deletion()).put_mirrors(with_new_uid(RUN.job)))
        is None
    )
    assert (
        get_obstacle(
            put_recreated_mirrors(
                build_fleet_after_deletion().put_workloads(wl.release_quota(RESET), RUN.workload, RESET)
            )
        )
        is None
    )


def test_job_that_was_recreated_strands_the_quota_while_it_cannot_be_read():
    fleet = put_recreated_mirrors(build_fleet_after_deletion())
    fleet.disconnect("worker2")
    assert "may be on worker2," in get_obstacle(fleet)


def test_job_last_seen_on_an_unreadable_worker_strands_the_quota():
    fleet = InMemoryFleet().put_workloads(RESET).put_mirrors(*RUN.mirrors)
    fleet.disconnect("worker1")
    assert "may be on worker1," in get_obstacle(fleet)


def test_after_a_restart_any_unreadable_worker_may_have_the_job():
    fleet = InMemoryFleet().put_workloads(RESET)
    assert get_obstacle(fleet) == ""
    fleet.unregister("worker2", stays_watched=False)
    assert "may be on worker2," in get_obstacle(fleet)
    fleet.register("worker2")
    fleet.connect("worker2", forbidden=["RayJob"])
    assert get_obstacle(fleet) == ""
    fleet.connect("worker2", forbidden=["Job"])
    assert "may be on worker2," in get_obstacle(fleet)


def test_worker_that_the_workload_named_is_the_only_one_that_may_have_the_job():
    fleet = InMemoryFleet().put_workloads(RUN.workload, RESET)
    fleet.disconnect("worker2")
    assert get_obstacle(fleet) == ""
    fleet.disconnect("worker1")
    assert "may be on worker1," in get_obstacle(fleet)


def test_unknown_kind_and_the_keep_annotation_are_named():
    run = RunningJob(kind="PipelineRun")
    assert "status of a PipelineRun" in get_obstacle(
        InMemoryFleet().put_workloads(wl.evict_workload(run.workload))
    )
    assert "mkgc/keep" in get_obstacle(InMemoryFleet().put_workloads(with_metadata(RESET, annotations=KEEP)))


@pytest.mark.parametrize("policy", [{"excluded_namespaces": {"default"}}, {"reasons": {"finished"}}])
def test_quota_outside_the_settings_is_ignored(policy):
    assert get_obstacle(InMemoryFleet(**policy).put_workloads(RESET)) is None


def test_shared_job_is_not_marked_inactive_while_a_sibling_runs():
    run = RunningJob(annotations=ELASTIC)
    assert (
        get_obstacle(
            InMemoryFleet().put_workloads(
                wl.evict_workload(run.workload), wl.reserve_quota(run.build_sibling())
            )
        )
        is None
    )


def test_unregistered_or_removed_worker_that_had_the_job_strands_the_quota():
    fleet = InMemoryFleet().put_workloads(RESET).put_mirrors(*RUN.mirrors)
    fleet.unregister("worker1")
    assert get_obstacle(fleet) is None
    fleet.unregister("worker1", stays_watched=False)
    assert "may be on worker1," in get_obstacle(fleet)


def test_quota_is_released_after_a_removed_worker_is_registered_again_and_has_no_job():
    fleet = InMemoryFleet().put_workloads(RESET).put_mirrors(*RUN.mirrors)
    fleet.unregister("worker1", stays_watched=False)
    fleet.register("worker1")
    fleet.connect("worker1")
    assert get_obstacle(fleet) == ""


def test_pod_group_is_reported_and_never_released():
    workload = wl.deactivate_workload(RunningJob(pods=jobs.build_pod_group("group")).workload)
    assert "pod group" in get_obstacle(InMemoryFleet().put_workloads(workload))


@pytest.mark.parametrize(
    ("run", "transition", "is_worker_down", "expected_delay"),
    [
        (RUN, lambda workload: wl.reset_rejected_check(wl.reject_check(workload)), False, 0),
        (RUN, wl.deactivate_workload, False, GRACE),
        (RUN, wl.deactivate_workload, True, KUEUE_REACTION_TIME),
        (RUN, wl.evict_workload, False, GRACE),
        (RunningJob(annotations=ELASTIC), wl.deactivate_workload, False, KUEUE_REACTION_TIME),
        (RunningJob(kind="JobSet"), wl.deactivate_workload, False, KUEUE_REACTION_TIME),
        (RunningJob(kind="JobSet"), wl.evict_workload, False, GRACE),
    ],
    ids=["rejected", "Job", "Job, worker down", "preempted Job", "elastic Job", "JobSet", "preempted JobSet"],
)
def test_release_waits_for_the_grace_period_only_if_kueue_may_free_the_quota(
    run, transition, is_worker_down, expected_delay
):
    fleet = InMemoryFleet().put_workloads(run.workload, transition(run.workload))
    if is_worker_down:
        fleet.disconnect("worker2")
    assert find_stranded_quota(fleet, 100).release_at == 100 + expected_delay
    assert KUEUE_REACTION_TIME < 3


def test_quota_is_not_released_while_orphaned_pods_of_the_job_are_held():
    fleet = InMemoryFleet().put_workloads(RUN.workload, RESET)
    fleet.store.workers["worker1"].is_paused = True
    fleet.store.notify_status_change("worker1")
    fleet.put_orphaned_pod(RUN.job)
    assert fleet.summarize() == "hold rejected by paused"
    assert get_obstacle(fleet) != ""
