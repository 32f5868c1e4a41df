"""Connects the queues: evaluation feeds inspection, quota, and one deletion queue for each worker."""

from collections.abc import Iterator
from typing import NamedTuple

import anyio
from anyio.abc import TaskGroup

from mkgc.audit.writer import AuditLog
from mkgc.cache.clusters import ClusterSet
from mkgc.cache.entries import Worker
from mkgc.controllers.deletion import DeletionReconciler
from mkgc.controllers.enforcement import Enforcement
from mkgc.controllers.evaluation import EvaluationReconciler
from mkgc.controllers.inspection import Inspector
from mkgc.controllers.live_reader import LiveReader
from mkgc.controllers.quota import QuotaReconciler
from mkgc.controllers.recorder import Recorder
from mkgc.controllers.worker_status import WorkerStatusReporter
from mkgc.controllers.write_gate import WriteGate
from mkgc.model import Action, ReconcileKey
from mkgc.policy.anomalies import Anomaly
from mkgc.policy.evaluator import Evaluation, Evaluator
from mkgc.runtime.controller import Controller
from mkgc.runtime.priority_gate import PriorityGate
from mkgc.runtime.workqueue import WorkQueue


class DeletionController(NamedTuple):
    reconciler: DeletionReconciler
    controller: Controller[ReconcileKey]
    cancel_scope: anyio.CancelScope


def get_concurrency_limit(worker_count: int) -> int:
    """The deletions in flight on each worker. Fewer in a large fleet, since each reads the one manager."""
    return min(max(128 // worker_count, 12), 32)


class ControllerSet:
    def __init__(
        self,
        clusters: ClusterSet,
        evaluator: Evaluator,
        enforcement: Enforcement,
        gate: WriteGate,
        recorder: Recorder,
        audit: AuditLog,
    ) -> None:
        live_reader = LiveReader(clusters, evaluator)
        priority_gate = PriorityGate(
            lambda: any(d.controller.queue.active_count for d in self.deletions.values())
        )
        self._dependencies = (evaluator, enforcement, gate, live_reader, recorder, priority_gate)
        self._clusters = clusters
        self._evaluator = evaluator
        self._task_group: TaskGroup
        self._worker_status = WorkerStatusReporter(clusters.store, audit)
        self.deletions: dict[str, DeletionController] = {}
        self.quota = QuotaReconciler(clusters, *self._dependencies)
        self.inspector = Inspector(enforcement.settings, clusters, evaluator, live_reader)
        self.evaluation = EvaluationReconciler(
            evaluator, enforcement, gate, recorder, self._dispatch, self.quota.covers_workload
        )

    @property
    def is_busy(self) -> bool:
        """Whether anything that is due has yet to be done."""
        controllers = (self.evaluation.controller, self.inspector.controller, self.quota.controller)
        return (
            any(controller.is_busy for controller in controllers)
            or any(deletion.controller.is_busy for deletion in self.deletions.values())
            or self._clusters.is_finding_orphaned_pods
        )

    def iterate_anomalies(self) -> Iterator[Anomaly]:
        for key, evaluation in self._evaluator.evaluations.items():
            if evaluation.anomalies:
                yield from self.evaluation.list_uncovered_anomalies(key, evaluation)

    async def run(self) -> None:
        try:
            async with anyio.create_task_group() as self._task_group:
                self._evaluator.subscribers.append(self.evaluation.controller.queue.add)
                self._clusters.store.status_subscribers.append(self._handle_status_change)
                self._clusters.removal_subscribers.append(self._stop_deletions)
                for reconciler in (self._worker_status, self.evaluation, self.inspector, self.quota):
                    self._task_group.start_soon(reconciler.controller.run)
                self._clusters.store.notify_status_change()
        finally:
            self._clusters.store.status_subscribers.remove(self._handle_status_change)
            self._clusters.removal_subscribers.remove(self._stop_deletions)
            for deletion in self.deletions.values():
                deletion.reconciler.tracker.close()
            await self.quota.close()

    async def drain(self) -> None:
        """Wait for the requests in flight. The write gate must be closed first."""
        for controller in [
            self.quota.controller,
            *(deletion.controller for deletion in self.deletions.values()),
        ]:
            await controller.drain()

    def _dispatch(self, key: ReconcileKey, evaluation: Evaluation) -> None:
        due_workers = {f.mirror.worker for f in evaluation.findings if f.verdict.action is Action.DELETE}
        for name, deletion in self.deletions.items():
            if name in due_workers or key in deletion.reconciler.tracker.deletions:
                deletion.controller.queue.add(key)
        for name in evaluation.workers_to_inspect:
            self.inspector.controller.queue.add((name, key))
        if evaluation.stranded_quotas or key in self.quota.releases:
            self.quota.controller.queue.add(key)

    def _handle_status_change(self) -> None:
        self._worker_status.queue_all()
        for name, worker in self._clusters.workers.items():
            if name not in self.deletions:
                reconciler = DeletionReconciler(worker, *self._dependencies)
                queue = WorkQueue[ReconcileKey](get_group=lambda key: key[0])
                self.deletions[name] = DeletionController(
                    reconciler,
                    Controller(f"deletion on {name}", queue, reconciler.reconcile),
                    anyio.CancelScope(),
                )
                self._task_group.start_soon(self._run_deletions, self.deletions[name])
            reconciler, controller, _ = self.deletions[name]
            controller.queue.concurrency = get_concurrency_limit(len(self._clusters.workers))
            # No evaluation queues a key whose mirrors left the cache during an outage.
            for key in reconciler.tracker.deletions if worker.worker.is_usable else ():
                controller.queue.add(key)
        for key in self.quota.releases:
            self.quota.controller.queue.add(key)

    async def _run_deletions(self, deletion: DeletionController) -> None:
        with deletion.cancel_scope:
            await deletion.controller.run()
        deletion.reconciler.tracker.abandon("the worker was removed")

    def _stop_deletions(self, worker: Worker) -> None:
        self._worker_status.report_removal(worker)
        self.deletions.pop(worker.name).cancel_scope.cancel()
