"""Decides which Workload a job belongs to when its label and its annotation name different ones."""

from collections.abc import Mapping

from mkgc.model import Mirror, Workload


def resolve_workload_name(mirror: Mirror, workloads: Mapping[str, Workload]) -> str:
    """Kueue writes either the label or the annotation, and copies the other from the tenant's job."""
    if not mirror.alternate_workload_name:
        return mirror.workload_name
    named = [workloads[name] for name in mirror.workload_names if name in workloads]
    candidates = (
        [workload for workload in named if _is_workload_of(workload, mirror)]
        # A job deleted with --cascade=orphan leaves its Workload with no owner.
        or [workload for workload in named if not workload.job]
        # A pod can reach the worker before it is an owner of its group's Workload.
        or [workload for workload in named if workload.pod_names and mirror.in_pod_group]
    )
    if candidates:
        return max(candidates, key=_get_precedence).name
    return next((name for name in mirror.workload_names if name not in workloads), "")


def _get_precedence(workload: Workload) -> tuple[bool, bool, bool, float]:
    """Between the Workloads of two jobs of one name, prefer the one that keeps the job, then the newer."""
    is_reserved = workload.holds_quota and workload.active and not workload.terminating
    return (
        bool(workload.decode_error),
        is_reserved,
        is_reserved and not workload.rejections,
        workload.changed_at,
    )


def _is_workload_of(workload: Workload, job: Mirror) -> bool:
    if workload.decode_error:
        return True
    if job.is_orphaned_pod:
        return workload.job is not None and workload.job.name == job.job_name
    if not workload.job or workload.job.group_kind != job.resource.group_kind:
        return False
    return workload.job.name == job.name or job.name in workload.pod_names
