"""The informers of one cluster, started and stopped as discovery finds the kinds that it serves."""

import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import anyio
import structlog
from anyio.abc import TaskGroup
from msgspec import Raw

from mkgc.errors import MkgcError
from mkgc.kube.client import Client
from mkgc.kube.connection import ConnectionSupervisor
from mkgc.kube.errors import ClusterError, has_status
from mkgc.kube.listing import Query
from mkgc.kube.reflector import EventHandler, Reflector
from mkgc.kube.sync_status import InformerKey, SyncStatus
from mkgc.runtime.once import OnceSet
from mkgc.runtime.tasks import Notifier, get_delay_to_next_tick

log = structlog.get_logger()

REDISCOVERY_INTERVAL = 15
"""Kueue gets upgraded, and operators get installed."""
MINIMUM_REDISCOVERY_INTERVAL = 1
WARNING_INTERVAL = 300
WATCH_LAG_TIMEOUT = 2.0
MINIMUM_RESTART_INTERVAL = 10.0


class NotInstalledError(MkgcError):
    """The cluster does not serve a required kind."""


class InformerSpec(NamedTuple):
    query: Query
    handler: EventHandler[Any]
    is_known_empty: Callable[[], Awaitable[bool]] | None = None
    """Called when the list is forbidden. If it returns True, the informer is synced with no objects."""


class MappingHandler[T, K](EventHandler[T]):
    """For a kind with few objects: `on_change` gets all of them after each change."""

    def __init__(
        self, decode: Callable[[Raw], T], get_key: Callable[[T], K], on_change: Callable[[dict[K, T]], None]
    ) -> None:
        self._decode = decode
        self._get_key = get_key
        self._on_change = on_change
        self._items: dict[K, T] = {}

    def convert(self, raw: Raw) -> T:
        return self._decode(raw)

    def replace(self, items: list[T], requested_at: float) -> None:
        self._items = {self._get_key(item): item for item in items}
        self._on_change(self._items)

    def put(self, item: T) -> None:
        if self._items.get(self._get_key(item)) != item:
            self._items[self._get_key(item)] = item
            self._on_change(self._items)

    def remove(self, item: T) -> None:
        self._items.pop(self._get_key(item), None)
        self._on_change(self._items)

    def fail(self, error: MkgcError) -> None:
        return

    def interrupt(self) -> None:
        return


