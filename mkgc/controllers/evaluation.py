"""Evaluates each changed key, records the states that need no request, and queues the rest."""

import time
from collections.abc import Callable, Hashable, Iterator

from mkgc.audit.record import Event
from mkgc.controllers.enforcement import Enforcement
from mkgc.controllers.recorder import Recorder
from mkgc.controllers.write_gate import WriteGate
from mkgc.model import DELIBERATE_GUARDS, Action, Guard, Reason, ReconcileKey, Workload
from mkgc.policy.anomalies import Anomaly, AnomalyType
from mkgc.policy.evaluator import Evaluation, Evaluator
from mkgc.policy.quota import is_excluded
from mkgc.policy.reasons import classify_workload
from mkgc.runtime.controller import Controller, Result
from mkgc.runtime.once import OnceSet
from mkgc.runtime.workqueue import WorkQueue

RECENT_REJECTION_SECONDS = 60.0
"""A rejection with nothing left to collect is recorded if it may have come during a change of leader."""
COVERED_ANOMALY_RECHECK_INTERVAL = 2.0


class EvaluationReconciler:
    def __init__(
        self,
        evaluator: Evaluator,
        enforcement: Enforcement,
        gate: WriteGate,
        recorder: Recorder,
        dispatch: Callable[[ReconcileKey, Evaluation], None],
        is_covered_by_release: Callable[[ReconcileKey, Workload], bool],
    ) -> None:
        """`dispatch` adds the key to the queues that have work for it."""
        self.controller = Controller("evaluation", WorkQueue[ReconcileKey](), self.reconcile)
        self._evaluator = evaluator
        self._enforcement = enforcement
        self._gate = gate
        self._recorder = recorder
        self._dispatch = dispatch
        self._is_covered_by_release = is_covered_by_release
        self._reported = OnceSet[ReconcileKey]()

    async def reconcile(self, key: ReconcileKey) -> Result:
        if not self._evaluator.store.manager_status.has_synced:
            return Result()
        now = time.monotonic()
        evaluation = self._evaluator.evaluate_key(key, now)
        anomalies = self.list_uncovered_anomalies(key, evaluation) if evaluation.anomalies else []
        tokens = [
            *self._report_rejections(key, evaluation, now),
            *self._report_holds(key, evaluation, now),
            *self._report_anomalies(key, anomalies),
        ]
        self._reported.retain(key, tokens)
        self._dispatch(key, evaluation)
        if len(anomalies) < len(evaluation.anomalies):
            recheck_at = now + COVERED_ANOMALY_RECHECK_INTERVAL
            return Result.requeue_at(min(recheck_at, evaluation.expires_at or recheck_at))
        return Result.requeue_at(evaluation.expires_at)

    def list_uncovered_anomalies(self, key: ReconcileKey, evaluation: Evaluation) -> list[Anomaly]:
        stranded_uids = {stranded.workload.uid for stranded in evaluation.stranded_quotas}
        return [
            anomaly
            for anomaly in evaluation.anomalies
            if not (
                anomaly.type is AnomalyType.EVICTION_STALLED
                and anomaly.workload
                and anomaly.workload.uid in stranded_uids
                and self._is_covered_by_release(key, anomaly.workload)
            )
        ]

    # Each of these yields the tokens of the states that still last.

    def _report_rejections(self, key: ReconcileKey, evaluation: Evaluation, now: float) -> Iterator[Hashable]:
        store = self._evaluator.store
        for entry in store.list_entries(key):
            workload = entry.workload
            rejection = workload.find_rejection(store.check_names) if workload else None
            if not (workload and rejection):
                continue
            record_token, event_token = (Event.REJECTION, workload.uid), ("notified", workload.uid)
            yield from (record_token, event_token)
            changed_at = workload.changed_at - store.manager_status.clock_offset
            is_relevant = entry.mirrors or workload.holds_quota or changed_at > now - RECENT_REJECTION_SECONDS
            if not (is_relevant and self._enforcement.targets.selects_workload(workload)):
                continue
            if self._is_new(key, record_token):
                evidence = classify_workload(workload, store.check_names).evidence
                self._recorder.record_rejection(workload, rejection, evidence)
            if not self._is_exempt(workload, evaluation) and self._is_new(key, event_token):
                assigned = [workload.cluster_name] if workload.cluster_name else []
                workers = list(entry.job_workers) or assigned or sorted({m.worker for m in entry.mirrors})
                self._recorder.announce_rejection(workload, rejection, workers)

    def _is_exempt(self, workload: Workload, evaluation: Evaluation) -> bool:
        """Whether the operator has chosen to leave this rejected Workload's garbage in place."""
        # There are no findings until the worker has been listed, so the manager's annotations are read too.
        worker = self._evaluator.store.workers.get(workload.cluster_name)
        return (
            workload.keep
            or bool(worker and worker.is_paused)
            or not self._enforcement.is_enforced(workload.namespace, Reason.REJECTED)
            or is_excluded(workload, self._evaluator.store, self._evaluator.policy)
            or any(finding.verdict.guard in DELIBERATE_GUARDS for finding in evaluation.findings)
        )

    def _report_holds(self, key: ReconcileKey, evaluation: Evaluation, now: float) -> Iterator[Hashable]:
        for finding in evaluation.findings:
            mirror, verdict = finding.mirror, finding.verdict
            # A duplicate looks live while the other worker is down, and a hold may wait for a live read.
            lasting_guards = [Guard.DUPLICATE] if verdict.action is Action.KEEP else list(Guard)
            if key in self._reported or verdict.guard:
                yield from ((mirror.worker, mirror.uid, guard) for guard in lasting_guards)
            is_due = verdict.guard and verdict.due_at is not None and verdict.due_at <= now
            if (
                is_due
                and self._enforcement.targets.selects_finding(finding)
                and self._is_new(key, (mirror.worker, mirror.uid, verdict.guard))
            ):
                self._recorder.record_mirror(Event.HELD, finding)

    def _report_anomalies(self, key: ReconcileKey, anomalies: list[Anomaly]) -> Iterator[Hashable]:
        for anomaly in anomalies:
            yield anomaly.identity
            is_selected = anomaly.workload is None or self._enforcement.targets.selects_workload(
                anomaly.workload
            )
            if is_selected and self._is_new(key, anomaly.identity):
                self._recorder.record_anomaly(anomaly)

    def _is_new(self, key: ReconcileKey, token: Hashable) -> bool:
        return self._gate.is_open() and self._reported.add(key, token)
