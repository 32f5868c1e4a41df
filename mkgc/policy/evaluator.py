"""Evaluates keys over time. It owns the grace periods, the circuit breakers and the inspections."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from mkgc.cache.entries import IndexEntry, merge_erased_fields
from mkgc.cache.store import Store
from mkgc.model import Action, Finding, Mirror, ReconcileKey, Workload
from mkgc.policy.anomalies import Anomaly, detect_anomalies
from mkgc.policy.breaker import CircuitBreaker, OrphanStatus
from mkgc.policy.findings import GetStartTime, StartTimes, build_findings
from mkgc.policy.inputs import EvaluationInput, Inspection, Policy, WorkerStatus
from mkgc.policy.ownership import build_groups
from mkgc.policy.quota import StrandedQuota, awaits_release, find_stranded_quota
from mkgc.policy.rules import assess_group

_NO_INSPECTION = Inspection()


class Evaluation(Struct, frozen=True, gc=False):
    findings: Sequence[Finding] = ()
    stranded_quotas: Sequence[StrandedQuota] = ()
    anomalies: Sequence[Anomaly] = ()
    """Those that have lasted for --stuck-after, even if a stranded quota covers them."""
    workers_to_inspect: Sequence[str] = ()
    expires_at: float | None = None
    """When the result changes by time alone."""


class Evaluator:
    """Times are on the monotonic clock. While the manager is not synced, every evaluation is empty."""

    def __init__(self, store: Store, policy: Policy, *, single_pass: bool, is_partial: bool = False) -> None:
        """A daemon starts a grace period at its first observation, and a single pass from timestamps.

        With `is_partial`, the store lacks some namespaces, and each breaker needs `set_outside_count`.
        """
        self.store = store
        self.policy = policy
        self.evaluations: dict[ReconcileKey, Evaluation] = {}
        """The latest evaluation of each key that is not plainly in use."""
        self.breakers: dict[str, CircuitBreaker] = {}
        self.subscribers: list[Callable[[ReconcileKey], None]] = []
        """Called with each key whose evaluation may have changed."""
        self.is_single_pass = single_pass
        self._initial_outside_count = None if is_partial else 0
        self._worker_statuses: dict[str, WorkerStatus] = {}
        self._outdated: set[ReconcileKey] = set()
        self._uncounted = store.list_unsteady_keys()
        self._start_times: dict[ReconcileKey, StartTimes] = {}
        self._inspections: dict[ReconcileKey, dict[str, Inspection]] = {}
        self._orphan_workers: dict[ReconcileKey, tuple[str, ...]] = {}
        self._was_synced = False
        self._update_worker_statuses()
        store.key_subscribers.append(self._handle_key_change)
        store.status_subscribers.append(self._update_worker_statuses)

    def evaluate_key(self, key: ReconcileKey, now: float) -> Evaluation:
        if not self.store.manager_status.has_synced:
            return Evaluation()
        self._count_orphans()
        cached = self.evaluations.get(key)
        if cached and key not in self._outdated and (cached.expires_at is None or now < cached.expires_at):
            return cached
        self._outdated.discard(key)
        evaluation, start_times = self._evaluate(key, now)
        if start_times or any(f.verdict.action is not Action.KEEP for f in evaluation.findings):
            self.evaluations[key], self._start_times[key] = evaluation, start_times
        else:
            for state in (self.evaluations, self._start_times, self._inspections):
                state.pop(key, None)
        return evaluation

    def list_findings(self, key: ReconcileKey, worker: str, now: float) -> list[Finding]:
        return [
            finding for finding in self.evaluate_key(key, now).findings if finding.mirror.worker == worker
        ]

    def iterate_garbage(self) -> Iterator[Finding]:
        """Yield the latest findings whose action is not `keep`."""
        for evaluation in self.evaluations.values():
            yield from (
                finding for finding in evaluation.findings if finding.verdict.action is not Action.KEEP
            )

    def confirm_findings(
        self,
        key: ReconcileKey,
        worker: str,
        live_workloads: Mapping[str, Workload],
        now: float,
        live_mirrors: Sequence[Mirror] = (),
    ) -> list[Finding]:
        """Evaluate one worker's mirrors with live reads in place of the cache.

        The reads are no evidence about a mirror that was first seen after they were sent.
        """
        cached_findings = self.list_findings(key, worker, now)
        state = self.build_inputs(key).get(worker)
        if state is None or not cached_findings:
            return []
        workloads = {
            name: merge_erased_fields(w, state.workloads.get(name)) for name, w in live_workloads.items()
        }
        if workloads == state.workloads and not live_mirrors:
            return cached_findings
        replacements = {mirror.uid: mirror for mirror in live_mirrors}
        state = replace(
            state, workloads=workloads, mirrors=[replacements.get(m.uid, m) for m in state.mirrors]
        )
        live_findings = build_findings(
            state, self.policy, partial(self._get_start_time, key, now), now
        ).findings
        # The watch may have overtaken the read, so both must say `delete`.
        undue = {f.mirror.uid: f for f in cached_findings if f.verdict.action is not Action.DELETE}
        return [undue.get(f.mirror.uid, f) if f.verdict.action is Action.DELETE else f for f in live_findings]

    def record_inspection(self, key: ReconcileKey, worker: str, inspection: Inspection) -> None:
        if key in self.evaluations:
            self._inspections.setdefault(key, {})[worker] = inspection
            self._handle_key_change(key)

    def set_outside_count(self, worker: str, count: int | None) -> None:
        if breaker := self.breakers.get(worker):
            breaker.outside_count = count
            self._update_breaker(worker)

    def list_running_orphans(self, worker: str) -> set[ReconcileKey]:
        """Return the keys that count, or may count, for the worker's breaker."""
        self._count_orphans()
        return self.breakers[worker].list_running_keys()

    def build_inputs(self, key: ReconcileKey) -> dict[str, EvaluationInput]:
        store, entries = self.store, self.store.list_entries(key)
        workloads = {entry.workload.name: entry.workload for entry in entries if entry.workload}
        mirrors_by_worker: dict[str, list[Mirror]] = {}
        names = {key[1]}
        for entry in entries:
            for mirror in entry.mirrors:
                mirrors = mirrors_by_worker.setdefault(mirror.worker, [])
                mirrors.insert(0 if mirror.is_workload else len(mirrors), mirror)
                names.add(mirror.workload_name)
                if mirror.alternate_workload_name:
                    names.add(mirror.alternate_workload_name)
                    workloads |= store.get_workloads(key[0], mirror.workload_names)
        deletion_times = {n: time for n in names if (time := store.get_deletion_time(key[0], n)) is not None}
        statuses = self._worker_statuses
        jobs = {
            job: job.created_at - statuses[name].clock_offset
            for name, mirrors in (mirrors_by_worker.items() if len(mirrors_by_worker) > 1 else ())
            for job in mirrors
            if job.is_job and statuses[name].is_usable
        }
        return {
            name: EvaluationInput(
                key=key,
                mirrors=mirrors,
                workloads=workloads,
                worker=statuses[name],
                jobs_elsewhere={job: time for job, time in jobs.items() if job.worker != name},
                deletion_times=deletion_times,
                inspection=self._inspections.get(key, {}).get(name, _NO_INSPECTION),
                breaker=self.breakers[name].get_state(key),
            )
            for name, mirrors in mirrors_by_worker.items()
        }

    def _evaluate(self, key: ReconcileKey, now: float) -> tuple[Evaluation, StartTimes]:
        policy, get_start_time = self.policy, partial(self._get_start_time, key, now)
        findings: list[Finding] = []
        workers_to_inspect, deadlines = [], []
        start_times: StartTimes = {}
        for worker, state in self.build_inputs(key).items():
            result = build_findings(state, policy, get_start_time, now)
            findings += result.findings
            start_times |= result.start_times
            due_times = [f.verdict.due_at for f in result.findings if f.verdict.due_at is not None]
            deadlines += due_times
            # No watch reports that a job has finished, so the result of its inspection expires.
            recheck_at = state.inspection.expires_at if state.inspection.running_uids else math.inf
            deadlines.append(recheck_at)
            breaker = self.breakers[worker]
            needs_count = (
                breaker.needs_outside_count and key in breaker and min(due_times, default=math.inf) <= now
            )
            if result.needs_inspection or needs_count or now >= recheck_at:
                workers_to_inspect.append(worker)

        entries, stranded_quotas, anomalies = self.store.list_entries(key), [], []
        for entry in entries:
            if stranded := self._find_stranded_quota(entry, entries, start_times, get_start_time):
                stranded_quotas.append(stranded)
            for anomaly in detect_anomalies(entry, findings, self.store, policy):
                since = start_times[anomaly.identity] = get_start_time(anomaly.identity, anomaly.since)
                deadlines.append(since + policy.stuck_after)
                if now >= deadlines[-1]:
                    anomalies.append(replace(anomaly, since=since))
        expires_at = min((deadline for deadline in deadlines if now < deadline < math.inf), default=None)
        return Evaluation(findings, stranded_quotas, anomalies, workers_to_inspect, expires_at), start_times

    def _find_stranded_quota(
        self,
        entry: IndexEntry,
        siblings: Sequence[IndexEntry],
        start_times: StartTimes,
        get_start_time: GetStartTime,
    ) -> StrandedQuota | None:
        workload = entry.workload
        if not (workload and awaits_release(workload, self.store.check_names)):
            return None
        changed_at = workload.changed_at - self.store.manager_status.clock_offset
        evicted_since = start_times["evicted", workload.uid] = get_start_time(
            ("evicted", workload.uid), changed_at
        )
        gone_since = get_start_time(("job gone", workload.uid), changed_at)
        stranded = find_stranded_quota(entry, siblings, self.store, self.policy, evicted_since, gone_since)
        if stranded:
            start_times["job gone", workload.uid] = gone_since
        return stranded

    def _get_start_time(
        self, key: ReconcileKey, now: float, timer: Hashable, from_timestamps: float
    ) -> float:
        if self.is_single_pass:
            return min(now, from_timestamps)
        return self._start_times.get(key, {}).get(timer, now)

    def _handle_key_change(self, key: ReconcileKey) -> None:
        self._uncounted.add(key)
        self._invalidate(key)

    def _invalidate(self, key: ReconcileKey) -> None:
        if key in self.evaluations:
            self._outdated.add(key)
        for subscriber in self.subscribers:
            subscriber(key)

    def _update_worker_statuses(self) -> None:
        store = self.store
        self.breakers = {
            name: self.breakers.get(name)
            or CircuitBreaker(self.policy.max_orphans, self._initial_outside_count)
            for name in store.workers
        }
        self._worker_statuses = {
            name: WorkerStatus(
                check_names=store.check_names,
                is_paused=worker.is_paused,
                is_registered=worker.is_registered,
                is_usable=worker.is_usable,
                unlisted_kinds=tuple(sorted({informer.kind for informer in worker.status.failed})),
                origin_may_be_shared=store.origin_may_be_shared,
                clock_offset=worker.status.clock_offset,
                manager_clock_offset=store.manager_status.clock_offset,
            )
            for name, worker in store.workers.items()
        }
        if self._was_synced != store.manager_status.has_synced:
            self._was_synced = store.manager_status.has_synced
            # Restart the grace periods: a manager outage probably stopped Kueue too.
            self._start_times.clear()
            self._inspections.clear()
            for name in self.breakers:
                self.set_outside_count(name, self._initial_outside_count)
            for key in list(self.evaluations):
                self._handle_key_change(key)

    def _count_orphans(self) -> None:
        """Count every changed key before any is evaluated, so that a batch's first orphan is held too."""
        if not self._uncounted:
            return
        keys, self._uncounted = self._uncounted, set()
        counted_workers = set()
        for key in keys:
            statuses = self._classify_orphans(key)
            for name in self.breakers.keys() & {*self._orphan_workers.pop(key, ()), *statuses}:
                self.breakers[name].count(key, statuses.get(name))
                counted_workers.add(name)
            if statuses:
                self._orphan_workers[key] = tuple(statuses)
        for name in counted_workers:
            self._update_breaker(name)

    def _classify_orphans(self, key: ReconcileKey) -> dict[str, OrphanStatus]:
        statuses: dict[str, OrphanStatus] = {}
        if any(map(_may_be_orphaned, self.store.list_entries(key))):
            for worker, state in self.build_inputs(key).items():
                for group in build_groups(state):
                    if status := assess_group(group, state, self.policy).orphan_status:
                        statuses[worker] = max(status, statuses.get(worker, status))
        return statuses

    def _update_breaker(self, worker: str) -> None:
        for key in self.breakers[worker].update_state():
            self._invalidate(key)


def _may_be_orphaned(entry: IndexEntry) -> bool:
    return bool(entry.mirrors) and not (entry.workload and entry.workload.holds_quota)