class InformerSet(ABC):
    def __init__(self, name: str, status: SyncStatus, on_status_change: Callable[[], None]) -> None:
        self.name = name
        self.status = status
        self.client: Client | None = None
        self.rediscovery_requested = Notifier()
        self._on_status_change = on_status_change
        self._informers: dict[InformerKey, _Informer[Any]] = {}
        self._warnings = OnceSet[InformerKey]()
        self._task_group: TaskGroup
        self._watch = True
        self._restart_allowed_at = 0.0

    @abstractmethod
    async def discover_informers(self, client: Client) -> Mapping[InformerKey, InformerSpec]:
        """Return the informers that should run, given what the cluster serves now."""

    def get_client(self) -> Client:
        if self.client is None:
            raise ClusterError(str(self.status.connection_error or f"{self.name} is not connected"))
        return self.client

    async def run(self, supervisor: ConnectionSupervisor, *, watch: bool) -> None:
        """Without `watch`, each kind is listed once."""
        self._watch = watch
        await supervisor.run(self._run_session, self.handle_disconnect)

    def handle_disconnect(self, error: MkgcError | None) -> None:
        previous = (self.status.error, bool(self.status.expected))
        self.status.mark_disconnected(error)
        if previous != (self.status.error, False):
            self._on_status_change()

    def handle_request_error(self, error: MkgcError) -> None:
        """An upgrade of Kueue shows as a version that is not found, or whose conversion fails."""
        if isinstance(error, NotInstalledError) or has_status(error, 404, *range(500, 600)):
            self.rediscovery_requested.notify_all()

    def restart_if_stale(self, group_kind: tuple[str, str], is_stale: Callable[[], bool]) -> None:
        """List the kind again if `is_stale()` still returns True after the watch has had time to deliver."""

        async def restart() -> None:
            await anyio.sleep(WATCH_LAG_TIMEOUT)
            if is_stale():
                log.warning("a live read contradicts the watch", cluster=self.name, kind=group_kind[1])
                self._restart_allowed_at = time.monotonic() + MINIMUM_RESTART_INTERVAL
                for key in [key for key in self._informers if key[:2] == group_kind]:
                    self._informers[key].scope.cancel()
                    self._start_informer(key, self._informers[key].spec)

        if self.client and time.monotonic() >= self._restart_allowed_at:
            self._restart_allowed_at = time.monotonic() + WATCH_LAG_TIMEOUT
            self._task_group.start_soon(restart)

    async def _run_session(self, client: Client) -> None:
        self.status.clock_offset = client.clock_offset
        failure: MkgcError | None = None
        async with anyio.create_task_group() as self._task_group:
            self.client = client
            try:
                await self._run_discovery(client)
            except MkgcError as error:
                # Raised outside the task group, which would wrap it.
                failure = error
                self._task_group.cancel_scope.cancel()
            finally:
                self.client = None
                self._informers.clear()
        if failure:
            raise failure

    async def _run_discovery(self, client: Client) -> None:
        desired = await self.discover_informers(client)
        while True:
            self._sync_informers(desired)
            not_before = anyio.current_time() + MINIMUM_REDISCOVERY_INTERVAL
            await self.rediscovery_requested.wait(
                get_delay_to_next_tick(REDISCOVERY_INTERVAL) if self._watch else None
            )
            await anyio.sleep_until(not_before)
            try:
                desired = await self.discover_informers(client)
            except ClusterError as error:
                log.debug("discovery failed", cluster=self.name, error=str(error))

    def _sync_informers(self, desired: Mapping[InformerKey, InformerSpec]) -> None:
        outdated = [
            key
            for key, informer in self._informers.items()
            if key not in desired or desired[key].query != informer.spec.query
        ]
        for key in outdated:
            self._informers.pop(key).scope.cancel()
        missing = desired.keys() - self._informers.keys()
        if outdated or missing:
            self.status.set_expected(self._informers)
            self.status.set_expected(desired)
            self._on_status_change()
        for key in missing:
            self._start_informer(key, desired[key])

    def _start_informer(self, key: InformerKey, spec: InformerSpec) -> None:
        self._informers[key] = informer = _Informer[Any](spec, partial(self._handle_list_result, key))
        self._task_group.start_soon(informer.run, self.get_client(), self._watch)

    def _handle_list_result(self, key: InformerKey, error: MkgcError | None) -> None:
        is_transition = key not in (self.status.failed if error else self.status.listed)
        if error:
            self.status.mark_failed(key, error)
            if not has_status(error, 403):
                self.rediscovery_requested.notify_all()
            interval_index = time.monotonic() // WARNING_INTERVAL
            self._warnings.retain(key, [interval_index])
            if is_transition and self._warnings.add(key, interval_index):
                log.warning("cannot list", cluster=self.name, kind=key.kind, error=str(error))
        else:
            self.status.mark_listed(key)
        if is_transition:
            self._on_status_change()


class _Informer[T]:
    """Runs one reflector, passes its events to the handler, and reports the result of each list."""

    def __init__(self, spec: InformerSpec, on_list_result: Callable[[MkgcError | None], None]) -> None:
        self.spec = spec
        self.scope = anyio.CancelScope()
        self._on_list_result = on_list_result
        self._task_group: TaskGroup
        handler = spec.handler
        self.convert, self.put, self.remove = handler.convert, handler.put, handler.remove
        self.interrupt = handler.interrupt

    async def run(self, client: Client, watch: bool) -> None:
        with self.scope:
            async with anyio.create_task_group() as self._task_group:
                await Reflector[T](client, self.spec.query, self).run(watch=watch)

    def replace(self, items: list[T], requested_at: float) -> None:
        self.spec.handler.replace(items, requested_at)
        self._on_list_result(None)

    def fail(self, error: MkgcError) -> None:
        self.spec.handler.fail(error)
        if self.spec.is_known_empty and has_status(error, 403):
            self._task_group.start_soon(self._report_forbidden, self.spec.is_known_empty, error)
        else:
            self._on_list_result(error)

    async def _report_forbidden(
        self, is_known_empty: Callable[[], Awaitable[bool]], error: MkgcError
    ) -> None:
        self._on_list_result(None if await is_known_empty() else error)
