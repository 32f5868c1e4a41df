"""Properties that hold for any sequence of changes to a Workload."""

from hypothesis import given, settings
from hypothesis import strategies as st

from mkgc.model import GARBAGE, Action, Reason
from mkgc.sandbox import jobs
from mkgc.sandbox import workloads as wl
from tests.policy.in_memory_fleet import GRACE, InMemoryFleet
from tests.policy.objects import (
    ELASTIC,
    RunningJob,
    is_live,
    is_rejected,
    mark_inactive,
    mark_kept,
    mark_terminating,
    reject_by_budget,
    with_new_uid,
)


def reset_if_rejected(workload):
    return wl.reset_rejected_check(workload) if is_rejected(workload) else workload


RUNS = [
    RunningJob(),
    RunningJob(annotations=ELASTIC),
    RunningJob(kind="LeaderWorkerSet"),
    RunningJob(pods=jobs.build_pod_group("group")),
]
STEPS = [
    wl.reject_check,
    reject_by_budget,
    reset_if_rejected,
    wl.evict_workload,
    wl.release_quota,
    wl.deactivate_workload,
    wl.reactivate_workload,
]
STEPS += [wl.reserve_quota, wl.finish_workload, mark_terminating, mark_kept]


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(
    run=st.sampled_from(RUNS),
    steps=st.lists(st.sampled_from(STEPS), max_size=6),
    mirror_steps=st.lists(st.sampled_from([mark_inactive, wl.finish_workload, mark_kept]), max_size=1),
    is_duplicate=st.booleans(),
    disabled_reasons=st.frozensets(st.sampled_from(GARBAGE), max_size=1),
)
def test_only_due_unguarded_garbage_is_deleted_and_a_restart_agrees(
    run, steps, mirror_steps, is_duplicate, disabled_reasons
):
    workload, mirror = run.workload, mirror_steps[0](run.mirror) if mirror_steps else run.mirror
    daemon, restarted = (
        InMemoryFleet(max_orphans=1, reasons=frozenset(GARBAGE) - disabled_reasons) for _ in range(2)
    )
    for fleet in (daemon, restarted):
        fleet.put_mirrors(mirror, *run.jobs).put_mirrors(
            *map(with_new_uid, [mirror, *run.jobs] if is_duplicate else ()), worker="worker2"
        )
    for step in steps:
        workload = step(workload)
        daemon.put_workloads(workload).list_findings(0)
    daemon.put_workloads(workload).list_findings(0)
    first = restarted.put_workloads(workload).list_findings(0)

    assert all(f.verdict.reason is Reason.REJECTED for f in first if f.verdict.action is Action.DELETE)
    assert daemon.summarize(GRACE) == restarted.summarize(GRACE)
    (verdict,) = {(f.verdict.action, f.verdict.reason) for f in restarted.list_findings(GRACE)}
    if is_live(workload):
        assert verdict == ((Action.HOLD, Reason.DUPLICATE) if is_duplicate else (Action.KEEP, Reason.LIVE))
    elif mark_kept in steps + mirror_steps or verdict[1] in disabled_reasons:
        assert verdict[0] is Action.HOLD
    elif is_rejected(workload, wl.CHECK) or not wl.is_condition_true(workload, "QuotaReserved"):
        assert verdict[0] is Action.DELETE
    else:
        assert verdict[1] in GARBAGE
