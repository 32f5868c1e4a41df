"""Inconsistent states that deleting must not resolve. They cover what no verdict or release reports."""

from collections.abc import Iterator, Sequence
from enum import StrEnum

from msgspec import Struct

from mkgc.cache.entries import IndexEntry
from mkgc.cache.store import Store
from mkgc.model import Action, Finding, Mirror, Workload
from mkgc.policy.inputs import Policy
from mkgc.policy.quota import is_excluded


class AnomalyType(StrEnum):
    EVICTION_STALLED = "eviction_stalled"
    CLUSTER_MISMATCH = "cluster_mismatch"
    WORKER_UNREGISTERED = "worker_unregistered"


class Anomaly(Struct, frozen=True, gc=False):
    type: AnomalyType
    evidence: str
    workload: Workload | None
    worker: str = ""
    mirror: Mirror | None = None
    """Set if the anomaly is about a mirror Workload, not about the manager's."""
    since: float = 0
    """When it began, on the monotonic clock."""

    @property
    def identity(self) -> tuple[str, str]:
        subject = self.mirror or self.workload
        assert subject
        return self.type, subject.uid


def detect_anomalies(
    entry: IndexEntry, findings: Sequence[Finding], store: Store, policy: Policy
) -> list[Anomaly]:
    """`since` is set from timestamps. The caller waits for --stuck-after."""
    workload = entry.workload
    if workload and (workload.decode_error or is_excluded(workload, store, policy)):
        return []
    # A `delete` or a `hold` has records of its own.
    reported_uids = {f.mirror.uid for f in findings if f.verdict.action in (Action.DELETE, Action.HOLD)}
    is_reported = any(mirror.uid in reported_uids for mirror in entry.mirrors)
    anomalies = []
    if workload and workload.holds_quota and not store.check_names.isdisjoint(workload.checks):
        since = workload.changed_at - store.manager_status.clock_offset
        for anomaly_type, evidence, worker in _check_workload(workload, entry.mirrors, store):
            if anomaly_type is AnomalyType.WORKER_UNREGISTERED or not is_reported:
                anomalies.append(Anomaly(anomaly_type, evidence, workload, worker, since=since))
    elif workload and workload.is_replacement and _runs_without_quota(workload, findings, store):
        evidence = "the elastic job runs with no quota, and is kept only for this queued replacement"
        since = workload.changed_at - store.manager_status.clock_offset
        anomalies.append(Anomaly(AnomalyType.EVICTION_STALLED, evidence, workload, since=since))
    for mirror in () if anomalies else entry.mirrors:
        if mirror.evicting_since is not None and mirror.uid not in reported_uids:
            since = mirror.evicting_since - store.workers[mirror.worker].status.clock_offset
            evidence = f"the mirror Workload on {mirror.worker} is Evicted and still holds quota there"
            anomalies.append(
                Anomaly(AnomalyType.EVICTION_STALLED, evidence, workload, mirror.worker, mirror, since)
            )
    return [a for a in anomalies if a.mirror is None or store.workers[a.worker].is_usable]


def _runs_without_quota(replacement: Workload, findings: Sequence[Finding], store: Store) -> bool:
    kept = [f for f in findings if f.mirror.is_job and f.verdict.action is Action.KEEP]
    if not kept or replacement.finished:
        return False
    return not any(entry.workload and entry.workload.holds_quota for entry in store.list_entries(kept[0].key))


def _check_workload(
    workload: Workload, mirrors: Sequence[Mirror], store: Store
) -> Iterator[tuple[AnomalyType, str, str]]:
    """Yield the type, the evidence and the worker, for a Workload that holds quota."""
    assigned = workload.cluster_name
    job_workers = sorted({mirror.worker for mirror in mirrors if mirror.is_job and not mirror.terminating})
    admitted_on = {mirror.worker for mirror in mirrors if mirror.admitted}
    if state := _describe_withdrawal(workload, store):
        location = f", and its job is still on {', '.join(job_workers)}" if job_workers else ""
        evidence = f"the manager Workload is {state} and still holds quota{location}"
        yield AnomalyType.EVICTION_STALLED, evidence, job_workers[0] if job_workers else ""
    elif unregistered := [n for n in (assigned, *job_workers) if n and n not in store.registered_names]:
        evidence = f"the Workload holds quota for {unregistered[0]}, which has no MultiKueueCluster"
        yield AnomalyType.WORKER_UNREGISTERED, evidence, unregistered[0]
    elif assigned and job_workers and assigned not in job_workers:
        evidence = f"the job runs on {', '.join(job_workers)}, but status.clusterName is {assigned}"
        yield AnomalyType.CLUSTER_MISMATCH, evidence, job_workers[0]
    elif (worker := store.workers.get(assigned)) and worker.is_usable and assigned not in admitted_on:
        evidence = f"status.clusterName is {assigned}, which has no admitted mirror Workload"
        yield AnomalyType.CLUSTER_MISMATCH, evidence, assigned


def _describe_withdrawal(workload: Workload, store: Store) -> str:
    states = {
        "Evicted": workload.evicted,
        "being deleted": workload.terminating,
        "rejected": workload.find_rejection(store.check_names) is not None,
        "deactivated": not workload.active,
    }
    return next((state for state, applies in states.items() if applies), "")
