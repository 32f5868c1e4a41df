"""The verdict on a group of mirrors. docs/rules.md describes the same rules."""

from typing import NamedTuple

from mkgc.cache.workload_names import resolve_workload_name
from mkgc.kinds import POD
from mkgc.model import KEEP_ANNOTATION, Action, Completion, Guard, Mirror, Reason, Verdict
from mkgc.policy import evidence
from mkgc.policy.breaker import OrphanStatus
from mkgc.policy.inputs import BreakerState, EvaluationInput, Policy
from mkgc.policy.ownership import OwnerGroup, list_copies
from mkgc.policy.reasons import Cause, classify_group, find_kueue_dependency

POD_GROUP_DELAY = 0.25
"""Seconds for which a pod group's check must stay Rejected. A running Kueue resets it sooner, and would then
copy to the manager the Finished condition that the group's deletion starts with."""


class Hold(NamedTuple):
    guard: Guard
    evidence: str


class Assessment(NamedTuple):
    """The part of a verdict that all members of a group share, and that does not depend on the time."""

    cause: Cause
    delay: float | None = None
    """The grace period. None if the group is plainly in use."""
    hold: Hold | None = None
    kueue_dependency: str = ""
    precondition: str = ""
    """What has to happen before the guards can be decided."""
    needs_inspection: bool = False
    """Whether a guard depends on a live read that is missing or has expired."""
    orphan_status: OrphanStatus | None = None
    """How it counts for the circuit breaker."""
    override: Guard | None = None
    copies: tuple[Mirror, ...] = ()


def assess_group(group: OwnerGroup, state: EvaluationInput, policy: Policy) -> Assessment:
    errors = [owner.decode_error for owner in group.owners if owner.decode_error]
    errors += [mirror.decode_error for mirror in group.related if mirror.decode_error]
    if errors:
        hold = Hold(Guard.UNDECODABLE, "fix or delete that object")
        return Assessment(Cause(Reason.LIVE, errors[0]), 0, hold)
    if any(owner.uid == mirror.uid for owner in group.owners for mirror in group.members[:1]):
        return Assessment(Cause(Reason.LIVE, "this is the manager's own Workload: the worker is the manager"))
    cause = classify_group(group, state)
    if cause.reason is Reason.LIVE:
        return _assess_live_group(group, cause, state, policy)
    delay = _get_rejection_delay(group) if cause.reason is Reason.REJECTED else policy.grace
    assessment = Assessment(
        cause, delay, _find_hold(group, cause.reason, state, policy), find_kueue_dependency(group, state)
    )
    if evidence.is_unobserved_orphan(group, cause, state) and _counts_for_breaker(assessment, group, state):
        assessment = _apply_breaker(assessment, group, state, policy)
    if cause.reason is Reason.ORPHANED and not state.worker.is_usable:
        return assessment._replace(precondition="not all of the worker's kinds are listed yet")
    if not (assessment.hold or assessment.precondition) and evidence.is_newer_than_manager(
        group, cause, state
    ):
        assessment = _apply_rollback(assessment, group, state, policy)
    return assessment


def decide_verdict(mirror: Mirror, assessment: Assessment, since: float, now: float) -> Verdict:
    """`since` is when the mirror's grace period began, or `now` if none is running."""
    (reason, text, _), hold = assessment.cause, assessment.hold
    if assessment.delay is None:
        return Verdict(Action.KEEP, reason, text)
    # Kueue has lost track of an orphaned pod, so it does not depend on it.
    dependency = "" if mirror.is_orphaned_pod else assessment.kueue_dependency
    due_at = None if dependency and not hold else since + assessment.delay
    is_early = due_at is not None and now < due_at
    if reason is Reason.DUPLICATE and is_early:
        return Verdict(Action.KEEP, Reason.LIVE, "the manager Workload holds quota", due_at)
    if hold:
        return Verdict(
            Action.HOLD, reason, f"{text}; guard {hold.guard}: {hold.evidence}", due_at, hold.guard
        )
    if due_at is None:
        return Verdict(Action.WAIT, reason, f"{text}, but {dependency}")
    if is_early:
        return Verdict(Action.WAIT, reason, f"{text}; the grace period has not ended", due_at)
    if assessment.precondition:
        return Verdict(Action.WAIT, reason, f"{text}, but {assessment.precondition}", due_at)
    return Verdict(Action.DELETE, reason, text, due_at, override=assessment.override)


def _is_linked(group: OwnerGroup, state: EvaluationInput) -> bool:
    mirror = group.members[0]
    return bool(resolve_workload_name(mirror, state.workloads) or mirror.origin_uid)


def _assess_live_group(group: OwnerGroup, cause: Cause, state: EvaluationInput, policy: Policy) -> Assessment:
    copies = list_copies(state)
    if not copies:
        return Assessment(cause)
    workers = ", ".join(sorted({copy.worker for copy in copies}))
    cause = Cause(Reason.DUPLICATE, f"the job also runs on {workers}")
    hold: Hold | None = Hold(Guard.DUPLICATE, "mkgc cannot determine which copy Kueue will keep")
    # A pod group's deletion starts with a Finished condition, which would evict the live manager Workload.
    if group.members[0].worker == policy.duplicate_worker and not group.has_grouped_pods:
        hold = _find_deliberate_hold(group, state, policy)
    return Assessment(cause, policy.grace, hold, override=None if hold else Guard.DUPLICATE, copies=copies)


