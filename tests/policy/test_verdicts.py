"""A table of fleet states, each with its verdict at the first observation and after the grace period."""

from typing import NamedTuple

import pytest

from mkgc.model import Guard
from mkgc.sandbox import jobs
from mkgc.sandbox import workloads as wl
from tests.policy.in_memory_fleet import GRACE, InMemoryFleet
from tests.policy.objects import (
    ELASTIC,
    KEEP,
    KUEUE,
    UNDECODABLE_STATUS,
    RunningJob,
    mark_inactive,
    mark_queued,
    mark_suspended,
    mark_terminating,
    with_metadata,
    with_new_uid,
)

LIVE = ("keep live", "keep live")
HELD_BY_BREAKER = ("wait orphaned", "hold orphaned by breaker")
OVERRIDE_ROLLBACK = frozenset({Guard.ROLLBACK})


def put_on_hold(workload):
    return wl.set_condition(wl.release_quota(workload), "QuotaReserved", False, "OnHold")


def expect_immediate(reason):
    return f"delete {reason}", f"delete {reason}"


def expect_after_grace(reason):
    return f"wait {reason}", f"delete {reason}"


def expect_constant(verdict):
    return verdict, verdict


class Row(NamedTuple):
    name: str
    manager: list
    mirrors: list
    expected: tuple[str, str]
    evidence: str = ""
    policy: dict | None = None
    worker2_mirrors: tuple = ()
    deleted: tuple = ()
    """Workloads whose deletion the watch reports."""
    checked: list | None = None
    """The mirrors that `expected` is about. By default all."""


def generate_reason_rows(run):
    w, mirrors = run.workload, run.mirrors
    rejected, other = wl.reject_check(w), wl.reject_check(w, check="budget")
    reactivated = wl.reactivate_workload(wl.release_quota(wl.reset_rejected_check(rejected)))
    for name, workload, *rest in [
        ("running", w, LIVE),
        ("waiting for a worker", wl.reserve_quota(run.queued), LIVE),
        ("in mid-eviction", wl.evict_workload(w), LIVE),
        ("check at Retry", wl.set_check_state(w, wl.CHECK, "Retry"), LIVE),
        ("terminating", mark_terminating(w), expect_after_grace("orphaned"), "being deleted"),
        ("terminating and rejected", mark_terminating(rejected), expect_after_grace("orphaned")),
        ("on hold", put_on_hold(w), expect_after_grace("withdrawn"), "on hold"),
        (
            "rejected",
            rejected,
            expect_immediate("rejected"),
            "check dispatch was Rejected: refused by policy",
        ),
        (
            "rejected before any worker won",
            wl.reject_check(wl.reserve_quota(run.queued)),
            expect_immediate("rejected"),
        ),
        ("rejected in mid-eviction", wl.reject_check(wl.evict_workload(w)), expect_immediate("rejected")),
        ("rejected and finished", wl.finish_workload(rejected), expect_immediate("rejected")),
        (
            "rejected and reset",
            wl.reset_rejected_check(rejected),
            expect_immediate("rejected"),
            "refused by policy",
        ),
        (
            "rejected, reset and without quota",
            wl.release_quota(wl.reset_rejected_check(rejected)),
            expect_immediate("rejected"),
        ),
        ("reactivated with its quota", wl.reactivate_workload(wl.reset_rejected_check(rejected)), LIVE),
        ("reactivated and queued", reactivated, expect_after_grace("withdrawn")),
        ("reactivated and reserved", wl.reserve_quota(reactivated), LIVE),
        (
            "rejected a second time",
            wl.reject_check(wl.reserve_quota(reactivated)),
            expect_immediate("rejected"),
        ),
        ("finished", wl.finish_workload(w), expect_after_grace("finished")),
        (
            "finished and deactivated",
            wl.finish_workload(wl.deactivate_workload(w)),
            expect_after_grace("finished"),
        ),
        ("deactivated", wl.deactivate_workload(w), expect_after_grace("withdrawn"), "deactivated"),
        (
            "evicted and without quota",
            wl.release_quota(wl.evict_workload(w)),
            expect_after_grace("withdrawn"),
            "evicted",
        ),
        ("rejected by another check", other, LIVE),
        ("reset after another check", wl.reset_rejected_check(other), expect_after_grace("withdrawn")),
        ("rejected by a check named multikueue", wl.reject_check(w, check="multikueue"), LIVE),
    ]:
        yield Row(name, [workload], mirrors, *rest)
    orphaned = expect_after_grace("orphaned")
    yield Row("deleted", [], mirrors, orphaned, "no such Workload", deleted=(w,))
    yield Row("re-created", [with_new_uid(run.queued)], mirrors, orphaned, "never evicted", deleted=(w,))
    yield Row("a job without its mirror Workload", [], [run.job], orphaned, deleted=(w,))
    yield Row("a live job without its mirror Workload", [w], [run.job], LIVE)
    yield Row("a queued mirror Workload", [w], [mark_queued(run.mirror)], LIVE)
    yield Row("the worker is the manager", [rejected], [rejected, run.job], LIVE, "the worker is the manager")
    yield Row("no grace", [wl.finish_workload(w)], mirrors, expect_immediate("finished"), policy={"grace": 0})


