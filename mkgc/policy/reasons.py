"""Why a group of mirrors is garbage or live. docs/rules.md has the same table."""

from typing import NamedTuple

from mkgc.model import Completion, Reason, Workload
from mkgc.policy.inputs import EvaluationInput
from mkgc.policy.ownership import OwnerGroup


class Cause(NamedTuple):
    reason: Reason
    evidence: str
    since: float = 0
    """When it arose, on the manager's clock. 0 if the manager has no timestamp for it."""


_LIVE = Cause(Reason.LIVE, "the manager Workload holds quota")
_ABSENT = Cause(Reason.ORPHANED, "the manager has no such Workload")


def classify_workload(owner: Workload | None, check_names: frozenset[str]) -> Cause:
    if owner is None:
        return _ABSENT
    if owner.terminating:
        return Cause(Reason.ORPHANED, "the manager Workload is being deleted", owner.ended_at)
    if owner.rejections and (rejection := owner.find_rejection(check_names)):
        suffix = f": {rejection.message}" if rejection.message else ", and the Workload is still deactivated"
        return Cause(Reason.REJECTED, f"check {rejection.check} was Rejected{suffix}", rejection.rejected_at)
    if owner.finished:
        return Cause(Reason.FINISHED, "the manager Workload is Finished", owner.ended_at)
    if not owner.active:
        evicted_at = owner.lost_quota_at if owner.evicted else 0
        return Cause(Reason.WITHDRAWN, "the manager Workload is deactivated", evicted_at or 0)
    if owner.holds_quota:
        return _LIVE
    if owner.lost_quota_at is not None:
        evidence = "the manager Workload was evicted or put on hold, and holds no quota"
        return Cause(Reason.WITHDRAWN, evidence, owner.lost_quota_at)
    return Cause(Reason.ORPHANED, "the manager Workload holds no quota and was never evicted")


def classify_group(group: OwnerGroup, state: EvaluationInput) -> Cause:
    """Among the Workloads of a shared job, a live one decides, then a rejected one, then the newest."""
    if len(group.owners) <= 1:
        owner = group.owners[0] if group.owners else None
        cause = _classify_owner(owner, group, state)
        if not (owner and owner.shares_job):
            return cause
    causes = [(owner, _classify_owner(owner, group, state)) for owner in group.owners]
    for owner, cause in causes:
        if cause.reason is Reason.LIVE:
            return Cause(Reason.LIVE, f"Workload {owner.name} of the same job holds quota")
    for _, cause in causes:
        if cause.reason is Reason.REJECTED:
            return cause
    for owner, cause in causes:
        is_pending = owner.is_replacement and cause.reason is Reason.ORPHANED and not owner.terminating
        if is_pending and any(mirror.workload_name != owner.name for mirror in group.members):
            return Cause(Reason.LIVE, f"Workload {owner.name} is about to take the job over")
    return max(causes, key=lambda pair: pair[0].changed_at)[1]


def _classify_owner(owner: Workload | None, group: OwnerGroup, state: EvaluationInput) -> Cause:
    """Add the deadlock: an eviction waits for a job status that Kueue will not copy from these mirrors."""
    cause = classify_workload(owner, state.worker.check_names)
    if not (cause is _LIVE and owner and owner.evicted):
        return cause
    mirror_workloads = group.mirror_workloads
    if any(m.name == owner.name and m.completion is Completion.OUT_OF_SYNC for m in mirror_workloads):
        state_on_worker = "its mirror Workload is Finished with no result"
    elif not mirror_workloads:
        state_on_worker = "its job has no mirror Workload"
    else:
        return cause
    evidence = f"the manager Workload is Evicted and holds quota, and {state_on_worker}"
    return Cause(Reason.WITHDRAWN, evidence, owner.lost_quota_at or 0)


def find_kueue_dependency(group: OwnerGroup, state: EvaluationInput) -> str:
    """Return why Kueue still needs these mirrors, or an empty string."""
    names = set()
    for owner in group.owners:
        rejection = owner.find_rejection(state.worker.check_names)
        if owner.holds_quota and not owner.terminating and not (rejection and rejection.is_current):
            names.add(owner.name)
    if not names:
        return ""
    mirror_workloads = [mirror for mirror in group.mirror_workloads if mirror.name in names]
    completions = {mirror.completion for mirror in mirror_workloads}
    if Completion.RESULT in completions:
        return "Kueue has not copied the job's result to the manager yet"
    if any(not m.active and m.completion is not Completion.OUT_OF_SYNC for m in mirror_workloads):
        return "Kueue syncs the job's status through an inactive mirror Workload until it frees the quota"
    if group.has_grouped_pods and Completion.OUT_OF_SYNC not in completions:
        return "a pod group is deleted only after Kueue has freed its quota"
    return ""
