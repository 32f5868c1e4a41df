"""`mkgc run` as a daemon: the application, its HTTP endpoints and its metrics."""

import ctypes
import gc
from contextlib import AsyncExitStack
from functools import partial

import anyio
import structlog
from prometheus_client import CollectorRegistry, ProcessCollector

from mkgc.app import App
from mkgc.audit import server as audit_server
from mkgc.cache.clusters import ClusterSet
from mkgc.errors import SettingsError
from mkgc.kube.connection import ConnectionSupervisor
from mkgc.runtime.tasks import run_in_background, run_until_first_completes
from mkgc.settings import Settings
from mkgc.telemetry import server
from mkgc.telemetry.local_queues import LocalQueueMetrics
from mkgc.telemetry.metrics import DeletionMetrics, StateMetrics

log = structlog.get_logger()

HEAP_TRIM_INTERVAL = 60


async def run_daemon(settings: Settings) -> None:
    """Return on SIGTERM or SIGINT."""
    if settings.audit_port and not settings.audit_log:
        raise SettingsError("--audit-port has nothing to serve. Pass --audit-log DIR too.")
    app, registry = App(settings), CollectorRegistry()
    deletion_metrics = DeletionMetrics(registry)
    app.recorder.observers.append(deletion_metrics)
    app.clusters.removal_subscribers.append(deletion_metrics.remove_worker)
    registry.register(StateMetrics(app.evaluator, app.enforcement, app.controllers, app.gate, app.audit))
    ProcessCollector(registry=registry)
    if settings.cluster:
        log.info("guard duplicate is evaluated only among the workers of --cluster")
    async with AsyncExitStack() as stack:
        routes = server.build_routes(partial(_get_unready_cause, app), registry)
        await stack.enter_async_context(server.serve_routes(settings.listen, "--listen", routes))
        if settings.audit_log and settings.audit_port:
            address, routes = (
                f"127.0.0.1:{settings.audit_port}",
                audit_server.build_routes(settings.audit_log),
            )
            await stack.enter_async_context(server.serve_routes(address, "--audit-port", routes))
        if settings.local_queue_metrics:
            local_queues = LocalQueueMetrics(settings, app.evaluator)
            registry.register(local_queues)
            app.recorder.observers.append(local_queues)
            supervisor = ConnectionSupervisor(app.clusters.manager_provider, qps=settings.qps, writable=False)
            await stack.enter_async_context(
                run_in_background(partial(local_queues.run, supervisor, watch=True))
            )
        await app.run(partial(run_until_first_completes, partial(_check_settings, app.clusters), _trim_heap))


def _get_unready_cause(app: App) -> str | None:
    """The metrics port requires no credential, so this names no server and no path."""
    if app.audit.error:
        return "the audit log cannot be written"
    return None if app.clusters.manager.status.has_synced else "the manager is not synced"


async def _check_settings(clusters: ClusterSet) -> None:
    """Raise only at the first contact. If Kueue is installed later, its ConfigMap may come after its CRDs."""
    manager = clusters.manager
    while not (manager.config or manager.kueue_was_missing):
        if isinstance(error := manager.status.connection_error, SettingsError):
            raise error
        await clusters.status_changed.wait()
    await anyio.sleep_forever()


async def _trim_heap() -> None:
    """Python's collector counts objects, not bytes, so closed connections' TLS buffers would accumulate."""
    # glibc then keeps the freed pages unless it is asked to return them.
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    while True:
        await anyio.sleep(HEAP_TRIM_INTERVAL)
        gc.collect()
        if malloc_trim:
            malloc_trim(ctypes.c_size_t(0))
