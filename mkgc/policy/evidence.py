"""Whether mirrors are running, and whether the manager's state is positive evidence against them."""

from mkgc.model import ORPHAN_FINALIZER, Completion, Mirror, Reason
from mkgc.policy.inputs import EvaluationInput
from mkgc.policy.ownership import OwnerGroup
from mkgc.policy.reasons import Cause

ROLLBACK_TOLERANCE = 5.0
"""Covers timestamps in whole seconds on two clocks, and a dispatch that races with a rejection."""
LATE_DISPATCH_TOLERANCE = 30.0


def is_running(group: OwnerGroup, state: EvaluationInput) -> bool | None:
    """None if that depends on a job that no live read has shown in its current version."""
    if mirror_workloads := group.mirror_workloads:
        return any(_is_workload_running(mirror, state) for mirror in mirror_workloads)
    inspection = state.inspection
    jobs = [job for job in list_inspected_jobs(group) if (job.uid, job.version) not in inspection.idle_jobs]
    if any(job.uid in inspection.running_uids for job in jobs):
        return True
    return None if jobs else False


def list_inspected_jobs(group: OwnerGroup) -> list[Mirror]:
    """Return the jobs that only a live read can show to be idle."""
    if group.mirror_workloads:
        return []
    # With the orphan finalizer its pods keep running, and a second DELETE would end them.
    return [job for job in group.members if not job.terminating or ORPHAN_FINALIZER in job.finalizers]


def is_unobserved_orphan(group: OwnerGroup, cause: Cause, state: EvaluationInput) -> bool:
    if cause.reason is not Reason.ORPHANED:
        return False
    running = [mirror for mirror in group.mirror_workloads if _is_workload_running(mirror, state)]
    # One deleted replica of a shared job is no evidence about the others.
    if any(find_deletion_time(mirror, state) is None for mirror in running):
        return True
    if any(owner.terminating for owner in group.owners):
        return False
    return all(find_deletion_time(mirror, state) is None for mirror in group.related)


def find_deletion_time(mirror: Mirror, state: EvaluationInput) -> float | None:
    """Return when the deletion of the mirror's Workload was observed, on the monotonic clock."""
    created_at = mirror.created_at - state.worker.clock_offset
    for name in mirror.workload_names or [mirror.shared_job_key]:
        owner = state.workloads.get(name)
        if owner and owner.terminating:
            return owner.ended_at - state.worker.manager_clock_offset
        deleted_at = state.deletion_times.get(name)
        # A much younger mirror belongs to a later Workload of that name.
        if deleted_at is not None and created_at <= deleted_at + LATE_DISPATCH_TOLERANCE:
            return deleted_at
    return None


def is_newer_than_manager(group: OwnerGroup, cause: Cause, state: EvaluationInput) -> bool:
    """Kueue creates mirrors only for a Workload with quota, so the manager has lost a later state."""
    if not group.owners:
        return False
    transitioned_at = max(owner.transitioned_at for owner in group.owners)
    if not transitioned_at and cause.reason is Reason.ORPHANED:
        return False
    created_at = max(mirror.created_at for mirror in group.related) - state.worker.clock_offset
    return created_at > transitioned_at - state.worker.manager_clock_offset + ROLLBACK_TOLERANCE


def _is_workload_running(mirror: Mirror, state: EvaluationInput) -> bool:
    if mirror.completion is Completion.RESULT:
        owner = state.workloads.get(mirror.name)
        return not (owner and owner.finished)
    return mirror.admitted