def _get_rejection_delay(group: OwnerGroup) -> float:
    if not (group.has_grouped_pods and any(owner.holds_quota for owner in group.owners)):
        return 0
    is_marked = any(mirror.completion is Completion.OUT_OF_SYNC for mirror in group.mirror_workloads)
    return 0 if is_marked else POD_GROUP_DELAY


def _find_deliberate_hold(group: OwnerGroup, state: EvaluationInput, policy: Policy) -> Hold | None:
    mirror, annotation = group.members[0], f'has the annotation {KEEP_ANNOTATION}: "true"; remove it'
    if any(owner.keep for owner in group.owners):
        return Hold(Guard.KEEP, f"the manager Workload {annotation}")
    if any(related.keep for related in group.related):
        return Hold(Guard.KEEP, f"the mirror Workload {annotation}")
    if state.worker.is_paused:
        return Hold(Guard.PAUSED, f"MultiKueueCluster {mirror.worker} {annotation}")
    if mirror.namespace in policy.excluded_namespaces:
        return Hold(Guard.EXCLUDED_NAMESPACE, f"--exclude-namespace has {mirror.namespace}")
    return None


def _find_hold(group: OwnerGroup, reason: Reason, state: EvaluationInput, policy: Policy) -> Hold | None:
    """Return the first guard that applies and needs no live read."""
    worker = state.worker
    if hold := _find_deliberate_hold(group, state, policy):
        return hold
    if reason not in policy.reasons:
        return Hold(Guard.DISABLED_REASON, f"--reasons does not have {reason}")
    if policy.requires_check and not worker.check_names:
        return Hold(Guard.NOT_MANAGER, "this cluster has no MultiKueue AdmissionCheck")
    if not _is_linked(group, state):
        return Hold(Guard.UNLINKED, "the object names no Workload of its own; delete it manually")
    if not worker.is_registered and reason is not Reason.REJECTED:
        return Hold(
            Guard.UNREGISTERED, "the worker has no MultiKueueCluster; register it, or pass --worker-context"
        )
    is_pod_group = POD.kind in worker.unlisted_kinds and any(m.in_pod_group for m in group.members)
    if is_pod_group or (reason is Reason.ORPHANED and worker.unlisted_kinds):
        kinds = ", ".join(worker.unlisted_kinds)
        return Hold(Guard.UNLISTED_KIND, f"{kinds} cannot be listed on the worker; run mkgc doctor")
    if reason is Reason.ORPHANED and worker.origin_may_be_shared:
        text = "Kueue's gcInterval is 0 and the origin is the default, so another manager may own it"
        return Hold(Guard.SHARED_ORIGIN, f"{text}; pass --origin")
    return None


def _counts_for_breaker(assessment: Assessment, group: OwnerGroup, state: EvaluationInput) -> bool:
    is_excluded = assessment.hold is not None and assessment.hold.guard is Guard.EXCLUDED_NAMESPACE
    return _is_linked(group, state) and not (is_excluded or assessment.kueue_dependency)


def _apply_breaker(
    assessment: Assessment, group: OwnerGroup, state: EvaluationInput, policy: Policy
) -> Assessment:
    is_running = evidence.is_running(group, state)
    is_confirmed = is_running is not None and any(
        m.uid in state.inspection.confirmed_uids for m in group.members
    )
    status = OrphanStatus.RUNNING if is_confirmed else OrphanStatus.UNCONFIRMED
    assessment = assessment._replace(orphan_status=OrphanStatus.IDLE if is_running is False else status)
    if state.breaker is BreakerState.CLOSED:
        return assessment
    if Guard.BREAKER in policy.overrides:
        return assessment._replace(override=Guard.BREAKER)
    if not is_confirmed:
        return assessment._replace(precondition="a live read has yet to confirm that", needs_inspection=True)
    if state.breaker is BreakerState.COUNTING:
        return assessment._replace(precondition="the worker's other orphans are still being counted")
    text = (
        f"the running orphans whose deletion mkgc did not observe exceed --max-orphans={policy.max_orphans}, "
        "as after a restore or with the wrong manager"
    )
    return assessment._replace(hold=assessment.hold or Hold(Guard.BREAKER, text))


def _apply_rollback(
    assessment: Assessment, group: OwnerGroup, state: EvaluationInput, policy: Policy
) -> Assessment:
    is_running = evidence.is_running(group, state)
    if is_running is False:
        return assessment
    if Guard.ROLLBACK in policy.overrides:
        return assessment._replace(override=assessment.override or Guard.ROLLBACK)
    if is_running is None:
        return assessment._replace(
            precondition="a live read has yet to show if it runs", needs_inspection=True
        )
    text = "the mirror is running and is newer than that state, so the manager may have been restored"
    return assessment._replace(hold=Hold(Guard.ROLLBACK, text))