def generate_dependency_rows(run):
    rejected = wl.reject_check(run.workload)
    reset, paused = wl.reset_rejected_check(rejected), wl.deactivate_workload(run.workload)
    syncing = [mark_inactive(run.mirror), run.job]
    yield Row("inactive mirror, quota held", [reset], syncing, expect_constant("wait rejected"), "syncs")
    yield Row("inactive mirror, paused", [paused], syncing, expect_constant("wait withdrawn"))
    yield Row("inactive mirror, quota free", [wl.release_quota(reset)], syncing, expect_immediate("rejected"))
    yield Row("inactive mirror, check still Rejected", [rejected], syncing, expect_immediate("rejected"))
    yield Row(
        "inactive mirror, terminating", [mark_terminating(paused)], syncing, expect_after_grace("orphaned")
    )
    for result in ("Succeeded", "Failed"):
        finished = [wl.finish_workload(run.mirror, result), run.job]
        yield Row(f"{result} mirror of a live Workload", [run.workload], finished, LIVE)
        yield Row(
            f"{result} mirror, quota held", [reset], finished, expect_constant("wait rejected"), "result"
        )
        yield Row(
            f"{result} mirror, copied",
            [wl.finish_workload(run.workload)],
            finished,
            expect_after_grace("finished"),
        )
    yield Row(
        "mirror with no result",
        [reset],
        [wl.finish_workload(run.mirror, "OutOfSync")],
        expect_immediate("rejected"),
    )


def generate_guard_rows(run):
    rejected, mirrors, held = (
        wl.reject_check(run.workload),
        run.mirrors,
        expect_constant("hold rejected by keep"),
    )
    yield Row("kept on the manager", [with_metadata(rejected, annotations=KEEP)], mirrors, held, "remove it")
    yield Row("kept as True", [with_metadata(rejected, annotations={"mkgc/keep": "True"})], mirrors, held)
    kept = [with_metadata(run.mirror, annotations=KEEP), run.job]
    yield Row("kept on the mirror", [rejected], kept, held, "the mirror Workload has the annotation")
    yield Row("kept orphan", [], kept, expect_constant("hold orphaned by keep"))
    yield Row("kept and live", [run.workload], kept, LIVE)
    kept_job = [run.mirror, with_metadata(run.job, annotations=KEEP)]
    yield Row("kept on the job", [rejected], kept_job, expect_immediate("rejected"))
    unkept = with_metadata(rejected, annotations={"mkgc/keep": "false"})
    yield Row("keep is false", [unkept], mirrors, expect_immediate("rejected"))
    here, there = ({"excluded_namespaces": frozenset({name})} for name in ("default", "other"))
    yield Row(
        "namespace excluded",
        [rejected],
        mirrors,
        expect_constant("hold rejected by excluded_namespace"),
        "--exclude-namespace",
        here,
    )
    yield Row("another namespace excluded", [rejected], mirrors, expect_immediate("rejected"), policy=there)
    yield Row(
        "reason disabled",
        [rejected],
        mirrors,
        expect_constant("hold rejected by disabled_reason"),
        "--reasons",
        {"reasons": frozenset({"finished"})},
    )
    nameless = with_metadata(run.job, annotations={jobs.PREBUILT: ""})
    yield Row(
        "job names no Workload",
        [],
        [nameless],
        expect_constant("hold orphaned by unlinked"),
        "names no Workload",
    )
    yield Row(
        "undecodable Workload",
        [rejected | UNDECODABLE_STATUS],
        mirrors,
        expect_constant("hold live by undecodable"),
        "decoded",
    )
    yield Row(
        "undecodable mirror",
        [rejected],
        [run.mirror | UNDECODABLE_STATUS, run.job],
        expect_constant("hold live by undecodable"),
    )


