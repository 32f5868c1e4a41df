"""The checks of `doctor` that depend on Workloads. Their cost is bounded, whatever the size of the fleet."""

import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import combinations
from typing import NamedTuple

import anyio
from msgspec import Raw, Struct, field

from mkgc.cache.clusters import ClusterSet
from mkgc.cache.manager_informers import ManagerInformers
from mkgc.cache.worker_informers import WorkerInformers
from mkgc.diagnostics.events import list_held_orphans
from mkgc.diagnostics.plan import read_plan
from mkgc.diagnostics.selection import Selection
from mkgc.diagnostics.snapshot import FleetReader, build_fleet_scope
from mkgc.errors import MkgcError
from mkgc.kinds import WORKLOAD
from mkgc.kube.client import METADATA
from mkgc.kube.listing import Query
from mkgc.kube.meta import decode_metadata
from mkgc.kube.resource import NAMESPACES
from mkgc.kube.response import decode
from mkgc.kueue.names import ORIGIN
from mkgc.kueue.workloads import decode_manager_workload, decode_mirror_workload
from mkgc.model import Guard, Reason
from mkgc.policy.reasons import classify_workload
from mkgc.settings import Settings

SAMPLE_SIZE = 20
"""The number of Workloads that are read from each cluster and --namespace."""
COMPLETE_CHECK_LIMIT = 1000
"""Up to this many Workloads in all clusters, the breakers are evaluated as `plan` does."""


class WorkloadSample(NamedTuple):
    items: list[Raw]
    total_count: int
    cluster_uid: str
    """The UID of namespace kube-system, or an empty string if it may not be read."""


class BreakerStatus(NamedTuple):
    held_count: int
    """0 if the breaker is closed."""
    is_partial: bool


class _SamplePageMetadata(Struct, rename="camel"):
    token: str = field(default="", name="continue")
    remaining_item_count: int | None = None


class _SamplePage(Struct):
    metadata: _SamplePageMetadata
    items: list[Raw] | None


async def read_sample(informers: ManagerInformers | WorkerInformers, settings: Settings) -> WorkloadSample:
    """The request has no selector, since the API server scans every object to fill a filtered page."""
    client, items, total_count, cluster_uid = informers.get_client(), [], 0, ""
    for namespace in build_fleet_scope(settings).namespaces:
        path = Query(informers.resources[WORKLOAD.group_kind], namespace).path(limit=SAMPLE_SIZE)
        page = decode(await client.get(path), _SamplePage)
        items += page.items or []
        if page.metadata.token:
            total_count += page.metadata.remaining_item_count or COMPLETE_CHECK_LIMIT
    if isinstance(informers, WorkerInformers):
        with suppress(MkgcError):
            body = await client.read(NAMESPACES, None, "kube-system", METADATA)
            cluster_uid = decode_metadata(body).uid if body else ""
    return WorkloadSample(items, total_count + len(items), cluster_uid)


def list_aliased_workers(clusters: ClusterSet, samples: dict[str, WorkloadSample]) -> list[tuple[str, str]]:
    """Return the pairs of workers that are one cluster."""

    def list_identifiers(name: str) -> set[object]:
        config = clusters.workers[name].get_client().config
        return {
            (config.server, config.tls_server_name),
            *(decode_metadata(r).uid for r in samples[name].items),
        }

    identifiers = {name: list_identifiers(name) for name in samples if clusters.workers[name].client}
    pairs = []
    for first, second in combinations(sorted(identifiers), 2):
        uids = (samples[first].cluster_uid, samples[second].cluster_uid)
        # A proxy can serve several clusters at one address, so the UIDs decide if both are known.
        if uids[0] == uids[1] if all(uids) else identifiers[first] & identifiers[second]:
            pairs.append((first, second))
    return pairs


async def read_breaker_statuses(
    reader: FleetReader,
    clusters: ClusterSet,
    manager_sample: WorkloadSample,
    samples: dict[str, WorkloadSample],
) -> dict[str, BreakerStatus]:
    """Return the status of each worker of `samples`."""
    if sum(sample.total_count for sample in (manager_sample, *samples.values())) <= COMPLETE_CHECK_LIMIT:
        plan = await read_plan(reader, Selection(), workers=frozenset(samples))
        counts = Counter(row.worker for row in plan.rows if row.verdict.guard is Guard.BREAKER)
        partial_names = {guard.worker for guard in plan.unevaluated_guards}
        return {name: BreakerStatus(counts[name], name in partial_names) for name in samples}
    held_orphans = []
    with suppress(MkgcError):
        held_orphans = await list_held_orphans(clusters.manager.get_client(), SAMPLE_SIZE)
    statuses = dict.fromkeys(samples, BreakerStatus(0, is_partial=True))

    async def check_worker(name: str) -> None:
        worker, items = clusters.workers[name], [*samples[name].items]
        with suppress(MkgcError):
            for _, namespace, workload_name in (orphan for orphan in held_orphans if orphan[0] == name):
                resource = worker.resources[WORKLOAD.group_kind]
                if body := await worker.get_client().read(resource, namespace, workload_name):
                    items.append(Raw(body))
            count = await _count_running_orphans(reader.settings, clusters, worker, items)
            statuses[name] = BreakerStatus(
                count if count > reader.settings.max_orphans else 0, is_partial=True
            )

    async with anyio.create_task_group() as group:
        for name in samples:
            group.start_soon(check_worker, name)
    return statuses


async def _count_running_orphans(
    settings: Settings, clusters: ClusterSet, worker: WorkerInformers, items: Iterable[Raw]
) -> int:
    """Count the admitted mirror Workloads that are past their grace period and have no manager Workload."""
    manager, orphan_uids = clusters.manager, set()
    created_before = time.monotonic() + worker.status.clock_offset - settings.grace
    for raw in items:
        mirror = decode_mirror_workload(worker.name, worker.resources[WORKLOAD.group_kind], raw)
        is_mirror = decode_metadata(raw).labels.get(ORIGIN) == worker.config.origin and not mirror.is_child
        is_counted = mirror.admitted and mirror.namespace not in settings.exclude_namespace
        if is_mirror and is_counted and mirror.created_at <= created_before:
            resource = manager.resources[WORKLOAD.group_kind]
            body = await manager.get_client().read(resource, mirror.namespace, mirror.name)
            owner = decode_manager_workload(body) if body else None
            is_unobserved = not (owner and (owner.terminating or owner.decode_error))
            if (
                is_unobserved
                and classify_workload(owner, clusters.store.check_names).reason is Reason.ORPHANED
            ):
                orphan_uids.add(mirror.uid)
    return len(orphan_uids)
