"""Maintains a working client for one cluster across outages and credential changes."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

import anyio

from mkgc.errors import MkgcError
from mkgc.kube.client import Client
from mkgc.kube.config import ConfigProvider
from mkgc.kube.errors import ReconnectError
from mkgc.runtime.tasks import Notifier, get_delay_to_next_tick, run_until_first_completes

HEARTBEAT = 1.5
"""Seconds between probes."""
HEARTBEATS_PER_IDLE_PROBE = 3
SLOW_PROBE_THRESHOLD = 0.5
CONNECT_INTERVAL = 1.5


class ConnectionSupervisor:
    def __init__(
        self,
        provider: ConfigProvider,
        *,
        qps: float,
        writable: bool,
        is_idle: Callable[[], bool] = lambda: False,
    ) -> None:
        """While `is_idle()` returns True, probe every 4.5 s instead of every 1.5 s."""
        self._provider = provider
        self._qps = qps
        self._writable = writable
        self._is_idle = is_idle

    async def run(
        self, session: Callable[[Client], Awaitable[None]], on_lost: Callable[[MkgcError | None], None]
    ) -> None:
        """Run `session` with each new client. `on_lost` gets the error, or None for a plain reconnect."""
        while True:
            client, _ = await self._connect_with_retry(on_lost)
            async with client:
                started_at, retry_after = anyio.current_time(), 0
                try:
                    await run_until_first_completes(partial(session, client), partial(self._monitor, client))
                except ReconnectError:
                    on_lost(None)
                except MkgcError as error:
                    on_lost(error)
                    retry_after = getattr(error, "retry_after", 0)
            await anyio.sleep(max(retry_after, started_at + CONNECT_INTERVAL - anyio.current_time()))

    async def _connect_with_retry(self, on_error: Callable[[MkgcError], None]) -> tuple[Client, float]:
        """The first new client whose probe succeeds, and its latency. A hung attempt delays no other."""
        connected: Client | None = None
        latency = 0.0

        async def attempt_connection() -> None:
            nonlocal connected, latency
            client = None
            try:
                config = await self._provider.load()
                client = Client(self._provider, config, qps=self._qps, writable=self._writable)
                sent_at = anyio.current_time()
                await client.probe()
                if connected is None:
                    connected, latency = client, anyio.current_time() - sent_at
                    group.cancel_scope.cancel()
            except ReconnectError:
                pass
            except MkgcError as error:
                on_error(error)
            finally:
                if client and client is not connected:
                    await client.close()

        try:
            async with anyio.create_task_group() as group:
                while True:
                    group.start_soon(attempt_connection)
                    await anyio.sleep(CONNECT_INTERVAL)
        except BaseException:
            if connected:
                await connected.close()
            raise
        assert connected
        return connected, latency

    async def _monitor(self, client: Client) -> None:
        """Probe `client` and reload its credentials, until either fails or its connections stall."""
        probe_slow, probe_completed, is_probing = Notifier(), Notifier(), False

        async def probe_periodically() -> None:
            nonlocal is_probing
            while True:
                await self._wait_for_next_probe()
                await client.refresh()
                # A timer, because a task for each probe would double the CPU time of an idle fleet.
                timer = asyncio.get_running_loop().call_later(SLOW_PROBE_THRESHOLD, probe_slow.notify_all)
                is_probing = True
                await client.probe()
                is_probing = False
                timer.cancel()
                probe_completed.notify_all()

        async def check_slow_probes() -> None:
            wait_for_probe = partial(probe_completed.wait_until, lambda: not is_probing)
            while True:
                await probe_slow.wait()
                await run_until_first_completes(wait_for_probe, self._fail_if_new_connection_responds)

        await run_until_first_completes(probe_periodically, check_slow_probes)

    async def _wait_for_next_probe(self) -> None:
        for _ in range(HEARTBEATS_PER_IDLE_PROBE):
            await anyio.sleep(get_delay_to_next_tick(HEARTBEAT))
            if not self._is_idle():
                return

    async def _fail_if_new_connection_responds(self) -> None:
        """If a new connection responds before the old one, all old connections are presumed dead."""
        client, latency = await self._connect_with_retry(lambda _: None)
        await client.close()
        # A slow server responds out of order, and relisting would add to its load.
        await anyio.sleep(latency)
        raise ReconnectError("the open connections stopped responding")
