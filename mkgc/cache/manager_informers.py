"""Fills the store from the manager: Workloads, MultiKueue's checks and workers, and Kueue's configuration."""

import math
import time
from collections.abc import Callable
from functools import partial
from operator import attrgetter

import structlog
from msgspec import Raw, Struct

from mkgc.cache.entries import share_with_cached
from mkgc.cache.scope import Scope
from mkgc.cache.store import Store
from mkgc.errors import MkgcError, SettingsError
from mkgc.kinds import WORKLOAD
from mkgc.kube.client import Client
from mkgc.kube.discovery import GroupKind, discover
from mkgc.kube.errors import ClusterError, has_status
from mkgc.kube.informer import InformerSet, InformerSpec, MappingHandler, NotInstalledError
from mkgc.kube.listing import Query, list_all
from mkgc.kube.meta import decode_metadata
from mkgc.kube.reflector import EventHandler
from mkgc.kube.resource import NAMESPACES, Resource
from mkgc.kube.response import decode
from mkgc.kube.sync_status import InformerKey
from mkgc.kueue.config import KueueConfig, read_config
from mkgc.kueue.names import ADMISSION_CHECK, GROUP, MULTIKUEUE_CLUSTER, MULTIKUEUE_CONFIG
from mkgc.kueue.registry import Check, Registration, decode_check, decode_registration
from mkgc.kueue.workloads import decode_manager_workload
from mkgc.model import Workload
from mkgc.settings import Settings

log = structlog.get_logger()

REQUIRED_KINDS = (WORKLOAD.group_kind, ADMISSION_CHECK, MULTIKUEUE_CLUSTER)
CRD_DELETION_WINDOW = 20.0
"""A watch that ends this soon after the deletion of the last Workload may have ended with its CRD."""


class _ConfigSpec(Struct):
    clusters: list[str] = []


class _MultiKueueConfig(Struct):
    spec: _ConfigSpec


