"""Reports the manager's outages, and workers that become unreachable, recover or are removed."""

import time
from itertools import batched

import structlog

from mkgc.audit.record import Event
from mkgc.audit.writer import AuditLog
from mkgc.cache.entries import Worker
from mkgc.cache.store import Store
from mkgc.controllers.recorder import build_mirror_ref
from mkgc.runtime.controller import Controller, Result
from mkgc.runtime.once import OnceSet
from mkgc.runtime.workqueue import WorkQueue

log = structlog.get_logger()

BURST = 10
REFILL_INTERVAL = 300.0
"""A flapping worker gets a burst of records, and then one for its latest state at this interval."""
MIRRORS_PER_RECORD = 500
MANAGER = ""


class WorkerStatusReporter:
    def __init__(self, store: Store, audit: AuditLog) -> None:
        self.controller = Controller("worker status", WorkQueue[str](), self.reconcile)
        self._store = store
        self._audit = audit
        self._reported_down: set[str] = set()
        self._refilled_at: dict[str, float] = {}
        """When each worker's complete burst is available again."""
        self._logged_errors = OnceSet[str](limit=BURST)

    def queue_all(self) -> None:
        for name in (MANAGER, *self._store.workers):
            self.controller.queue.add(name)

    async def reconcile(self, name: str) -> Result:
        worker = self._store.workers.get(name)
        if name == MANAGER:
            self._report_manager()
        elif worker and worker.is_registered and worker.status.is_settled:
            if worker.is_usable == (name in self._reported_down):
                return self._report_transition(worker)
            if (error := worker.status.connection_error) and self._logged_errors.add(name, str(error)):
                log.warning("a worker is still down", cluster=name, error=str(error))
        return Result()

    def report_removal(self, worker: Worker) -> None:
        self._reported_down.discard(worker.name)
        self._refilled_at.pop(worker.name, None)
        self._logged_errors.clear(worker.name)
        mirrors = [build_mirror_ref(mirror) for mirror in worker.iterate_mirrors()]
        log.warning("a worker was removed", cluster=worker.name, mirrors_left=len(mirrors))
        for batch in list(batched(mirrors, MIRRORS_PER_RECORD, strict=False)) or [()]:
            self._audit.write(Event.WORKER_REMOVED, cluster=worker.name, mirrors=list(batch))

    def _report_manager(self) -> None:
        status = self._store.manager_status
        if (error := status.connection_error) and self._logged_errors.add(MANAGER, str(error)):
            log.warning("waiting for the manager", error=str(error))
        elif status.has_synced and MANAGER in self._logged_errors:
            log.info("the manager is synced")
            self._logged_errors.clear(MANAGER)

    def _report_transition(self, worker: Worker) -> Result:
        name, error, now = worker.name, worker.status.error, time.monotonic()
        refilled_at = max(self._refilled_at.get(name, now), now)
        if now < (allowed_at := refilled_at - (BURST - 1) * REFILL_INTERVAL):
            return Result.requeue_at(allowed_at)
        self._refilled_at[name] = refilled_at + REFILL_INTERVAL
        self._reported_down ^= {name}
        self._logged_errors.clear(name)
        if worker.is_usable:
            log.info("a worker is up", cluster=name)
            self._audit.write(Event.WORKER_UP, cluster=name)
        else:
            self._logged_errors.add(name, error)
            log.warning("a worker is down", cluster=name, error=error)
            self._audit.write(Event.WORKER_DOWN, cluster=name, error=error)
        return Result()
