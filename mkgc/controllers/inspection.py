"""Makes the live reads that the guards `breaker` and `rollback` wait for. It writes to no cluster."""

import math
import time

import anyio
import structlog
from msgspec.structs import replace

from mkgc.cache.clusters import ClusterSet
from mkgc.cache.scope import Scope
from mkgc.controllers.live_reader import LiveReader
from mkgc.errors import MkgcError
from mkgc.kube.errors import ClusterError, has_status
from mkgc.kube.sync_status import SyncStatus
from mkgc.model import GARBAGE, Mirror, ReconcileKey
from mkgc.policy.evaluator import Evaluator
from mkgc.policy.evidence import list_inspected_jobs
from mkgc.policy.inputs import Inspection
from mkgc.policy.ownership import build_groups
from mkgc.runtime.controller import Controller, Result
from mkgc.runtime.once import OnceSet
from mkgc.runtime.tasks import run_in_background
from mkgc.runtime.workqueue import WorkQueue
from mkgc.settings import Settings

log = structlog.get_logger()

CONCURRENCY = 16
INSPECTION_VALIDITY = 60.0
OUTSIDE_COUNT_VALIDITY = 120.0

type InspectionKey = tuple[str, ReconcileKey]
"""A worker's name and a key."""


class Inspector:
    def __init__(
        self, settings: Settings, clusters: ClusterSet, evaluator: Evaluator, live_reader: LiveReader
    ) -> None:
        queue = WorkQueue[InspectionKey](concurrency=CONCURRENCY, get_group=lambda key: key[0])
        self.controller = Controller("inspection", queue, self.reconcile)
        self.partially_counted_workers: set[str] = set()
        """Workers whose breaker counts only the listed scope, because the rest may not be read."""
        self._settings = settings
        self._clusters = clusters
        self._evaluator = evaluator
        self._live_reader = live_reader
        self._warnings = OnceSet[str]()
        self._count_lock = anyio.Lock()
        self._counts_expire_at = math.inf

    async def reconcile(self, inspection_key: InspectionKey) -> Result:
        name, key = inspection_key
        try:
            result = await self._make_live_reads(name, key)
        except MkgcError as error:
            if self._warnings.add(name, getattr(error, "code", None)):
                log.warning("garbage waits for a live read that fails", cluster=name, error=str(error))
            raise
        self._warnings.clear(name)
        return result

    async def _make_live_reads(self, name: str, key: ReconcileKey) -> Result:
        evaluator = self._evaluator
        if time.monotonic() >= self._counts_expire_at:
            self._counts_expire_at = math.inf
            for worker_name in evaluator.breakers:
                evaluator.set_outside_count(worker_name, None)
        is_complete = True
        if self._needs_inspection(name, key):
            is_complete = await self._inspect(name, key)
        # Counting the rest of the fleet is expensive, so it waits for the reads that may open the breaker.
        if is_complete and self._needs_inspection(name, key) and evaluator.breakers[name].needs_outside_count:
            await self._count_outside_scope(name)
            return Result.requeue_at(self._counts_expire_at)
        return Result(retry=not is_complete)

    def _needs_inspection(self, name: str, key: ReconcileKey) -> bool:
        evaluation = self._evaluator.evaluate_key(key, time.monotonic())
        return name in evaluation.workers_to_inspect and self._clusters.workers[name].worker.is_usable

    async def _inspect(self, name: str, key: ReconcileKey) -> bool:
        """Return False if the manager contradicts the cache."""
        evaluator, started_at = self._evaluator, time.monotonic()
        state = evaluator.build_inputs(key)[name]
        garbage = [f for f in evaluator.list_findings(key, name, started_at) if f.verdict.reason in GARBAGE]
        due = [f for f in garbage if f.verdict.due_at is not None and f.verdict.due_at <= started_at]
        # In a single pass the list of Workloads is itself a live read.
        confirmed = (
            due
            if self._evaluator.is_single_pass
            else (await self._live_reader.confirm_findings(key, name, due)).findings
        )
        confirmed_uids = frozenset(f.mirror.uid for f in confirmed if f.verdict.reason in GARBAGE)
        jobs = [job for group in build_groups(state) for job in list_inspected_jobs(group)]
        running_uids = frozenset([job.uid for job in jobs if await self._may_be_running(job)])
        idle_jobs = frozenset((job.uid, job.version) for job in jobs if job.uid not in running_uids)
        inspection = Inspection(confirmed_uids, idle_jobs, running_uids, started_at + INSPECTION_VALIDITY)
        if replace(inspection, expires_at=0) != replace(state.inspection, expires_at=0) or running_uids:
            evaluator.record_inspection(key, name, inspection)
        return len(confirmed_uids) == len(due)

    async def _may_be_running(self, job: Mirror) -> bool:
        try:
            return await self._live_reader.is_job_running(job)
        except ClusterError as error:
            # Without the permission to get it, no read will ever show it idle.
            if has_status(error, 403):
                return True
            raise

    async def _count_outside_scope(self, name: str) -> None:
        """A filter never changes a verdict, so list the rest of the fleet once and count its orphans."""
        evaluator, store = self._evaluator, self._clusters.store
        async with self._count_lock:
            if name not in evaluator.breakers or evaluator.breakers[name].outside_count is not None:
                return
            names = frozenset(n for n, worker in store.workers.items() if worker.is_usable)
            clusters = ClusterSet(self._settings, Scope(workers=names), watch=False, writable=False)
            async with run_in_background(clusters.run):
                try:
                    await clusters.wait_for_cache_sync(self._settings.timeout)
                except MkgcError:
                    if not _is_forbidden(clusters.manager.status):
                        raise
                counter = Evaluator(clusters.store, evaluator.policy, single_pass=True)
                for worker_name in names:
                    self._set_outside_count(worker_name, clusters, counter)
            self._counts_expire_at = time.monotonic() + OUTSIDE_COUNT_VALIDITY
            if name in evaluator.breakers and evaluator.breakers[name].outside_count is None:
                raise ClusterError(f"cannot list the other namespaces on {name}")

    def _set_outside_count(self, name: str, clusters: ClusterSet, counter: Evaluator) -> None:
        worker, store = clusters.store.workers.get(name), self._clusters.store
        if worker and worker.status.has_synced and clusters.manager.status.has_synced:
            self.partially_counted_workers.discard(name)
            keys = [key for key in counter.list_running_orphans(name) if not store.list_entries(key)]
            # An orphan in its grace period is not counted: Kueue may be about to delete it.
            now = time.monotonic()
            count = sum(
                any((f.verdict.due_at or now) <= now for f in counter.list_findings(key, name, now))
                for key in keys
            )
            self._evaluator.set_outside_count(name, count)
        elif _is_forbidden(clusters.manager.status) or (worker and _is_forbidden(worker.status)):
            if name not in self.partially_counted_workers:
                log.warning(
                    "guard breaker counts only the listed namespaces: listing others is forbidden",
                    cluster=name,
                )
            self.partially_counted_workers.add(name)
            self._evaluator.set_outside_count(name, 0)


def _is_forbidden(status: SyncStatus) -> bool:
    return any(has_status(error, 403) for error in status.failed.values())
