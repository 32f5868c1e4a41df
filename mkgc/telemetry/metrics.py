"""The metrics. Gauges are computed at each scrape, so a series disappears with its worker."""

import time
from collections import Counter as Tally
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from mkgc.audit.record import Event
from mkgc.audit.writer import AuditLog
from mkgc.cache.entries import Worker
from mkgc.controllers.controller_set import ControllerSet
from mkgc.controllers.enforcement import Enforcement
from mkgc.controllers.recorder import Observer
from mkgc.controllers.write_gate import WriteGate
from mkgc.model import GARBAGE, Action, Finding, Guard
from mkgc.policy.anomalies import AnomalyType
from mkgc.policy.evaluator import Evaluator
from mkgc.units import parse_quantity

BUCKETS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 15, 20, 30, 60, 300, 1800)

type Labels = tuple[str, ...]


class DeletionMetrics(Observer):
    def __init__(self, registry: CollectorRegistry) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._deletions = Counter(
            "mkgc_deletions", "Mirrors deleted and gone.", ["cluster", "kind", "reason"], registry=registry
        )
        self._failures = Counter(
            "mkgc_delete_failures",
            "Failed attempts to delete a mirror.",
            ["cluster", "code"],
            registry=registry,
        )
        self._seconds = Histogram(
            "mkgc_collection_seconds", "From becoming garbage to gone.", buckets=BUCKETS, registry=registry
        )

    def observe_mirror(self, event: Event, finding: Finding, detail: str) -> None:
        if event is Event.DELETED:
            mirror = finding.mirror
            self._deletions.labels(mirror.worker, mirror.resource.kind, finding.verdict.reason).inc()
            self._seconds.observe(time.monotonic() - finding.garbage_since)

    def observe_failure(self, worker: str, code: str) -> None:
        self._failures.labels(worker, code).inc()

    def remove_worker(self, worker: Worker) -> None:
        for counter in (self._deletions, self._failures):
            counter.remove_by_labels({"cluster": worker.name})


class StateMetrics(Collector):
    def __init__(
        self,
        evaluator: Evaluator,
        enforcement: Enforcement,
        controllers: ControllerSet,
        gate: WriteGate,
        audit: AuditLog,
    ) -> None:
        self._evaluator = evaluator
        self._enforcement = enforcement
        self._controllers = controllers
        self._gate = gate
        self._audit = audit

    def collect(self) -> Iterator[Metric]:
        workers = self._evaluator.store.workers
        yield from self._collect_garbage(
            [f for f in self._evaluator.iterate_garbage() if f.mirror.worker in workers]
        )
        is_up = {(name,): worker.is_usable for name, worker in workers.items() if worker.is_registered}
        yield _build_gauge("mkgc_worker_up", "1 while the worker responds and is listed.", ["cluster"], is_up)
        anomalies = Tally(anomaly.type for anomaly in self._controllers.iterate_anomalies())
        counts = {(anomaly_type,): anomalies[anomaly_type] for anomaly_type in AnomalyType}
        yield _build_gauge(
            "mkgc_anomalies", "Inconsistent states that have lasted for --stuck-after.", ["type"], counts
        )
        stranded = [
            r for by_uid in self._controllers.quota.releases.values() for r in by_uid.values() if r.cause
        ]
        yield GaugeMetricFamily(
            "mkgc_stranded_quota_workloads",
            "Evicted Workloads whose quota mkgc does not release.",
            len(stranded),
        )
        yield GaugeMetricFamily(
            "mkgc_stranded_quota_dry_run_workloads",
            "Evicted Workloads whose quota is stranded by a setting or the keep annotation.",
            sum(release.is_deliberate for release in stranded),
        )
        yield GaugeMetricFamily(
            "mkgc_audit_writable", "1 while records can be written.", self._audit.error is None
        )
        yield GaugeMetricFamily(
            "mkgc_leader", "1 unless another replica is the leader.", self._gate.is_leader
        )

    def _collect_garbage(self, findings: Sequence[Finding]) -> Iterator[Metric]:
        now, enforcement, workers = time.monotonic(), self._enforcement, self._evaluator.store.workers
        garbage, held, dry_run = Tally[Labels](), Tally[Labels](), Tally[Labels]()
        oldest: dict[Labels, float] = {(name,): 0.0 for name in workers}
        requests = {}
        for finding in findings:
            worker, verdict = finding.mirror.worker, finding.verdict
            garbage[worker, verdict.reason, verdict.action] += 1
            if verdict.guard:
                held[worker, verdict.guard] += 1
            if verdict.action is Action.DELETE and verdict.due_at is not None:
                is_enforced = enforcement.is_finding_enforced(finding)
                if not is_enforced:
                    dry_run[worker, verdict.reason] += 1
                if is_enforced or enforcement.settings.dry_run:
                    oldest[worker,] = max(oldest[worker,], now - verdict.due_at)
            if finding.admitted and verdict.reason in GARBAGE:
                # Each mirror of a Workload repeats its requests.
                requests[worker, finding.mirror.namespace, finding.workload_name] = finding.requests
        resources: dict[Labels, float] = {}
        for (worker, *_), quantities in requests.items():
            for resource, quantity in quantities:
                resources[worker, resource] = resources.get((worker, resource), 0) + float(
                    parse_quantity(quantity)
                )
        is_open: dict[Labels, float] = {(name,): (name, Guard.BREAKER) in held for name in workers}
        for name, description, labels, values in (
            ("mkgc_garbage", "Mirrors whose action is not keep.", ["reason", "action"], garbage),
            ("mkgc_garbage_held", "Mirrors that a guard holds.", ["guard"], held),
            ("mkgc_garbage_dry_run", "Mirrors that are due, but not enforced.", ["reason"], dry_run),
            ("mkgc_garbage_resources", "The requests of admitted garbage.", ["resource"], resources),
            ("mkgc_oldest_due_garbage_seconds", "How long the oldest garbage has been due.", [], oldest),
            ("mkgc_breaker_open", "1 while the breaker holds the worker's orphans.", [], is_open),
        ):
            yield _build_gauge(name, description, ["cluster", *labels], values)


def _build_gauge(name: str, description: str, labels: Sequence[str], values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(name, description, labels=labels)
    for label_values, value in values.items():
        family.add_metric(label_values, value)
    return family