def generate_breaker_rows(run):
    orphaned, job = expect_after_grace("orphaned"), run.job
    yield Row("absent", [], run.mirrors, HELD_BY_BREAKER, "--max-orphans")
    yield Row("queued, as in a backup", [run.queued], run.mirrors, HELD_BY_BREAKER, "never evicted")
    yield Row("within --max-orphans", [], run.mirrors, orphaned, policy={"max_orphans": 1})
    yield Row("overridden", [], run.mirrors, orphaned, policy={"overrides": frozenset({Guard.BREAKER})})
    yield Row("another override", [], run.mirrors, HELD_BY_BREAKER, policy={"overrides": OVERRIDE_ROLLBACK})
    yield Row("not admitted", [], [mark_queued(run.mirror)], orphaned)
    for reason, expected in {
        "Succeeded": HELD_BY_BREAKER,
        "Failed": HELD_BY_BREAKER,
        "OutOfSync": orphaned,
    }.items():
        yield Row(f"Finished as {reason}", [], [wl.finish_workload(run.mirror, reason), job], expected)
    yield Row("only a running job", [], [job], HELD_BY_BREAKER)
    yield Row("only a suspended job", [], [mark_suspended(job)], orphaned)
    complete = job | {"status": {"conditions": [{"type": "Complete", "status": "True"}]}}
    yield Row("only a finished job", [], [complete], orphaned)


def generate_rollback_rows(run):
    """The manager's state is older than the mirrors."""
    w, mirrors = run.workload, run.mirrors
    rejected, evicted = (
        wl.backdate_transitions(wl.reset_rejected_check(wl.reject_check(w)), 60),
        wl.backdate_transitions(wl.release_quota(wl.evict_workload(w)), 60),
    )
    held = expect_constant("hold rejected by rollback")
    yield Row("rejected and reset", [rejected], mirrors, held, "rollback")
    yield Row("rejected", [wl.backdate_transitions(wl.reject_check(w), 60)], mirrors, held)
    yield Row("evicted", [evicted], mirrors, expect_constant("hold withdrawn by rollback"))
    yield Row(
        "finished",
        [wl.backdate_transitions(wl.finish_workload(w), 60)],
        mirrors,
        expect_constant("hold finished by rollback"),
    )
    yield Row("--max-orphans does not lift it", [rejected], mirrors, held, policy={"max_orphans": 500})
    yield Row("only a running job", [rejected], [run.job], held)
    old_mirror = with_metadata(run.mirror, creationTimestamp=wl.format_timestamp(90))
    yield Row("a new job for an old mirror Workload", [rejected], [old_mirror, run.job], held)
    succeeded = [wl.finish_workload(run.mirror), run.job]
    yield Row(
        "a result that the manager lacks", [evicted], succeeded, expect_constant("hold withdrawn by rollback")
    )
    yield Row(
        "overridden",
        [rejected],
        mirrors,
        expect_immediate("rejected"),
        policy={"overrides": OVERRIDE_ROLLBACK},
    )
    yield Row("not admitted", [rejected], [mark_queued(run.mirror)], expect_immediate("rejected"))
    yield Row("only a suspended job", [rejected], [mark_suspended(run.job)], expect_immediate("rejected"))
    yield Row(
        "within the tolerance", [wl.backdate_transitions(rejected, 3)], mirrors, expect_immediate("rejected")
    )
    yield Row("rejected again since", [wl.reject_check(rejected)], mirrors, expect_immediate("rejected"))
    yield Row("live", [wl.backdate_transitions(w, 60)], mirrors, LIVE)


