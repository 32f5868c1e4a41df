"""Builds the audit records about mirrors and Workloads, and notifies its observers of each."""

import time
from collections import Counter
from typing import Any

from msgspec import UNSET

from mkgc.audit.record import Event, ObjectRef, WorkloadRef
from mkgc.audit.writer import AuditLog, format_record_time
from mkgc.cache.manager_informers import ManagerInformers
from mkgc.kinds import WORKLOAD
from mkgc.model import Finding, Mirror, Reason, ReconcileKey, Rejection, Workload
from mkgc.policy.anomalies import Anomaly
from mkgc.policy.quota import StrandedQuota
from mkgc.remediation import CommandBuilder


class Observer:
    """Metrics and Events follow the audit records. An observer overrides what it needs."""

    def observe_mirror(self, event: Event, finding: Finding, detail: str) -> None:
        """`detail` is the record's error or finalizers."""

    def observe_deletion_end(self, key: ReconcileKey, worker: str) -> None: ...

    def observe_failure(self, worker: str, code: str) -> None:
        """Called for each failed attempt, although only the first is recorded."""

    def observe_rejection(self, workload: Workload, rejection: Rejection, workers: list[str]) -> None: ...

    def observe_release(self, workload: Workload, evidence: str) -> None: ...

    def observe_anomaly(self, anomaly: Anomaly, command: str) -> None: ...


class Recorder:
    def __init__(self, audit: AuditLog, manager: ManagerInformers, commands: CommandBuilder) -> None:
        self.commit = audit.commit
        self.observers: list[Observer] = []
        self.totals: Counter[Event] = Counter()
        self._audit = audit
        self._manager = manager
        self._commands = commands

    def record_mirror(self, event: Event, finding: Finding, **fields: Any) -> None:
        verdict, owner = finding.verdict, finding.owner
        if event is Event.HELD:
            fields |= {"guard": verdict.guard, "command": self._commands.build_for_hold(finding) or UNSET}
        elif event is Event.STUCK:
            fields["command"] = (
                self._commands.build_for_finalizers(finding.mirror, fields["finalizers"]) or UNSET
            )
        self._write(
            event,
            reason=verdict.reason,
            evidence=verdict.evidence,
            cluster=finding.mirror.worker,
            object=build_mirror_ref(finding.mirror),
            workload=WorkloadRef(
                finding.workload_name,
                owner.uid if owner else None,
                finding.local_queue or None,
                (owner.cluster_queue or None) if owner else None,
                finding.job_name or None,
            ),
            garbage_since=_format_monotonic_time(finding.garbage_since),
            admitted=finding.admitted,
            requests=dict(finding.requests),
            override=verdict.override or UNSET,
            **fields,
        )
        for observer in self.observers:
            observer.observe_mirror(
                event, finding, fields.get("error") or ", ".join(fields.get("finalizers", ()))
            )

    def finish_deletion(self, key: ReconcileKey, worker: str) -> None:
        for observer in self.observers:
            observer.observe_deletion_end(key, worker)

    def count_failure(self, worker: str, code: str) -> None:
        for observer in self.observers:
            observer.observe_failure(worker, code)

    def record_rejection(self, workload: Workload, rejection: Rejection, evidence: str) -> None:
        rejected_at = min(rejection.rejected_at - self._manager.status.clock_offset, time.monotonic())
        self._write_about_workload(
            Event.REJECTION,
            workload,
            reason=Reason.REJECTED,
            evidence=evidence,
            message=rejection.message,
            rejected_by=rejection.field_manager or None,
            rejection_id=workload.occurrence_id,
            garbage_since=_format_monotonic_time(rejected_at) if rejection.rejected_at else None,
        )

    def announce_rejection(self, workload: Workload, rejection: Rejection, workers: list[str]) -> None:
        for observer in self.observers:
            observer.observe_rejection(workload, rejection, workers)

    def record_quota(self, event: Event, stranded: StrandedQuota, evidence: str, error: str | None) -> None:
        command = self._commands.build_for_quota(stranded) if event is Event.QUOTA_STRANDED else ""
        self._write_about_workload(
            event,
            stranded.workload,
            reason=stranded.reason,
            evidence=evidence,
            error=error,
            command=command or UNSET,
        )
        for observer in self.observers if event is Event.QUOTA_RELEASED else ():
            observer.observe_release(stranded.workload, evidence)

    def record_anomaly(self, anomaly: Anomaly) -> None:
        command = self._commands.build_for_anomaly(anomaly)
        fields: dict[str, Any] = {
            "anomaly": anomaly.type,
            "evidence": anomaly.evidence,
            "cluster": anomaly.worker or None,
            "command": command,
            "garbage_since": _format_monotonic_time(anomaly.since),
        }
        if mirror := anomaly.mirror:
            fields |= {"object": build_mirror_ref(mirror), "requests": dict(mirror.requests)}
        if anomaly.workload:
            self._write_about_workload(Event.ANOMALY, anomaly.workload, **fields)
        elif mirror:
            reference = WorkloadRef(
                mirror.name, None, mirror.local_queue or None, None, mirror.job_name or None
            )
            self._write(Event.ANOMALY, workload=reference, **fields)
        for observer in self.observers:
            observer.observe_anomaly(anomaly, command)

    def _write_about_workload(self, event: Event, workload: Workload, /, **fields: Any) -> None:
        reference = WorkloadRef(
            workload.name,
            workload.uid,
            workload.local_queue or None,
            workload.cluster_queue or None,
            workload.job.name if workload.job else None,
        )
        defaults = {
            "object": build_workload_ref(workload, self._manager),
            "requests": dict(workload.requests),
        }
        self._write(event, workload=reference, **defaults | fields)

    def _write(self, event: Event, **fields: Any) -> None:
        self.totals[event] += 1
        self._audit.write(event, **fields)


def build_mirror_ref(mirror: Mirror) -> ObjectRef:
    return ObjectRef(
        mirror.resource.api_version, mirror.resource.kind, mirror.namespace, mirror.name, mirror.uid
    )


def build_workload_ref(workload: Workload, manager: ManagerInformers) -> ObjectRef:
    api_version = manager.resources[WORKLOAD.group_kind].api_version
    return ObjectRef(api_version, WORKLOAD.kind, workload.namespace, workload.name, workload.uid)


def _format_monotonic_time(monotonic_time: float) -> str:
    return format_record_time(time.time() - (time.monotonic() - monotonic_time))
