"""The connections to the manager and its workers, started and stopped as workers are registered."""

import time
from collections.abc import Callable
from functools import partial

import anyio
from anyio.abc import TaskGroup

from mkgc.cache.entries import Worker
from mkgc.cache.manager_informers import ManagerInformers
from mkgc.cache.scope import Scope
from mkgc.cache.store import Store
from mkgc.cache.worker_informers import WorkerInformers
from mkgc.errors import MkgcError, SettingsError
from mkgc.kube.connection import HEARTBEAT, ConnectionSupervisor
from mkgc.kube.errors import ClusterError
from mkgc.kueue.config import KueueConfig
from mkgc.kueue.credentials import CredentialsNotFoundError, WorkerConfigProvider, build_manager_provider
from mkgc.kueue.names import MULTIKUEUE
from mkgc.kueue.registry import Registration
from mkgc.runtime.tasks import Notifier, run_until_first_completes, run_with_restart
from mkgc.settings import Settings
from mkgc.text import quote_name, suggest_name

UNREGISTERED_POLL_INTERVAL = 2.0
UNREGISTERED_OUTAGE_TIMEOUT = 10.0
ORPHANED_POD_POLL_INTERVAL = 0.01


class ClusterSet:
    def __init__(self, settings: Settings, scope: Scope, *, watch: bool, writable: bool) -> None:
        """Without `watch`, each kind is listed once."""
        self.manager_provider = build_manager_provider(settings)
        self.scope = scope
        self.store = Store()
        self.manager = ManagerInformers(self.store, settings, scope, self._reconfigure)
        self.workers: dict[str, WorkerInformers] = {}
        self.status_changed = Notifier()
        self.removal_subscribers: list[Callable[[Worker], None]] = []
        """Called with a worker that is no longer watched, before its mirrors leave the store."""
        self.store.status_subscribers.append(self.status_changed.notify_all)
        self._settings = settings
        self._watch = watch
        self._writable = writable
        self._removed: dict[str, bool] = {}
        """Unregistered workers that are no longer watched, and whether each may still have mirrors."""
        self._task_group: TaskGroup

    async def run(self) -> None:
        supervisor = ConnectionSupervisor(
            self.manager_provider, qps=self._settings.qps, writable=self._writable
        )
        async with anyio.create_task_group() as self._task_group:
            await self.manager.run(supervisor, watch=self._watch)

    @property
    def is_settled(self) -> bool:
        """Whether every cluster has either been listed or has failed."""
        return self.manager.status.is_settled and all(w.status.is_settled for w in self.workers.values())

    @property
    def is_finding_orphaned_pods(self) -> bool:
        return any(w.orphaned_pods.is_busy and w.worker.is_usable for w in self.workers.values())

    async def wait_for_cache_sync(self, timeout: float) -> None:
        """Raise if the manager cannot be read. A worker that is not listed in time counts as down."""
        status = self.manager.status
        with anyio.move_on_after(timeout):
            await self.status_changed.wait_until(lambda: status.error or self.is_settled)
            while status.has_synced and self.is_finding_orphaned_pods:
                await anyio.sleep(ORPHANED_POD_POLL_INTERVAL)
        if status.connection_error and not isinstance(status.connection_error, ClusterError):
            raise status.connection_error
        if not status.has_synced:
            raise MkgcError(f"cannot read the manager: {status.error or f'no list within {timeout:g} s'}")
        known = {*self.store.registered_names, *self.workers, *self._settings.worker_contexts}
        for name in set(self._settings.cluster) - known:
            hint = suggest_name(name, known) or f" It has: {', '.join(sorted(known)) or 'none'}."
            raise SettingsError(f"--cluster: the manager has no MultiKueueCluster {quote_name(name)}.{hint}")
        for worker in self.workers.values():
            if not worker.status.is_settled:
                worker.handle_disconnect(
                    MkgcError(f"it was not listed within {timeout:g} s. Raise --timeout")
                )

    def require_multikueue_check(self) -> None:
        """For a single pass, after `wait_for_cache_sync`: refuse a cluster that is not a manager."""
        if not (self.store.check_names or self._settings.origin):
            raise SettingsError(
                f"{self.manager.get_client().config.server} is not a MultiKueue manager: no AdmissionCheck "
                f"has the controllerName {MULTIKUEUE}. "
                "Pass the manager's --context, or --origin if this cluster was the manager."
            )

    def _reconfigure(self) -> None:
        config, registrations, store = self.manager.config, self.manager.registrations, self.store
        if config is None or registrations is None:
            return
        registered = {name: Registration(name) for name in self._settings.worker_contexts} | registrations
        self._removed = {name: value for name, value in self._removed.items() if name not in registered}
        # A worker of a MultiKueueConfig with no MultiKueueCluster is watched if --kubeconfigs has its file.
        candidates = {
            name: Registration(name) for name in self.manager.configured_names - self._removed.keys()
        }
        for name, registration in (candidates | registered).items():
            if name not in self.workers and (name in self.scope.workers or not self.scope.workers):
                provider = WorkerConfigProvider(registration, self._settings, self.manager)
                if name in registered or provider.has_local_credentials:
                    self._start_worker(provider, config)
        for name, informers in self.workers.items():
            worker, current = informers.worker, registered.get(name)
            if current:
                informers.provider.registration = current
                worker.is_paused = current.paused
            worker.is_registered, worker.uid = current is not None, current.uid if current else ""
            if informers.config != config:
                informers.config = config
                informers.rediscovery_requested.notify_all()
        unregistered_names = store.registered_names - registrations.keys()
        store.registered_names = frozenset(registrations)
        possible_names = {*candidates, *registered, *(name for name, left in self._removed.items() if left)}
        store.unwatched_names = frozenset(possible_names - self.workers.keys())
        if unregistered_names:
            store.recheck_assignments(unregistered_names)
        store.notify_status_change()

    def _start_worker(self, provider: WorkerConfigProvider, config: KueueConfig) -> None:
        name = provider.registration.name
        self.store.workers[name] = Worker(name)
        informers = self.workers[name] = WorkerInformers(self.store, provider, config, self.scope)
        self._task_group.start_soon(self._run_worker, informers)

    async def _run_worker(self, informers: WorkerInformers) -> None:
        supervisor = ConnectionSupervisor(
            informers.provider,
            qps=self._settings.qps,
            writable=self._writable,
            is_idle=partial(self._is_idle, informers),
        )
        tasks = (
            partial(informers.run, supervisor, watch=self._watch),
            informers.orphaned_pods.run,
            partial(self._wait_until_removable, informers) if self._watch else anyio.sleep_forever,
        )
        error = MkgcError("unexpected error in mkgc. Please report its log")
        await run_with_restart(
            partial(run_until_first_completes, *tasks),
            partial(informers.handle_disconnect, error),
            cluster=informers.name,
        )
        worker = informers.worker
        for subscriber in self.removal_subscribers:
            subscriber(worker)
        del self.workers[worker.name]
        self._removed[worker.name] = not worker.is_usable or any(worker.iterate_mirrors())
        self.store.remove_worker(worker.name)
        self._reconfigure()

    async def _wait_until_removable(self, informers: WorkerInformers) -> None:
        """An unregistered worker stays watched while it has mirrors, responds, and has credentials."""
        worker, usable_at = informers.worker, time.monotonic()
        while True:
            if worker.is_registered:
                await self.status_changed.wait_until(lambda: not worker.is_registered)
                usable_at = time.monotonic()
            has_credentials = await self._has_credentials(informers)
            if not worker.status.error or worker.is_usable:
                usable_at = time.monotonic()
            if not worker.is_registered and (
                not has_credentials
                or time.monotonic() > usable_at + UNREGISTERED_OUTAGE_TIMEOUT
                or (worker.is_usable and not any(worker.iterate_mirrors()))
            ):
                return
            await anyio.sleep(UNREGISTERED_POLL_INTERVAL)

    async def _has_credentials(self, informers: WorkerInformers) -> bool:
        # A new provider, since the connection's own has cached them.
        provider = WorkerConfigProvider(informers.provider.registration, self._settings, self.manager)
        try:
            return provider.has_local_credentials or bool(await provider.load())
        except MkgcError as error:
            return not isinstance(error, CredentialsNotFoundError)

    def _is_idle(self, worker: WorkerInformers) -> bool:
        """Detecting a dead connection is urgent only during a deletion, or after a change on the manager."""
        return time.monotonic() > max(self.manager.last_event_at, worker.last_request_at) + 2 * HEARTBEAT
