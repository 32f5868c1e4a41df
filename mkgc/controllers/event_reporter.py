"""Turns audit records into Kubernetes Events on the manager. A dry run writes none."""

from typing import Literal

import msgspec

from mkgc.audit.record import Event, ObjectRef
from mkgc.cache.manager_informers import ManagerInformers
from mkgc.controllers.enforcement import Enforcement
from mkgc.controllers.recorder import Observer, build_workload_ref
from mkgc.kube.event_recorder import EventRecorder
from mkgc.kueue.names import MULTIKUEUE_CLUSTER
from mkgc.model import DELIBERATE_GUARDS, Finding, Guard, Mirror, ReconcileKey, Rejection, Workload
from mkgc.policy.anomalies import Anomaly
from mkgc.text import pluralize, truncate

type EventType = Literal["Normal", "Warning"]

CHECK_MESSAGE_LIMIT = 600
SILENT_GUARDS = DELIBERATE_GUARDS | {Guard.NOT_MANAGER}
"""Nothing is written to a cluster that is not a manager."""


class EventReporter(Observer):
    def __init__(self, events: EventRecorder, manager: ManagerInformers, enforcement: Enforcement) -> None:
        self._events = events
        self._manager = manager
        self._enforcement = enforcement
        self._deleted: dict[tuple[str, ReconcileKey], list[Finding]] = {}
        """By worker and key, what has been deleted since the last Event."""

    def observe_mirror(self, event: Event, finding: Finding, detail: str) -> None:
        if not self._enforcement.is_finding_enforced(finding):
            return
        mirror, name = finding.mirror, _describe_mirror(finding.mirror)
        if event is Event.DELETED:
            self._deleted.setdefault((mirror.worker, finding.key), []).append(finding)
            self._events.postpone()
        elif event is Event.HELD and finding.verdict.guard not in SILENT_GUARDS:
            self._add_about_mirror("Warning", "MirrorHeld", finding, f"Held {name}", finding.verdict.evidence)
        elif event is Event.FAILED:
            self._add_about_mirror("Warning", "MirrorDeleteFailed", finding, f"Cannot delete {name}", detail)
        elif event is Event.STUCK:
            cause = (
                f"it is terminating, with the finalizers {detail}" if detail else "it is still terminating"
            )
            self._add_about_mirror("Warning", "MirrorStuck", finding, f"Deleted {name}", cause)

    def observe_deletion_end(self, key: ReconcileKey, worker: str) -> None:
        if findings := self._deleted.pop((worker, key), None):
            first = findings[0]
            names = " and ".join(_describe_mirror(finding.mirror) for finding in findings[:2])
            if len(findings) > 2:
                names = f"{pluralize(len(findings), 'mirror')} of {key[0]}/{first.workload_name}"
            self._add_about_mirror(
                "Normal", "MirrorDeleted", first, f"Deleted {names}", first.verdict.evidence
            )

    def observe_rejection(self, workload: Workload, rejection: Rejection, workers: list[str]) -> None:
        """The Event is on the job, which is what its owner describes."""
        if job := workload.job:
            author = f" by {rejection.field_manager}" if rejection.field_manager else ""
            message = f": {truncate(rejection.message, CHECK_MESSAGE_LIMIT)}" if rejection.message else ""
            location = f" It was dispatched to {', '.join(workers)}." if workers else ""
            note = f"Admission check {rejection.check} was set to Rejected{author}{message}.{location}"
            regarding = ObjectRef(job.api_version, job.kind, workload.namespace, job.name, job.uid)
            self._add("Warning", "MultiKueueRejected", regarding, note, workload.occurrence_id)

    def observe_release(self, workload: Workload, evidence: str) -> None:
        regarding = build_workload_ref(workload, self._manager)
        self._add("Normal", "QuotaReleased", regarding, evidence, _get_occurrence(workload))

    def observe_anomaly(self, anomaly: Anomaly, command: str) -> None:
        subject = anomaly.workload or anomaly.mirror
        assert subject
        regarding = self._find_subject(anomaly.workload, anomaly.worker)
        if regarding and self._enforcement.is_namespace_enforced(subject.namespace):
            note = f"{anomaly.type} of {subject.namespace}/{subject.name}: {anomaly.evidence}. Run: {command}"
            occurrence = f"{anomaly.identity} {anomaly.workload and anomaly.workload.transitioned_at}"
            self._add("Warning", "MultiKueueAnomaly", regarding, note, occurrence)

    def _add_about_mirror(
        self, event_type: EventType, reason: str, finding: Finding, summary: str, cause: str
    ) -> None:
        """One Event of each reason for each Workload and worker, however often Kueue re-creates a mirror."""
        mirror, owner = finding.mirror, finding.owner
        if regarding := self._find_subject(owner, mirror.worker):
            occurrence = _get_occurrence(owner) if owner else f"{mirror.namespace}/{finding.workload_name}"
            note = f"{summary} on {mirror.worker}: {cause}"
            self._add(event_type, reason, regarding, note, f"{occurrence} {mirror.worker}")

    def _find_subject(self, owner: Workload | None, worker_name: str) -> ObjectRef | None:
        """Return the manager Workload, or else the worker's MultiKueueCluster."""
        if owner:
            return build_workload_ref(owner, self._manager)
        worker, resource = (
            self._enforcement.store.workers.get(worker_name),
            self._manager.resources[MULTIKUEUE_CLUSTER],
        )
        return (
            ObjectRef(resource.api_version, resource.kind, "", worker.name, worker.uid)
            if worker and worker.uid
            else None
        )

    def _add(
        self, event_type: EventType, reason: str, regarding: ObjectRef, note: str, occurrence: str
    ) -> None:
        self._events.add(event_type, reason, msgspec.to_builtins(regarding), note, occurrence)


def _get_occurrence(workload: Workload) -> str:
    """A Workload can be preempted many times in one activation."""
    return f"{workload.occurrence_id} {'' if workload.rejections else workload.lost_quota_at}"


def _describe_mirror(mirror: Mirror) -> str:
    return f"{mirror.resource.kind} {mirror.namespace}/{mirror.name}"
