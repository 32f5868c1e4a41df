"""How each Kueue release shows a rejection, and what only looks like one."""

import pytest

from mkgc.sandbox import workloads as wl
from tests.policy.in_memory_fleet import GRACE, InMemoryFleet, decode_workload
from tests.policy.objects import (
    RunningJob,
    mark_inactive,
)

MESSAGE_PREFIX = "The workload is deactivated due to "
EVICTION_REASON = "DeactivatedDueToAdmissionCheck"


def build_eviction(reason, cause):
    return lambda w: mark_inactive(wl.evict_workload(w, reason, MESSAGE_PREFIX + cause))


def build_reactions(check):
    return {
        "down": lambda w: w,
        "0.7": lambda w: wl.finish_workload(w, "AdmissionChecksRejected"),
        "0.8": lambda w: mark_inactive(wl.set_condition(w, "Evicted", True, "InactiveWorkload")),
        "0.9.1": build_eviction(
            "InactiveWorkloadAdmissionCheck", f"Admission check(s): [{check}], were rejected"
        ),
        "0.10": build_eviction(EVICTION_REASON, f"Admission check(s): [{check}], were rejected"),
        "0.10, two checks": build_eviction(
            EVICTION_REASON, f"Admission check(s): [alert {check}], were rejected"
        ),
        "0.12": build_eviction(EVICTION_REASON, f"Admission check(s): {check}, were rejected"),
        "0.12, two checks": build_eviction(
            EVICTION_REASON, f"Admission check(s): alert,{check}, were rejected"
        ),
        "0.12, already evicted": lambda w: mark_inactive(wl.evict_workload(w)),
        "0.18": build_eviction(EVICTION_REASON, f'AdmissionCheck in Rejected state: "{check}" (no)'),
        "0.18, no message": build_eviction(EVICTION_REASON, f'AdmissionCheck in Rejected state: "{check}"'),
        "0.18, two checks": build_eviction(
            EVICTION_REASON, f'AdmissionChecks in Rejected state: "alert"; "{check}" (no)'
        ),
    }


def get_verdict(run, workload):
    return InMemoryFleet().put_workloads(workload).put_mirrors(*run.mirrors).summarize()


@pytest.mark.parametrize("version", ["v1beta1", "v1beta2"])
@pytest.mark.parametrize("release", build_reactions(""))
def test_rejection_is_recognised_without_history(release, version):
    run = RunningJob(version=version)
    after = build_reactions(wl.CHECK)[release](wl.reject_check(run.workload))
    assert get_verdict(run, after) == get_verdict(run, wl.release_quota(after)) == "delete rejected"


@pytest.mark.parametrize("release", build_reactions(""))
def test_rejection_by_another_check_waits_for_the_grace_period(release):
    run = RunningJob()
    after = build_reactions("budget")[release](wl.reject_check(run.workload, check="budget"))
    assert get_verdict(run, after) == {"down": "keep live", "0.7": "wait finished"}.get(
        release, "wait withdrawn"
    )


def test_rejection_survives_the_check_messages_that_old_kueue_overwrites_it_with():
    run = RunningJob()
    workload = build_reactions(wl.CHECK)["0.10"](wl.reject_check(run.workload))
    for state, message in (("Ready", "got reservation"), ("Pending", "Previously: Ready")):
        assert get_verdict(run, wl.set_check_state(workload, wl.CHECK, state, message)) == "delete rejected"


@pytest.mark.parametrize(
    "withdraw",
    [
        mark_inactive,
        wl.deactivate_workload,
        lambda w: wl.release_quota(wl.deactivate_workload(w)),
        lambda w: wl.reset_rejected_check(wl.reject_check(w, check="budget")),
        lambda w: mark_inactive(
            wl.evict_workload(w, "AdmissionCheck", "Evicted due to AdmissionCheck in Retry state")
        ),
    ],
    ids=["paused", "paused and evicted", "paused without quota", "another check", "a retry"],
)
def test_reset_message_is_ignored_after_a_reactivation(withdraw):
    run = RunningJob()
    old_rejection = wl.backdate_transitions(
        wl.release_quota(wl.reset_rejected_check(wl.reject_check(run.workload))), 60
    )
    assert (
        get_verdict(run, withdraw(wl.reserve_quota(wl.reactivate_workload(old_rejection))))
        == "wait withdrawn"
    )


def test_every_step_of_kueues_reaction_gives_delete_and_keeps_the_message():
    run = RunningJob()
    fleet = InMemoryFleet().put_workloads(run.workload).put_mirrors(*run.mirrors)
    rejected = wl.reject_check(run.workload, "over budget")
    targeted = wl.set_condition(rejected, "DeactivationTarget", True, "AdmissionCheck")
    reset = build_reactions(wl.CHECK)["0.10"](rejected)
    for step in (rejected, targeted, mark_inactive(targeted), reset, wl.release_quota(reset)):
        assert fleet.put_workloads(step).summarize() == "delete rejected"
        for finding in fleet.list_findings():
            assert finding.verdict.evidence == "check dispatch was Rejected: over budget"
            assert (finding.owner.cluster_queue, finding.owner.cluster_name) == ("main", "worker1")


def test_mirrors_that_kueue_recreates_wait_while_the_running_job_is_deleted():
    run = RunningJob()
    reset = wl.reset_rejected_check(wl.reject_check(run.workload))
    recreated = [
        mark_inactive(run.build_mirror(reset)),
        RunningJob().job | {"metadata": run.job["metadata"] | {"uid": "recreated"}},
    ]
    fleet = (
        InMemoryFleet()
        .put_workloads(reset)
        .put_mirrors(*run.mirrors)
        .put_mirrors(*recreated, worker="worker2")
    )
    assert fleet.summarize(mirrors=run.mirrors) == "delete rejected"
    assert fleet.summarize(GRACE, mirrors=recreated) == "wait rejected"
    assert fleet.put_workloads(wl.release_quota(reset)).summarize(GRACE) == "delete rejected"


def test_orphaned_pod_does_not_wait_for_kueue_to_end_its_loop():
    run = RunningJob()
    fleet = (
        InMemoryFleet()
        .put_workloads(wl.reset_rejected_check(wl.reject_check(run.workload)))
        .put_mirrors(mark_inactive(run.mirror))
    )
    fleet.put_orphaned_pod(run.job)
    assert {f.mirror.resource.kind: f.verdict.action for f in fleet.list_findings()} == {
        "Workload": "wait",
        "Pod": "delete",
    }


def test_long_rejection_message_is_truncated():
    rejected = wl.reject_check(RunningJob().workload, "é" * 30_000)
    for workload in (rejected, wl.reset_rejected_check(rejected)):
        assert decode_workload(workload).rejections[0].message == "é" * 498 + "..."
