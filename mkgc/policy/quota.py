"""When a manager Workload's quota is stranded, and whether mkgc may release it."""

from collections.abc import Sequence

from msgspec import Struct

from mkgc.cache.entries import IndexEntry
from mkgc.cache.store import Store
from mkgc.kinds import JOB, JOB_KINDS
from mkgc.model import GARBAGE, KEEP_ANNOTATION, Mirror, Reason, Workload
from mkgc.policy.inputs import Policy
from mkgc.policy.reasons import classify_workload

KUEUE_REACTION_TIME = 1.5
"""Before 0.19.16 and 0.20.9, Kueue frees a deactivated job's quota this soon after deleting its mirror."""
REJECTED_REPORT_DELAY = 5.0
"""Kueue frees most quota itself, so even a rejected Workload's is reported as stranded only after this."""


class StrandedQuota(Struct, frozen=True, kw_only=True, gc=False):
    """Kueue frees quota when the manager's job looks inactive, which it can copy only from a mirror job."""

    workload: Workload
    reason: Reason
    obstacle: str
    """Why mkgc may not release it, or an empty string."""
    unreadable_workers: tuple[str, ...]
    recreated_jobs: tuple[Mirror, ...]
    """Jobs that Kueue created only to copy a status from. A live read has to show that they are idle."""
    unverified_workers: frozenset[str]
    """If no watch has reported the job, the workers on which a live read has to show it absent."""
    job_workers: frozenset[str]
    """Where the job is known to have run."""
    release_at: float
    report_at: float
    """Both are on the monotonic clock."""


def awaits_release(workload: Workload | None, check_names: frozenset[str]) -> bool:
    if not (workload and workload.evicted and workload.holds_quota and workload.job):
        return False
    if workload.terminating or check_names.isdisjoint(workload.checks):
        return False
    kind = JOB_KINDS.get(workload.job.group_kind)
    return kind is None or kind.build_inactive_patch is not None or bool(workload.pod_names)


def is_excluded(workload: Workload, store: Store, policy: Policy) -> bool:
    reason = classify_workload(workload, store.check_names).reason
    return workload.namespace in policy.excluded_namespaces or (
        reason in GARBAGE and reason not in policy.reasons
    )


def find_stranded_quota(
    entry: IndexEntry,
    siblings: Sequence[IndexEntry],
    store: Store,
    policy: Policy,
    evicted_since: float,
    job_gone_since: float,
) -> StrandedQuota | None:
    """For a Workload that `awaits_release`. None while its job is on a readable worker."""
    workload = entry.workload
    assert workload
    assert workload.job
    if is_excluded(workload, store, policy):
        return None
    if any(s.workload and s.workload.holds_quota and not s.workload.evicted for s in siblings):
        return None
    kind = workload.job.group_kind
    readable = {name for name, worker in store.workers.items() if worker.status.has_synced_kind(kind)}
    jobs = [(sibling, mirror) for sibling in siblings for mirror in sibling.mirrors if not mirror.is_workload]
    recreated = tuple(job for sibling, job in jobs if job.worker in readable and _is_recreated(job, sibling))
    locations = {job.worker for _, job in jobs if job not in recreated}
    if locations & readable:
        return None
    seen_on = {name for sibling in siblings for name in sibling.job_workers}
    assigned = {workload.cluster_name} - {""}
    locations |= assigned - seen_on if seen_on or assigned else {*store.workers, *store.unwatched_names}
    locations |= {sibling.lost_location for sibling in siblings if sibling.lost_location}
    locations -= readable
    # A worker that is still being listed is no obstacle yet.
    if any(not store.workers[name].status.is_settled for name in locations & store.workers.keys()):
        return None
    reason = classify_workload(workload, store.check_names).reason
    release_at = report_at = evicted_since + policy.grace
    if reason is Reason.REJECTED:
        release_at, report_at = evicted_since, min(report_at, evicted_since + REJECTED_REPORT_DELAY)
    elif not workload.active and not _kueue_resets_status(workload, store, readable):
        release_at = min(release_at, job_gone_since + KUEUE_REACTION_TIME)
    return StrandedQuota(
        workload=workload,
        reason=Reason.WITHDRAWN if reason is Reason.LIVE else reason,
        obstacle=_describe_obstacle(workload, locations),
        unreadable_workers=tuple(sorted(locations)),
        recreated_jobs=recreated,
        unverified_workers=frozenset(() if seen_on else (assigned or readable) & readable),
        job_workers=frozenset(seen_on | assigned),
        release_at=release_at,
        report_at=report_at,
    )


def _kueue_resets_status(workload: Workload, store: Store, readable: set[str]) -> bool:
    """Current Kueue does so only for a non-elastic batch Job, and only while it reaches every worker."""
    assert workload.job
    is_plain_job = workload.job.group_kind == JOB.group_kind and not workload.shares_job
    return is_plain_job and readable >= store.workers.keys()


def _is_recreated(job: Mirror, entry: IndexEntry) -> bool:
    """Kueue before 0.16.6 creates these one after another, with no gap, until the quota is free."""
    return (
        job.is_job
        and entry.job_was_deleted
        and any(
            mirror.is_workload and mirror.worker == job.worker and not mirror.active
            for mirror in entry.mirrors
        )
    )


def _describe_obstacle(workload: Workload, locations: set[str]) -> str:
    assert workload.job
    if locations:
        return f"the job may be on {', '.join(sorted(locations))}, which mkgc cannot read"
    if workload.keep:
        return f'the manager Workload has the annotation {KEEP_ANNOTATION}: "true"; remove it'
    if workload.pod_names:
        return (
            "Kueue before 0.20.11 and 0.21.2 counts a pod group as active while its manager pods keep "
            "the phase Running, and mkgc does not write pod status"
        )
    if workload.job.group_kind not in JOB_KINDS:
        return f"mkgc does not know the status of a {workload.job.kind}; mark the job inactive, or delete it"
    return ""