def generate_deadlock_rows(run):
    evicted = wl.evict_workload(wl.set_check_state(run.workload, wl.CHECK, "Retry"), "AdmissionCheck")
    for reason in ("OutOfSync", "OwnerNotFound"):
        mirrors = [wl.finish_workload(run.mirror, reason), mark_suspended(run.job)]
        yield Row(f"{reason}, evicted", [evicted], mirrors, expect_after_grace("withdrawn"), "no result")
        yield Row(f"{reason}, not evicted yet", [run.workload], mirrors, LIVE)
    yield Row("Succeeded, evicted", [evicted], [wl.finish_workload(run.mirror), run.job], LIVE)


def generate_duplicate_rows(run):
    w, second = run.workload, tuple(map(with_new_uid, run.mirrors))
    yield Row(
        "on two workers",
        [w],
        run.mirrors,
        ("keep live", "hold duplicate by duplicate"),
        "also runs on",
        worker2_mirrors=second,
    )
    yield Row("only queued on the second", [w], run.mirrors, LIVE, worker2_mirrors=second[:1])
    yield Row("leaving the second", [w], run.mirrors, LIVE, worker2_mirrors=(mark_terminating(second[1]),))
    yield Row("one cluster under two names", [w], run.mirrors, LIVE, worker2_mirrors=tuple(run.mirrors))
    yield Row(
        "rejected on two workers",
        [wl.reject_check(w)],
        run.mirrors,
        expect_immediate("rejected"),
        worker2_mirrors=second,
    )


def generate_pod_group_rows(run):
    rejected = wl.reject_check(run.workload)
    reset, marked = (
        wl.reset_rejected_check(rejected),
        [wl.finish_workload(run.mirror, "OutOfSync"), *run.jobs],
    )
    yield Row("running", [run.workload], run.mirrors, LIVE)
    yield Row("rejected", [rejected], run.mirrors, ("wait rejected", "delete rejected"))
    yield Row(
        "reset with its quota", [reset], run.mirrors, expect_constant("wait rejected"), "freed its quota"
    )
    yield Row("reset without quota", [wl.release_quota(reset)], run.mirrors, expect_immediate("rejected"))
    yield Row("already marked Finished", [reset], marked, expect_immediate("rejected"))
    yield Row("with no pods yet", [reset], [run.mirror], expect_immediate("rejected"))
    yield Row(
        "paused with its quota",
        [wl.deactivate_workload(run.workload)],
        run.mirrors,
        expect_constant("wait withdrawn"),
    )
    yield Row("deleted", [], run.mirrors, expect_after_grace("orphaned"), deleted=(run.workload,))


def generate_shared_job_rows(run):
    first, second = run.workload, wl.admit_workload(wl.reserve_quota(run.build_sibling()), "worker1")
    mirrors, finished = (
        [*run.mirrors, run.build_mirror(second)],
        wl.finish_workload(first, "WorkloadSliceReplaced"),
    )
    yield Row("both live", [first, second], mirrors, LIVE)
    yield Row("one finished", [finished, second], mirrors, LIVE, "of the same job", checked=mirrors[1:])
    yield Row("one absent", [second], mirrors, LIVE, checked=mirrors[1:])
    yield Row("one rejected", [wl.reject_check(first), second], mirrors, LIVE)
    yield Row(
        "both rejected",
        [wl.reject_check(first), wl.reject_check(second)],
        mirrors,
        expect_immediate("rejected"),
    )
    yield Row(
        "one finished, one rejected",
        [finished, wl.reject_check(second)],
        mirrors,
        expect_immediate("rejected"),
    )
    yield Row("one absent, one rejected", [wl.reject_check(second)], mirrors, expect_immediate("rejected"))
    yield Row(
        "both finished", [finished, wl.finish_workload(second)], mirrors, expect_after_grace("finished")
    )
    yield Row("both deleted", [], mirrors, expect_after_grace("orphaned"), deleted=(first, second))
    yield Row("one deleted, one absent", [], mirrors, HELD_BY_BREAKER, deleted=(first,))
    kept = with_metadata(finished, annotations=KEEP)
    yield Row("one kept", [kept, wl.reject_check(second)], mirrors, expect_constant("hold rejected by keep"))
    undecodable = second | UNDECODABLE_STATUS
    yield Row(
        "one undecodable", [finished, undecodable], mirrors, expect_constant("hold live by undecodable")
    )
    next_slice = run.build_sibling(**{f"{KUEUE}/workload-slice-replacement-for": f"default/{run.name}"})
    yield Row("a replacement queues", [finished, next_slice], run.mirrors, LIVE, "take the job over")
    old = [mark_inactive(run.mirror), *mirrors[1:]]
    yield Row(
        "an old mirror is inactive",
        [finished, wl.reset_rejected_check(wl.reject_check(second))],
        old,
        expect_immediate("rejected"),
    )