class ManagerInformers(InformerSet):
    def __init__(
        self, store: Store, settings: Settings, scope: Scope, on_reconfigure: Callable[[], None]
    ) -> None:
        """`on_reconfigure` is called when `config`, `registrations` or `configured_names` has changed."""
        super().__init__("manager", store.manager_status, store.notify_status_change)
        self.resources: dict[GroupKind, Resource] = {}
        self.config: KueueConfig | None = None
        self.registrations: dict[str, Registration] | None = None
        self.configured_names: frozenset[str] = frozenset()
        """The workers in all MultiKueueConfigs, if those may be listed."""
        self.kueue_was_missing = False
        self.last_event_at = 0.0
        self.last_deletion_at = -math.inf
        self._store = store
        self._settings = settings
        self._scope = scope
        self._on_reconfigure = on_reconfigure

    def handle_disconnect(self, error: MkgcError | None) -> None:
        super().handle_disconnect(error)
        if isinstance(error, NotInstalledError):
            self._store.replace_workloads(None, [])
            self._store.forget_deletions()
        else:
            self.check_for_crd_deletion()

    def check_for_crd_deletion(self) -> None:
        """Call when a watch has ended early. A CRD can be deleted and re-created between two discoveries."""
        if time.monotonic() < self.last_deletion_at + CRD_DELETION_WINDOW and all(
            workload.terminating for workload in self._store.iterate_workloads()
        ):
            self._store.forget_deletions()

    async def discover_informers(self, client: Client) -> dict[InformerKey, InformerSpec]:
        resources = await discover(client, (*REQUIRED_KINDS, MULTIKUEUE_CONFIG))
        if missing := [kind for group, kind in REQUIRED_KINDS if (group, kind) not in resources]:
            self.kueue_was_missing = True
            raise NotInstalledError(
                f"Kueue is not installed on {client.config.server}: it serves no {missing[0]} in {GROUP}. "
                "Install Kueue, or pass the manager's --context."
            )
        self.resources = resources
        await self._read_config(client)
        await self._read_configured_names(client)
        get_name = attrgetter("name")
        specs = {
            InformerKey(*ADMISSION_CHECK): InformerSpec(
                Query(resources[ADMISSION_CHECK]), MappingHandler(decode_check, get_name, self._set_checks)
            ),
            InformerKey(*MULTIKUEUE_CLUSTER): InformerSpec(
                Query(resources[MULTIKUEUE_CLUSTER]),
                MappingHandler(decode_registration, get_name, self._set_registrations),
            ),
        }
        for namespace in self._scope.namespaces:
            specs[InformerKey(*WORKLOAD.group_kind, namespace)] = InformerSpec(
                Query(resources[WORKLOAD.group_kind], namespace, name=self._scope.workload_name),
                _WorkloadHandler(self._store, self, namespace),
            )
        if (selector := self._settings.enforce_namespace_selector) and not self._settings.dry_run:
            specs[InformerKey(*NAMESPACES.group_kind)] = InformerSpec(
                Query(NAMESPACES, labels=selector, metadata_only=True),
                MappingHandler(lambda raw: decode_metadata(raw).name, str, self._set_enforced_namespaces),
            )
        return specs

    async def _read_config(self, client: Client) -> None:
        try:
            config = await read_config(client, self._settings)
        except SettingsError:
            # Kueue reads the ConfigMap only at its start, so the last one that was read still applies.
            if self.config is None:
                raise
            return
        if config != self.config and not (self.config and config.configured_origin is None):
            self.config, self._store.origin_may_be_shared = config, config.is_origin_ambiguous
            log.info("found Kueue", api=self.resources[WORKLOAD.group_kind].api_version, origin=config.origin)
            self._store.notify_status_change()
            self._on_reconfigure()

    async def _read_configured_names(self, client: Client) -> None:
        """A MultiKueueConfig may be the only trace of a worker that was unregistered before mkgc started."""
        if MULTIKUEUE_CONFIG not in self.resources:
            return
        query = Query(self.resources[MULTIKUEUE_CONFIG])
        try:
            listing = await list_all(client, query, partial(decode, target_type=_MultiKueueConfig))
        except ClusterError as error:
            if error.retryable:
                raise
            log.debug("cannot list MultiKueueConfigs", error=str(error))
            return
        names = frozenset(name for config in listing.items for name in config.spec.clusters)
        if names != self.configured_names:
            self.configured_names = names
            self._on_reconfigure()

    def _set_checks(self, checks: dict[str, Check]) -> None:
        names = frozenset(name for name, check in checks.items() if check.multikueue)
        if names != self._store.check_names:
            self._store.check_names = names
            self._store.notify_status_change()

    def _set_registrations(self, registrations: dict[str, Registration]) -> None:
        self.registrations = dict(registrations)
        self._on_reconfigure()

    def _set_enforced_namespaces(self, names: dict[str, str]) -> None:
        self._store.enforced_namespaces = frozenset(names)
        self._store.notify_status_change()


class _WorkloadHandler(EventHandler[Workload]):
    def __init__(self, store: Store, manager: ManagerInformers, namespace: str | None) -> None:
        self._store = store
        self._manager = manager
        self._namespace = namespace

    def convert(self, raw: Raw) -> Workload:
        workload = decode_manager_workload(raw)
        entry = self._store.get_entry(workload.namespace, workload.name)
        return share_with_cached(workload, entry.workload if entry else None)

    def replace(self, items: list[Workload], requested_at: float) -> None:
        store = self._store
        cached_uids = {w.uid for w in store.iterate_workloads() if self._namespace in (None, w.namespace)}
        if cached_uids and cached_uids.isdisjoint(workload.uid for workload in items):
            # No Workload is left, so the CRD may have been re-created while the watch was down.
            store.forget_deletions()
        del cached_uids
        store.replace_workloads(self._namespace, items)
        for workload in items:
            if workload.terminating:
                self._observe_deletion(workload)

    def put(self, item: Workload) -> None:
        self._manager.last_event_at = time.monotonic()
        self._store.put_workload(item)
        if item.terminating:
            self._observe_deletion(item)

    def remove(self, item: Workload) -> None:
        self._observe_deletion(item)
        self._store.remove_workload(item.namespace, item.name)

    def fail(self, error: MkgcError) -> None:
        if has_status(error, 404):
            self._store.forget_deletions()

    def interrupt(self) -> None:
        self._manager.check_for_crd_deletion()

    def _observe_deletion(self, workload: Workload) -> None:
        self._manager.last_deletion_at = now = time.monotonic()
        self._store.observe_deletion(workload, now)
        entry = self._store.get_entry(workload.namespace, workload.name)
        if entry and entry.mirrors:
            # Discovery shows whether the CRD is being deleted.
            self._manager.rediscovery_requested.notify_all()
