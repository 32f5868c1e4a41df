"""Fills the store from one worker: the mirror Workloads, and the mirror jobs of each kind that it serves."""

import time
from contextlib import suppress
from functools import partial

from msgspec import Raw

from mkgc.cache.entries import share_with_cached
from mkgc.cache.orphaned_pods import ORPHANED_PODS, OrphanedPodFinder
from mkgc.cache.scope import Scope
from mkgc.cache.store import Store
from mkgc.errors import MkgcError
from mkgc.kinds import JOB, JOB_KINDS, WORKLOAD
from mkgc.kube.authorization import is_allowed
from mkgc.kube.client import Client
from mkgc.kube.discovery import GroupKind, discover
from mkgc.kube.informer import InformerSet, InformerSpec, NotInstalledError
from mkgc.kube.listing import Query
from mkgc.kube.reflector import EventHandler
from mkgc.kube.resource import Resource
from mkgc.kube.sync_status import InformerKey
from mkgc.kueue.config import KueueConfig
from mkgc.kueue.credentials import WorkerConfigProvider
from mkgc.kueue.jobs import decode_mirror_job
from mkgc.kueue.names import GROUP, ORIGIN
from mkgc.kueue.workloads import decode_mirror_workload
from mkgc.model import ORPHAN_FINALIZER, Mirror

PERMISSION_CACHE_SECONDS = 60


class WorkerInformers(InformerSet):
    def __init__(
        self, store: Store, provider: WorkerConfigProvider, config: KueueConfig, scope: Scope
    ) -> None:
        self.worker = store.workers[provider.registration.name]
        super().__init__(self.worker.name, self.worker.status, self._handle_status_change)
        self.provider = provider
        self.config = config
        self.resources: dict[GroupKind, Resource] = {}
        self.orphaned_pods = OrphanedPodFinder(store, self, scope)
        self.last_request_at = 0.0
        self.list_sources: dict[InformerKey, tuple[str, str]] = {}
        """The server and the origin of each informer's last list."""
        self._store = store
        self._scope = scope
        self._was_usable = False
        self._uncreatable: dict[InformerKey, tuple[bool, float]] = {}

    def get_client(self) -> Client:
        self.last_request_at = time.monotonic()
        return super().get_client()

    async def discover_informers(self, client: Client) -> dict[InformerKey, InformerSpec]:
        scope, origin = self._scope, self.config.origin
        job_kinds = {*JOB_KINDS, *self.config.external_kinds}
        if scope.job:
            job_kinds &= {scope.job.group_kind}
        resources = await discover(client, {WORKLOAD.group_kind, *job_kinds})
        if WORKLOAD.group_kind not in resources:
            raise NotInstalledError(
                f"Kueue is not installed on {client.config.server}: it serves no Workload in {GROUP}. "
                "Install Kueue there, or fix the worker's kubeconfig."
            )
        self.resources = resources
        specs = {}
        for group_kind, resource in resources.items():
            is_job = group_kind != WORKLOAD.group_kind
            name = scope.job.name if scope.job and is_job else scope.workload_name
            for namespace in scope.namespaces:
                key = InformerKey(*group_kind, namespace)
                specs[key] = InformerSpec(
                    Query(resource, namespace, f"{ORIGIN}={origin}", name, metadata_only=is_job),
                    _MirrorHandler(self._store, self, key, (client.config.server, origin)),
                    partial(self._is_uncreatable, client, key) if is_job else None,
                )
        for key in self.worker.mirrors_by_informer.keys() - specs.keys() - {ORPHANED_PODS}:
            self._store.replace_mirrors(self.name, key, [], time.monotonic())
        return specs

    async def _is_uncreatable(self, client: Client, key: InformerKey) -> bool:
        """Whether these are Kueue's own credentials and cannot have created a mirror of this kind."""
        if self.provider.has_local_credentials or self.worker.mirrors_by_informer.get(key):
            return False
        result, expires_at = self._uncreatable.get(key, (False, 0))
        if time.monotonic() >= expires_at:
            may_create = partial(is_allowed, client, "create")
            with suppress(MkgcError):
                # Credentials that may not create a Workload are not the ones that created the mirrors.
                result = await may_create(
                    self.resources[WORKLOAD.group_kind], key.namespace
                ) and not await may_create(self.resources[key[:2]], key.namespace)
                self._uncreatable[key] = (result, time.monotonic() + PERMISSION_CACHE_SECONDS)
        return result

    def _handle_status_change(self) -> None:
        self._store.notify_status_change(self.name)
        if self.worker.is_usable and not self._was_usable:
            self._store.recheck_assignments([self.name])
        self._was_usable = self.worker.is_usable


class _MirrorHandler(EventHandler[Mirror]):
    def __init__(
        self, store: Store, informers: WorkerInformers, key: InformerKey, source: tuple[str, str]
    ) -> None:
        self._store = store
        self._informers = informers
        self._worker = informers.worker
        self._key = key
        self._source = source
        self._resource = informers.resources[key[:2]]
        self._decode = decode_mirror_workload if key[:2] == WORKLOAD.group_kind else decode_mirror_job

    def convert(self, raw: Raw) -> Mirror:
        mirror = self._decode(self._worker.name, self._resource, raw)
        return share_with_cached(mirror, self._get_cached().get(mirror.uid))

    def replace(self, items: list[Mirror], requested_at: float) -> None:
        name, sources, cached = self._worker.name, self._informers.list_sources, self._get_cached()
        is_other_source = sources.get(self._key, self._source) != self._source
        sources[self._key] = self._source
        if is_other_source and not any(mirror.uid in cached for mirror in items):
            self._store.mark_lost(cached.values(), f"the previous server or origin of {name}")
        for mirror in self._store.replace_mirrors(name, self._key, items, requested_at):
            if self._key[:2] == JOB.group_kind:
                self._informers.orphaned_pods.add_deleted_job(mirror)

    def put(self, item: Mirror) -> None:
        self._store.put_mirror(self._key, item)

    def remove(self, item: Mirror) -> None:
        if self._key[:2] == JOB.group_kind and not item.is_child:
            finalizers = item.finalizers + self._get_cached().get(item.uid, item).finalizers
            if ORPHAN_FINALIZER in finalizers:
                self._informers.orphaned_pods.add_deleted_job(item, is_orphaning=True)
            elif (
                item.uid in self._worker.tombstones and self._informers.orphaned_pods.kueue_may_orphan_pods()
            ):
                # Kueue may have begun to delete this Job at the same time as mkgc.
                self._informers.orphaned_pods.add_deleted_job(item)
        self._store.remove_mirror(self._worker.name, self._key, item.uid)

    def fail(self, error: MkgcError) -> None:
        return

    def interrupt(self) -> None:
        return

    def _get_cached(self) -> dict[str, Mirror]:
        return self._worker.mirrors_by_informer.get(self._key, {})
