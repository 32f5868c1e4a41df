"""One read-only pass: list every cluster once, and evaluate what is there."""

import time
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import anyio
from msgspec.structs import replace

from mkgc.cache.clusters import ClusterSet
from mkgc.cache.scope import Scope, build_scope
from mkgc.cache.store import Store
from mkgc.controllers.inspection import Inspector
from mkgc.controllers.live_reader import LiveReader
from mkgc.errors import MkgcError
from mkgc.kinds import POD, Json
from mkgc.kueue.jobs import is_running
from mkgc.model import Finding, Guard, Mirror, ReconcileKey
from mkgc.policy.anomalies import Anomaly, AnomalyType
from mkgc.policy.evaluator import Evaluator
from mkgc.policy.inputs import Policy
from mkgc.policy.quota import StrandedQuota
from mkgc.runtime.tasks import run_in_background
from mkgc.settings import Settings

POLL_INTERVAL = 0.01


class UnevaluatedGuard(NamedTuple):
    guard: Guard
    worker: str
    cause: str


@dataclass(frozen=True)
class Snapshot:
    store: Store
    origin: str
    findings: list[Finding]
    stranded_quotas: list[StrandedQuota]
    anomalies: list[Anomaly]
    now: float
    """When they were evaluated, on the monotonic clock."""
    unread_workers: dict[str, str]
    """The workers that could not be listed completely, and why."""
    unevaluated_guards: list[UnevaluatedGuard]
    active_pod_counts: dict[str, int]
    """By UID, for each copy of a duplicate job whose status has a count."""

    def get_age(self, mirror: Mirror) -> float:
        return self.now + self.store.workers[mirror.worker].status.clock_offset - mirror.created_at


@dataclass(frozen=True)
class FleetReader:
    settings: Settings
    show_progress: Callable[[ClusterSet], Coroutine[Any, Any, None]]
    """Runs during each pass, until it is cancelled."""

    @asynccontextmanager
    async def open_clusters(self, scope: Scope | None = None) -> AsyncIterator[ClusterSet]:
        """Start to list `scope`, by default `build_fleet_scope`, through clients that cannot write."""
        scope = scope or build_fleet_scope(self.settings)
        clusters = ClusterSet(self.settings, scope, watch=False, writable=False)
        async with run_in_background(clusters.run), run_in_background(partial(self.show_progress, clusters)):
            yield clusters


def build_fleet_scope(settings: Settings) -> Scope:
    """List every worker despite --cluster: guard `duplicate` and the quota release depend on all of them."""
    return replace(build_scope(settings), workers=frozenset())


async def wait_for_fleet(settings: Settings, clusters: ClusterSet) -> None:
    """Wait for the lists. Raise if the manager cannot be read, or if the cluster is not a manager."""
    try:
        await clusters.wait_for_cache_sync(settings.timeout)
    except MkgcError as error:
        if not clusters.manager.status.failed:
            raise
        raise MkgcError(
            f"{error}\nmkgc doctor lists the missing permissions. "
            "With permissions in some namespaces only, pass --namespace."
        ) from None
    clusters.require_multikueue_check()


async def take_snapshot(
    settings: Settings, clusters: ClusterSet, policy: Policy, keys: Collection[ReconcileKey]
) -> Snapshot:
    """Call after `wait_for_fleet`. A verdict whose live read does not complete in time stays `wait`."""
    store = clusters.store
    evaluator = Evaluator(store, policy, single_pass=True, is_partial=clusters.scope.is_partial)
    live_reader = LiveReader(clusters, evaluator)
    inspector = Inspector(settings, clusters, evaluator, live_reader)
    # The breaker depends on every orphan of a worker, not only on those of `keys`.
    unsteady_keys = store.list_unsteady_keys()
    with anyio.move_on_after(settings.timeout):
        async with run_in_background(inspector.controller.run):
            while pending := [
                (worker, key)
                for key in unsteady_keys
                for worker in evaluator.evaluate_key(key, time.monotonic()).workers_to_inspect
                if store.workers[worker].is_usable
            ]:
                for inspection_key in pending:
                    inspector.controller.queue.add(inspection_key)
                while inspector.controller.is_busy:
                    await anyio.sleep(POLL_INTERVAL)
    now = time.monotonic()
    evaluations = [evaluator.evaluate_key(key, now) for key in keys]
    stranded = [quota for evaluation in evaluations for quota in evaluation.stranded_quotas]
    stranded_uids = {quota.workload.uid for quota in stranded}
    anomalies = [
        anomaly
        for evaluation in evaluations
        for anomaly in evaluation.anomalies
        if not (anomaly.type is AnomalyType.EVICTION_STALLED and anomaly.identity[1] in stranded_uids)
    ]
    findings = [finding for evaluation in evaluations for finding in evaluation.findings]
    unread_workers = list_unread_workers(store)
    assert clusters.manager.config
    return Snapshot(
        store,
        clusters.manager.config.origin,
        findings,
        stranded,
        anomalies,
        now,
        unread_workers,
        list_unevaluated_guards(inspector, unread_workers),
        await _read_active_pod_counts(
            live_reader, {f.mirror for f in findings if f.copies and f.mirror.is_job}
        ),
    )


def list_unread_workers(store: Store) -> dict[str, str]:
    return {name: error for name, worker in sorted(store.workers.items()) if (error := worker.status.error)}


def list_unevaluated_guards(inspector: Inspector, unread_workers: Iterable[str]) -> list[UnevaluatedGuard]:
    return [
        UnevaluatedGuard(Guard.BREAKER, name, f"there is no permission to list other namespaces for {name}")
        for name in sorted(inspector.partially_counted_workers)
    ] + [UnevaluatedGuard(Guard.DUPLICATE, name, f"{name} could not be read") for name in unread_workers]


async def _read_active_pod_counts(live_reader: LiveReader, mirrors: Iterable[Mirror]) -> dict[str, int]:
    counts = {}
    for mirror in mirrors:
        # The count is only displayed, so an error leaves it unknown.
        with suppress(MkgcError):
            job = await live_reader.get_job(mirror)
            if job and (count := _count_active_pods(mirror, job)) is not None:
                counts[mirror.uid] = count
    return counts


def _count_active_pods(mirror: Mirror, job: Json) -> int | None:
    status, resource = job.get("status") or {}, mirror.resource
    if resource.group_kind == POD.group_kind:
        return int(is_running(resource, job))
    if resource.group == "kubeflow.org":
        return sum(replica.get("active", 0) for replica in (status.get("replicaStatuses") or {}).values())
    if field := {"batch": "active", "apps": "replicas"}.get(resource.group):
        return int(status.get(field, 0))
    return None if is_running(resource, job) else 0
