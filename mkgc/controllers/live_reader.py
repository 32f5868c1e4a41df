"""The live reads that must agree with the cache before anything is deleted or released."""

import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import NamedTuple

import anyio

from mkgc.cache.clusters import ClusterSet
from mkgc.cache.worker_informers import WorkerInformers
from mkgc.controllers.mirror_requests import find_mirror_job, get_object
from mkgc.errors import MkgcError
from mkgc.kinds import WORKLOAD, Json
from mkgc.kube.client import Client
from mkgc.kube.discovery import is_served
from mkgc.kube.errors import ClusterError, has_status
from mkgc.kube.listing import Query, list_all
from mkgc.kube.resource import Resource
from mkgc.kueue.jobs import is_running
from mkgc.kueue.workloads import decode_manager_workload
from mkgc.model import Finding, Mirror, ReconcileKey, Workload
from mkgc.policy.evaluator import Evaluator
from mkgc.policy.inputs import EvaluationInput

GET_VALIDITY = 5.0
LIST_VALIDITY = 30.0
"""Seconds from a request during which its response may be acted on."""


class _ReadResult(NamedTuple):
    workloads: dict[str, Workload]
    """One that was requested and is not here has been proved absent."""
    expires_at: float


class Confirmation(NamedTuple):
    findings: list[Finding]
    expires_at: float


@dataclass(slots=True)
class _SharedRead:
    """Coalesces reads of one key. A caller reuses only a request sent after its call."""

    lock: anyio.Lock = field(default_factory=lambda: anyio.Lock(fast_acquire=True))
    caller_count: int = 0
    sequence_number: int = -1
    result: _ReadResult | None = None


