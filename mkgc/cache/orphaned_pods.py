"""Finds the pods of deleted mirror Jobs. Kueue before 0.11.7 deletes a Job without its pods."""

import time
from collections import defaultdict
from collections.abc import Mapping
from itertools import batched
from typing import Protocol

import anyio
import structlog
from msgspec import Raw

from mkgc.cache.scope import Scope
from mkgc.cache.store import Store
from mkgc.errors import MkgcError
from mkgc.kinds import JOB, WORKLOAD
from mkgc.kube.client import Client
from mkgc.kube.discovery import GroupKind
from mkgc.kube.errors import has_status
from mkgc.kube.listing import Query, list_all
from mkgc.kube.meta import Metadata, decode_metadata, to_epoch_seconds
from mkgc.kube.resource import PODS, Resource
from mkgc.kube.sync_status import InformerKey
from mkgc.kueue.names import POD_WORKLOAD
from mkgc.model import Mirror
from mkgc.runtime.backoff import build_retrying
from mkgc.runtime.tasks import Notifier

log = structlog.get_logger()

ORPHANED_PODS = InformerKey("", "orphaned Pod")
JOB_UID_LABEL = "controller-uid"
JOB_NAME_LABEL = "job-name"
UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"
BATCH_SIZE = 100
BATCH_DELAY = 2.0
RESCAN_INTERVAL = 60.0
"""No watch reports that an orphaned pod is gone, so the cached ones are listed again this often."""
SYNC_POLL_INTERVAL = 0.05


class WorkerConnection(Protocol):
    name: str
    client: Client | None
    resources: dict[GroupKind, Resource]


class OrphanedPodFinder:
    def __init__(self, store: Store, worker: WorkerConnection, scope: Scope) -> None:
        self.is_busy = not scope.workload_name or (scope.job is not None and scope.job.kind == JOB.kind)
        self._store = store
        self._worker = worker
        self._scope = scope
        self._deleted_jobs: dict[str, Mirror] = {}
        self._orphaning_uids: set[str] = set()
        self._job_added = Notifier()

    def kueue_may_orphan_pods(self) -> bool:
        return self._worker.resources[WORKLOAD.group_kind].version == "v1beta1"

    def add_deleted_job(self, job: Mirror, *, is_orphaning: bool = False) -> None:
        """`is_orphaning` says that the Job is known to have been deleted without its pods."""
        self._deleted_jobs[job.uid], self.is_busy = job, True
        if is_orphaning:
            self._orphaning_uids.add(job.uid)
        self._job_added.notify_all()

    async def run(self) -> None:
        if self.is_busy:
            await self._scan_worker()
        while True:
            self.is_busy = bool(self._deleted_jobs)
            timeout = RESCAN_INTERVAL if self._get_cached() else None
            await self._job_added.wait_until(lambda: self._deleted_jobs, timeout)
            if self._deleted_jobs:
                await self._job_added.wait_until(lambda: self._orphaning_uids, BATCH_DELAY)
                await self._find_pods_of_deleted_jobs()
            elif self._get_cached():
                await self._scan_worker()

    async def _find_pods_of_deleted_jobs(self) -> None:
        jobs = self._deleted_jobs
        # Kubernetes may still be removing the owner from the pods, so these are listed a second time.
        self._deleted_jobs, self._orphaning_uids = {uid: jobs[uid] for uid in self._orphaning_uids}, set()
        uids_by_namespace = defaultdict(list)
        for job in jobs.values():
            uids_by_namespace[job.namespace].append(job.uid)
        for namespace, uids in uids_by_namespace.items():
            for batch in batched(uids, BATCH_SIZE, strict=False):
                for pod in await self._list_pods(namespace, f"{JOB_UID_LABEL} in ({','.join(batch)})"):
                    if parent := jobs.get(pod.labels.get(JOB_UID_LABEL, "")):
                        self._store.put_mirror(ORPHANED_PODS, self._build_mirror(pod, parent))

    async def _scan_worker(self) -> None:
        """Find the pods of Jobs that were deleted before this process watched them."""
        scope, requested_at = self._scope, time.monotonic()
        labels = JOB_UID_LABEL + (f",{JOB_NAME_LABEL}={scope.job.name}" if scope.job else "")
        pods = [pod for ns in scope.namespaces for pod in await self._list_pods(ns, labels, UNFINISHED)]
        while pods and not self._store.manager_status.has_synced:
            await anyio.sleep(SYNC_POLL_INTERVAL)
        job_names = {
            (workload.namespace, workload.name): workload.job.name
            for workload in (self._store.iterate_workloads() if pods else ())
            if workload.job
            and workload.job.group_kind == JOB.group_kind
            and not self._store.check_names.isdisjoint(workload.checks)
        }
        manager_jobs = {(namespace, job_name) for (namespace, _), job_name in job_names.items()}
        cached, mirrors = self._get_cached(), []
        for pod in pods:
            job_name, workload_name = pod.labels.get(JOB_NAME_LABEL), pod.annotations.get(POD_WORKLOAD, "")
            if pod.uid in cached:
                mirrors.append(cached[pod.uid])
            elif job_name and job_names.get((pod.namespace, workload_name)) == job_name:
                # A Workload's name has a hash of the manager Job's UID, so it proves the link.
                mirrors.append(self._build_mirror(pod, workload_name=workload_name))
            elif (pod.namespace, job_name) in manager_jobs or self.kueue_may_orphan_pods():
                mirrors.append(self._build_mirror(pod))
        self._store.replace_mirrors(self._worker.name, ORPHANED_PODS, mirrors, requested_at)

    async def _list_pods(self, namespace: str | None, labels: str, fields: str = "") -> list[Metadata]:
        query = Query(PODS, namespace, labels, metadata_only=True, fields=fields)
        async for attempt in build_retrying(0.5, 30):
            while not (self._worker.client and self._worker.resources):
                await self._job_added.wait(SYNC_POLL_INTERVAL if self._is_connecting() else 1)
            with attempt:
                try:
                    listing = await list_all(self._worker.client, query, _decode_if_ownerless)
                    return list(filter(None, listing.items))
                except MkgcError as error:
                    if not has_status(error, 403):
                        raise
                    log.warning("cannot list orphaned pods", cluster=self._worker.name, error=str(error))
        return []

    def _is_connecting(self) -> bool:
        return self._store.workers[self._worker.name].status.connection_error is None

    def _get_cached(self) -> Mapping[str, Mirror]:
        return self._store.workers[self._worker.name].mirrors_by_informer.get(ORPHANED_PODS, {})

    def _build_mirror(self, pod: Metadata, job: Mirror | None = None, workload_name: str = "") -> Mirror:
        return Mirror(
            worker=self._worker.name,
            resource=PODS,
            namespace=pod.namespace,
            name=pod.name,
            uid=pod.uid,
            workload_name=job.workload_name if job else workload_name,
            alternate_workload_name=job.alternate_workload_name if job else "",
            shared_job_key=job.shared_job_key if job else "",
            job_name=job.name if job else pod.labels.get(JOB_NAME_LABEL, ""),
            is_orphaned_pod=True,
            created_at=to_epoch_seconds(pod.creation_timestamp),
            local_queue=job.local_queue if job else "",
        )


def _decode_if_ownerless(raw: Raw) -> Metadata | None:
    pod = decode_metadata(raw)
    return None if pod.owner_references or pod.deletion_timestamp else pod
