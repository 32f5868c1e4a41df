"""Connects the cache, the evaluator, the controllers and the audit log, and runs them in order."""

import gc
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

import anyio
import structlog

from mkgc import __version__
from mkgc.audit.files import Files
from mkgc.audit.record import Event
from mkgc.audit.writer import STALL, AuditLog, generate_stream_id
from mkgc.cache.clusters import ClusterSet
from mkgc.cache.scope import Scope, build_scope
from mkgc.controllers.controller_set import ControllerSet
from mkgc.controllers.enforcement import Enforcement, Targets
from mkgc.controllers.event_reporter import EventReporter
from mkgc.controllers.recorder import Recorder
from mkgc.controllers.write_gate import WriteGate
from mkgc.errors import MkgcError
from mkgc.kube.authorization import get_username
from mkgc.kube.client import connect
from mkgc.kube.event_recorder import EventRecorder
from mkgc.kube.leader_election import LeaderElector
from mkgc.policy.evaluator import Evaluator
from mkgc.policy.inputs import Policy, build_policy
from mkgc.remediation import CommandBuilder
from mkgc.runtime.tasks import run_in_background, run_until_first_completes
from mkgc.settings import Settings

log = structlog.get_logger()

SHUTDOWN_TIMEOUT = 1.0
"""For each step of a shutdown: the requests in flight, and the Events."""
USERNAME_TIMEOUT = 3.0
"""A daemon starts without the name of its user if the manager does not respond in this time."""


class App:
    def __init__(
        self,
        settings: Settings,
        *,
        scope: Scope | None = None,
        policy: Policy | None = None,
        targets: Targets | None = None,
        copy_to_stdout: bool = True,
    ) -> None:
        """Raises for invalid settings, before anything is recorded. `settings.once` makes a single pass."""
        self.settings = settings
        scope, single_pass = scope or build_scope(settings), settings.once
        self.clusters = clusters = ClusterSet(
            settings, scope, watch=not single_pass, writable=not settings.dry_run
        )
        stream_id, directory = generate_stream_id(), settings.audit_log
        files = (
            Files(directory, stream_id, settings.audit_keep, settings.audit_max_size) if directory else None
        )
        self.audit = AuditLog(stream_id, files, lambda: self.gate.update(), copy_to_stdout=copy_to_stdout)
        self._elector = None
        if settings.leader_elect and not (settings.dry_run or single_pass):
            self._elector = LeaderElector(
                clusters.manager_provider, settings.lease_namespace, settings.lease_name, self.audit.stream
            )
        self.gate: WriteGate = WriteGate(self.audit, self._elector, clusters.store.notify_status_change)
        policy = policy or build_policy(settings, single_pass=single_pass)
        self.evaluator = Evaluator(
            clusters.store, policy, single_pass=single_pass, is_partial=scope.is_partial
        )
        self.enforcement = Enforcement(settings, clusters.store, targets or Targets())
        self.recorder = Recorder(self.audit, clusters.manager, CommandBuilder(settings))
        self.events = EventRecorder(lambda: clusters.manager.client)
        if settings.events:
            self.recorder.observers.append(EventReporter(self.events, clusters.manager, self.enforcement))
        self.controllers = ControllerSet(
            clusters, self.evaluator, self.enforcement, self.gate, self.recorder, self.audit
        )

    async def run(self, body: Callable[[], Awaitable[object]]) -> None:
        """Run until `body` returns or raises, or until SIGTERM or SIGINT."""
        user, is_signalled = None, False

        async def read_user() -> None:
            nonlocal user
            user = await self._read_username()

        async def wait_for_signal() -> None:
            nonlocal is_signalled
            await anext(signals)
            is_signalled = True

        with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            await run_until_first_completes(wait_for_signal, read_user)
            if is_signalled:
                return
            async with self._start_tasks(user):
                await run_until_first_completes(wait_for_signal, body)
        if not await self.audit.commit(0):
            cause = self.audit.error or "a write hangs"
            raise MkgcError(f"the audit log cannot be written, so it lacks the last records: {cause}.")

    async def _read_username(self) -> str | None:
        timeout = self.settings.timeout if self.settings.once else USERNAME_TIMEOUT
        # The informers report the error of a manager that cannot be reached.
        with anyio.move_on_after(timeout), suppress(MkgcError):
            async with connect(self.clusters.manager_provider) as client:
                return await get_username(client)
        return None

    @asynccontextmanager
    async def _start_tasks(self, user: str | None) -> AsyncIterator[None]:
        """They stop in reverse order, so the Lease is released only when nothing more can be deleted."""
        audit, settings = self.audit, self.settings
        # Imported objects are permanent, so no garbage collection needs to scan them.
        gc.freeze()
        async with AsyncExitStack() as stack:
            # A single pass may share the directory of a daemon that has other retention settings.
            await stack.enter_async_context(
                run_in_background(partial(audit.run, apply_retention=not settings.once))
            )
            audit.write(
                Event.STARTED, version=__version__, settings=settings.model_dump(mode="json"), user=user
            )
            log.info("started", version=__version__, dry_run=settings.dry_run)
            if self._elector:
                elect = partial(self._elector.run, lambda: audit.error is None, self.gate.update)
                await stack.enter_async_context(run_in_background(elect))
            stack.push_async_callback(self._record_stop)
            await stack.enter_async_context(run_in_background(self.clusters.run))
            await stack.enter_async_context(run_in_background(self.events.run))
            stack.push_async_callback(self.events.flush, SHUTDOWN_TIMEOUT)
            await stack.enter_async_context(run_in_background(self.controllers.run))
            stack.push_async_callback(self._drain)
            yield

    async def _drain(self) -> None:
        self.gate.is_stopping = True
        with anyio.move_on_after(SHUTDOWN_TIMEOUT):
            await self.controllers.drain()

    async def _record_stop(self) -> None:
        self.audit.write(Event.STOPPED)
        await self.audit.commit(SHUTDOWN_TIMEOUT if self.audit.error else STALL)
        log.info("stopped")