TABLE = {
    f"{group}: {row.name}": row
    for group, rows in {
        "Job": generate_reason_rows(RunningJob()),
        "Job in v1beta1": generate_reason_rows(RunningJob(link="label", version="v1beta1")),
        "needed by Kueue": generate_dependency_rows(RunningJob()),
        "guard": generate_guard_rows(RunningJob()),
        "breaker": generate_breaker_rows(RunningJob()),
        "rollback": generate_rollback_rows(RunningJob()),
        "deadlock": generate_deadlock_rows(RunningJob()),
        "duplicate": generate_duplicate_rows(RunningJob()),
        "pod group": generate_pod_group_rows(RunningJob(pods=jobs.build_pod_group("group"))),
        "elastic": generate_shared_job_rows(RunningJob(annotations=ELASTIC)),
        "LeaderWorkerSet": generate_shared_job_rows(RunningJob(kind="LeaderWorkerSet")),
    }.items()
    for row in rows
}


@pytest.mark.parametrize("workers_first", [False, True])
@pytest.mark.parametrize("row", TABLE.values(), ids=TABLE)
def test_verdict_is_as_in_the_table(row, workers_first):
    fleet = InMemoryFleet(**row.policy or {})
    if not workers_first:
        fleet.put_workloads(*row.deleted).delete_workloads(*row.deleted).put_workloads(*row.manager)
    fleet.put_mirrors(*row.mirrors).put_mirrors(*row.worker2_mirrors, worker="worker2")
    if workers_first:
        fleet.put_workloads(*row.deleted).delete_workloads(*row.deleted).put_workloads(*row.manager)
    assert (fleet.summarize(0, row.checked), fleet.summarize(GRACE, row.checked)) == row.expected
    assert any(row.evidence in finding.verdict.evidence for finding in fleet.list_findings(GRACE))


@pytest.mark.parametrize("kind", jobs.KINDS)
def test_job_of_any_kind_is_deleted_after_its_mirror_workload_once_rejected(kind):
    run = RunningJob(kind=kind)
    fleet = InMemoryFleet().put_workloads(run.workload).put_mirrors(run.job, run.mirror)
    assert fleet.summarize() == "keep live"
    assert fleet.put_workloads(wl.reject_check(run.workload)).summarize() == "delete rejected"
    assert [(f.mirror.resource.kind, f.workload_name) for f in fleet.list_findings()] == [
        ("Workload", run.name),
        (kind, run.name),
    ]


def test_child_that_inherited_the_origin_label_is_no_mirror():
    run = RunningJob()
    child = with_metadata(run.job, ownerReferences=[wl.build_owner_reference(RunningJob(kind="JobSet").job)])
    assert InMemoryFleet().put_mirrors(child).list_findings() == []
    assert InMemoryFleet().put_mirrors(run.job, child).list_findings() == []


def test_paused_worker_holds_its_own_garbage_only():
    run = RunningJob()
    fleet = (
        InMemoryFleet()
        .put_workloads(wl.reject_check(run.workload))
        .put_mirrors(run.mirror)
        .put_mirrors(with_new_uid(run.mirror), worker="worker2")
    )
    fleet.store.workers["worker1"].is_paused = True
    fleet.store.notify_status_change("worker1")
    assert {f.mirror.worker: f.verdict.action for f in fleet.list_findings()} == {
        "worker1": "hold",
        "worker2": "delete",
    }


def test_shared_origin_holds_orphans_only():
    absent, rejected = RunningJob("absent"), RunningJob("rejected")
    fleet = (
        InMemoryFleet()
        .put_workloads(wl.reject_check(rejected.workload))
        .put_mirrors(*absent.mirrors, *rejected.mirrors)
    )
    fleet.store.origin_may_be_shared = True
    fleet.store.notify_status_change()
    assert fleet.summarize(0) == fleet.summarize(GRACE) == "delete rejected, hold orphaned by shared_origin"