class LiveReader:
    def __init__(self, clusters: ClusterSet, evaluator: Evaluator) -> None:
        self._manager = clusters.manager
        self._workers = clusters.workers
        self._evaluator = evaluator
        self._reads: dict[tuple[str, ...], _SharedRead] = {}
        self._sequence = count()

    async def get_workload(self, namespace: str, name: str) -> Workload | None:
        return (await self._get(namespace, name)).workloads.get(name)

    async def get_job(self, job: Mirror) -> Json | None:
        """Return None if the mirror is proved gone."""
        return await get_object(self._get_worker(job.worker).get_client(), job)

    async def has_uncached_job(self, worker_name: str, workload: Workload) -> bool:
        """Whether the worker has the Workload's mirror job, which a lagging watch would hide."""
        assert workload.job
        worker, job = self._get_worker(worker_name), workload.job
        if (resource := worker.resources.get(job.group_kind)) is None:
            return False
        try:
            mirror = await find_mirror_job(
                worker.get_client(), worker_name, resource, workload, worker.config.origin
            )
        except ClusterError as error:
            # The kind counts as listed, so Kueue's credentials cannot have created the job.
            if has_status(error, 403) and not worker.provider.has_local_credentials:
                return False
            raise
        if mirror is None:
            return False
        cached = worker.worker.mirrors_by_informer
        worker.restart_if_stale(
            job.group_kind, lambda: all(mirror.uid not in uids for uids in cached.values())
        )
        return True

    async def is_job_running(self, job: Mirror, *, terminating_counts: bool = True) -> bool:
        live = await self.get_job(job)
        if live is None or (live["metadata"].get("deletionTimestamp") and not terminating_counts):
            return False
        return is_running(job.resource, live)

    async def confirm_findings(
        self, key: ReconcileKey, worker: str, findings: Sequence[Finding], live_mirrors: Sequence[Mirror] = ()
    ) -> Confirmation:
        """Return these findings as they are according to both the cache and a live read."""
        state = self._evaluator.build_inputs(key).get(worker)
        if state is None:
            return Confirmation([], 0)
        try:
            result = await self._read_owners(key[0], state)
        except MkgcError as error:
            self._manager.handle_request_error(error)
            raise
        now, reasons = time.monotonic(), {f.mirror.uid: f.verdict.reason for f in findings}
        # A mirror that appeared during the read may belong to a reactivation that the read does not show.
        confirmed = [
            finding
            for finding in self._evaluator.confirm_findings(key, worker, result.workloads, now, live_mirrors)
            if finding.mirror.uid in reasons
        ]
        if any(finding.verdict.reason is not reasons[finding.mirror.uid] for finding in confirmed):
            names = {*state.workloads, *result.workloads}
            self._manager.restart_if_stale(
                WORKLOAD.group_kind, partial(self._is_cache_unchanged, key[0], names, state.workloads)
            )
        return Confirmation(confirmed, result.expires_at)

    def _get_worker(self, name: str) -> WorkerInformers:
        if name not in self._workers:
            raise ClusterError(f"{name} is no longer watched")
        return self._workers[name]

    def _is_cache_unchanged(
        self, namespace: str, names: Iterable[str], cached: Mapping[str, Workload]
    ) -> bool:
        return self._evaluator.store.get_workloads(namespace, names) == cached

    async def _read_owners(self, namespace: str, state: EvaluationInput) -> _ReadResult:
        """Read every manager Workload that can affect the verdict on these mirrors."""
        names = {name for mirror in state.mirrors for name in mirror.workload_names}
        result = await self._read_related(namespace, state, names)
        found = result.workloads
        if not found or names - found.keys() or any(workload.terminating for workload in found.values()):
            await self._share((), self._check_crd)
        return result

    async def _read_related(self, namespace: str, state: EvaluationInput, names: set[str]) -> _ReadResult:
        job_keys = {m.shared_job_key for m in state.mirrors} | _get_shared_job_keys(state.workloads.values())
        if not any(job_keys):
            results = [await self._get(namespace, name) for name in names]
            found = {name: workload for result in results for name, workload in result.workloads.items()}
            if not _get_shared_job_keys(found.values()):
                return _ReadResult(found, min((result.expires_at for result in results), default=0))
        listing = await self._share((namespace,), partial(_list_workloads, namespace))
        job_keys |= _get_shared_job_keys(listing.workloads[name] for name in names & listing.workloads.keys())
        job_uids = {mirror.origin_uid for mirror in state.mirrors}
        related = {
            name: w
            for name, w in listing.workloads.items()
            if name in names or (w.job and (w.job.qualified_name in job_keys or w.job.uid in job_uids))
        }
        return _ReadResult(related, listing.expires_at)

    async def _get(self, namespace: str, name: str) -> _ReadResult:
        return await self._share((namespace, name), partial(_get_workload, namespace, name))

    async def _share(
        self, key: tuple[str, ...], request: Callable[[Client, Resource], Awaitable[_ReadResult]]
    ) -> _ReadResult:
        called_at = next(self._sequence)
        read = self._reads.get(key) or self._reads.setdefault(key, _SharedRead())
        read.caller_count += 1
        try:
            async with read.lock:
                if read.result is None or read.sequence_number < called_at:
                    client = self._manager.get_client()
                    await client.rate_limiter.acquire()
                    read.result, read.sequence_number = None, next(self._sequence)
                    read.result = await request(client, self._manager.resources[WORKLOAD.group_kind])
                return read.result
        finally:
            read.caller_count -= 1
            if not read.caller_count:
                del self._reads[key]

    async def _check_crd(self, client: Client, resource: Resource) -> _ReadResult:
        """Deleting the Workload CRD deletes every Workload, which is no evidence about their jobs."""
        if not await is_served(client, resource):
            self._manager.rediscovery_requested.notify_all()
            raise ClusterError("the manager's Workload CRD is being removed")
        return _ReadResult({}, 0)


async def _get_workload(namespace: str, name: str, client: Client, resource: Resource) -> _ReadResult:
    expires_at = time.monotonic() + GET_VALIDITY
    body = await client.read(resource, namespace, name, skip_rate_limit=True)
    return _ReadResult({} if body is None else {name: decode_manager_workload(body)}, expires_at)


async def _list_workloads(namespace: str, client: Client, resource: Resource) -> _ReadResult:
    expires_at = time.monotonic() + LIST_VALIDITY
    listing = await list_all(client, Query(resource, namespace), decode_manager_workload)
    return _ReadResult({workload.name: workload for workload in listing.items}, expires_at)


def _get_shared_job_keys(workloads: Iterable[Workload]) -> set[str]:
    return {workload.job.qualified_name for workload in workloads if workload.shares_job and workload.job}
