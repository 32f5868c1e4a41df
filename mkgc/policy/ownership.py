"""Partitions the mirrors of one key on one worker into groups that are kept or deleted together."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from mkgc.cache.workload_names import resolve_workload_name
from mkgc.model import Completion, Mirror, Workload
from mkgc.policy.inputs import EvaluationInput


class OwnerGroup(Struct, frozen=True, gc=False):
    members: Sequence[Mirror]
    owners: Sequence[Workload]
    related: Sequence[Mirror]
    """The members, and any mirror of a shared job that may belong to these owners too."""

    @property
    def mirror_workloads(self) -> list[Mirror]:
        return [mirror for mirror in self.related if mirror.is_workload]

    @property
    def has_grouped_pods(self) -> bool:
        return any(mirror.in_pod_group and not mirror.is_workload for mirror in self.related)


def build_groups(state: EvaluationInput) -> list[OwnerGroup]:
    workloads = state.workloads
    members_by_link: dict[tuple[str, str, str], list[Mirror]] = {}
    for mirror in state.mirrors:
        members_by_link.setdefault(_get_link(mirror, workloads), []).append(mirror)
    groups = []
    for (job_uid, shared_job_key, name), members in members_by_link.items():
        if not (job_uid or shared_job_key):
            groups.append(OwnerGroup(members, [workloads[name]] if name in workloads else [], members))
            continue
        owners = [w for w in workloads.values() if _belongs_to_job(w, job_uid, shared_job_key)]
        names = {owner.name for owner in owners}
        related = [m for m in state.mirrors if m.workload_name in names or m.workload_name not in workloads]
        groups += _detach_leaked_workloads(OwnerGroup(members, owners, related), workloads)
    return groups


def list_copies(state: EvaluationInput) -> tuple[Mirror, ...]:
    """Return the jobs on other workers that are the same job as one on this worker."""
    if not state.jobs_elsewhere:
        return ()
    links = {(m.workload_name, m.origin_uid) for m in state.mirrors if m.is_job and not m.terminating}
    # One cluster that is registered under two names shows the same UIDs.
    uids = {mirror.uid for mirror in state.mirrors}
    return tuple(
        job
        for job in state.jobs_elsewhere
        if not job.terminating and job.uid not in uids and (job.workload_name, job.origin_uid) in links
    )


def _get_link(mirror: Mirror, workloads: Mapping[str, Workload]) -> tuple[str, str, str]:
    """Return one of the manager job's UID, the shared job's key and the Workload's name."""
    name = resolve_workload_name(mirror, workloads)
    owner = workloads.get(name)
    job = owner.job if owner and (owner.shares_job or mirror.shared_job_key) else None
    if job_uid := job.uid if job else mirror.origin_uid:
        return job_uid, "", ""
    # Only a UID ties Workloads to a job. With the mirror's own Workload gone, a name can only keep it longer.
    return ("", mirror.shared_job_key, "") if mirror.shared_job_key and not owner else ("", "", name)


def _belongs_to_job(workload: Workload, job_uid: str, shared_job_key: str) -> bool:
    if workload.job is None:
        # If not even its owner can be decoded, it may belong to any job.
        return bool(workload.decode_error)
    return workload.job.uid == job_uid or (
        workload.shares_job and workload.job.qualified_name == shared_job_key
    )


def _detach_leaked_workloads(group: OwnerGroup, workloads: Mapping[str, Workload]) -> list[OwnerGroup]:
    """A live Workload keeps a shared job, but not the mirror Workload of a sibling that holds no quota."""
    live_names = {owner.name for owner in group.owners if owner.is_in_use}
    if not live_names:
        return [group]
    jobs = [mirror for mirror in group.related if mirror.is_job]
    # An elastic job runs on its old slice until it names a live one that the worker has admitted.
    admitted_names = live_names & {m.name for m in group.mirror_workloads if m.admitted}
    if any(job.workload_name and admitted_names.isdisjoint(job.workload_names) for job in jobs):
        return [group]
    kept, detached = [], []
    for mirror in group.members:
        owner = workloads.get(mirror.name)
        is_needed = owner is not None and (owner.holds_quota or bool(owner.decode_error))
        if mirror.is_workload and mirror.completion is Completion.NONE and not is_needed:
            detached.append(OwnerGroup([mirror], [owner] if owner else [], [mirror]))
        else:
            kept.append(mirror)
    return [*detached, OwnerGroup(kept, group.owners, group.related)] if kept else detached