@pytest.mark.parametrize(
    ("list_state", "expected"),
    [("unlisted", "wait orphaned"), ("forbidden", "hold orphaned by unlisted_kind")],
)
def test_no_orphan_is_deleted_before_all_kinds_are_listed(list_state, expected):
    fleet = InMemoryFleet(max_orphans=1).put_mirrors(*RunningJob().mirrors)
    fleet.connect("worker1", **{list_state: ["RayJob"]})
    assert fleet.summarize(0) == fleet.summarize(GRACE) == expected
    fleet.connect("worker1")
    assert fleet.summarize(GRACE) == "delete orphaned"


def test_pod_group_is_held_while_pods_cannot_be_listed():
    group, job = RunningJob(pods=jobs.build_pod_group("group")), RunningJob()
    fleet = (
        InMemoryFleet()
        .put_workloads(wl.reject_check(group.workload), wl.reject_check(job.workload))
        .put_mirrors(group.mirror, *job.mirrors)
    )
    fleet.connect("worker1", forbidden=["Pod"])
    assert fleet.summarize(mirrors=[group.mirror]) == "hold rejected by unlisted_kind"
    assert fleet.summarize(mirrors=job.mirrors) == "delete rejected"


def test_concurrent_admission_variant_is_no_mirror():
    run = RunningJob()
    variant = with_new_uid(
        with_metadata(run.mirror, name="variant", ownerReferences=[wl.build_owner_reference(run.mirror)])
    )
    assert InMemoryFleet().put_mirrors(variant).list_findings() == []


@pytest.mark.parametrize(
    ("transition", "expected"),
    [
        (wl.reject_check, "delete rejected"),
        (wl.finish_workload, "hold finished by unregistered"),
        (wl.deactivate_workload, "hold withdrawn by unregistered"),
        (mark_terminating, "hold orphaned by unregistered"),
        (wl.evict_workload, "keep live"),
    ],
)
def test_unregistered_worker_loses_only_rejected_mirrors(transition, expected):
    run = RunningJob()
    fleet = InMemoryFleet(grace=0).put_workloads(transition(run.workload)).put_mirrors(*run.mirrors)
    fleet.unregister("worker1")
    assert fleet.summarize() == expected


def test_cluster_without_a_multikueue_check_is_no_evidence():
    run = RunningJob()
    fleet = InMemoryFleet(grace=0).put_workloads(wl.finish_workload(run.workload)).put_mirrors(*run.mirrors)
    fleet.store.check_names = frozenset()
    fleet.store.notify_status_change()
    assert fleet.summarize() == "hold finished by not_manager"


def test_elastic_job_keeps_the_mirror_workload_of_a_replaced_slice_while_it_names_it():
    run = RunningJob(annotations=ELASTIC)
    successor = wl.admit_workload(wl.reserve_quota(run.build_sibling()), "worker1")
    fleet = InMemoryFleet(grace=0).put_workloads(
        wl.finish_workload(run.workload, "WorkloadSliceReplaced"), successor
    )
    assert fleet.put_mirrors(*run.mirrors, run.build_mirror(successor)).summarize() == "keep live"
    fleet.put_mirrors(with_metadata(run.job, annotations={jobs.PREBUILT: successor["metadata"]["name"]}))
    assert fleet.summarize(mirrors=[run.job]) == "keep live"
    assert fleet.summarize(mirrors=[run.mirror]) == "delete finished"


def test_live_replica_keeps_a_shared_job_but_not_the_mirror_workload_of_a_finished_replica():
    run = RunningJob(kind="LeaderWorkerSet")
    replica = wl.finish_workload(wl.admit_workload(wl.reserve_quota(run.build_sibling()), "worker1"))
    leaked = run.build_mirror(replica)
    fleet = InMemoryFleet(grace=0).put_workloads(run.workload, replica).put_mirrors(*run.mirrors, leaked)
    assert fleet.summarize(mirrors=run.mirrors) == "keep live"
    assert fleet.summarize(mirrors=[leaked]) == "delete finished"
