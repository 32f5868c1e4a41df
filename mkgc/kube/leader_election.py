"""Leader election on a Lease, timed on the local monotonic clock because the replicas' clocks may differ."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import anyio
import structlog

from mkgc.errors import MkgcError
from mkgc.kube.client import Client, connect
from mkgc.kube.config import ConfigProvider
from mkgc.kube.errors import StatusError, has_status
from mkgc.kube.meta import format_micro_time
from mkgc.kube.resource import LEASES
from mkgc.kube.response import decode

log = structlog.get_logger()

LEASE_DURATION = 15
RENEW_DEADLINE = 10
RENEW_PERIOD = 2
RETRY_PERIOD = 1
"""Seconds before a retry, and between a standby's reads of the Lease."""
REQUEST_TIMEOUT = 4
RELEASE_TIMEOUT = 2


class LeaderElector:
    def __init__(self, provider: ConfigProvider, namespace: str | None, name: str, identity: str) -> None:
        """If `namespace` is None, the Lease is in the namespace of the pod or the context."""
        self._provider = provider
        self._namespace = namespace
        self._name = name
        self._identity = identity
        self._held_until = -math.inf
        self._may_hold_lease = False
        self._observed_record = ""
        """The holder and renewTime of another replica's Lease."""
        self._observed_expiry = 0.0

    @property
    def is_leader(self) -> bool:
        """Derived from the clock, so it is False as soon as a suspended process resumes."""
        return time.monotonic() < self._held_until

    async def run(self, is_eligible: Callable[[], bool], on_change: Callable[[], None]) -> None:
        """Acquire and renew the Lease while `is_eligible()` returns True. Release it when cancelled."""
        last_logged_error = ""
        try:
            while True:
                try:
                    # A dedicated client, replaced after any error: no backlog or dead socket delays it.
                    async with connect(self._provider, writable=True) as client:
                        self._namespace = self._namespace or client.config.namespace
                        while True:
                            with anyio.fail_after(REQUEST_TIMEOUT):
                                await client.refresh()
                            await (self._acquire_or_renew(client) if is_eligible() else self._release(client))
                            last_logged_error = ""
                            on_change()
                            await anyio.sleep(RENEW_PERIOD if self.is_leader else RETRY_PERIOD)
                except (MkgcError, TimeoutError) as error:
                    if has_status(error, 403):
                        # Revoking the permission is how an operator stops a leader that cannot be replaced.
                        self._held_until = -math.inf
                    cause = str(error) or "the request to the manager timed out"
                    if cause != last_logged_error and not has_status(error, 409):
                        log.warning(
                            "cannot acquire or renew the Lease", namespace=self._namespace, error=cause
                        )
                    last_logged_error = cause
                    on_change()
                    await anyio.sleep(max(RETRY_PERIOD, getattr(error, "retry_after", 0)))
        finally:
            if self._may_hold_lease:
                with anyio.move_on_after(RELEASE_TIMEOUT, shield=True), suppress(MkgcError):
                    async with connect(self._provider, writable=True) as client:
                        # A renewal that was in flight can make the first attempt conflict.
                        with suppress(StatusError):
                            await self._release(client)
                        await self._release(client)

    async def _read_lease(self, client: Client) -> dict[str, Any] | None:
        with anyio.fail_after(REQUEST_TIMEOUT):
            body = await client.read(LEASES, self._namespace, self._name)
        return None if body is None else decode(body, dict[str, Any])

    async def _write_lease(self, client: Client, lease: dict[str, Any] | None, spec: dict[str, Any]) -> None:
        method, name = ("PUT", self._name) if lease else ("POST", None)
        body = {"metadata": {"name": self._name}, **(lease or {}), "spec": spec}
        with anyio.fail_after(REQUEST_TIMEOUT):
            await client.write(method, LEASES.path(self._namespace, name), body)

    async def _acquire_or_renew(self, client: Client) -> None:
        lease = await self._read_lease(client)
        spec = (lease or {}).get("spec", {})
        holder = spec.get("holderIdentity")
        if lease and holder and holder != self._identity:
            self._held_until, self._may_hold_lease = -math.inf, False
            record = f"{holder} {spec.get('renewTime')}"
            if record != self._observed_record:
                self._observed_record = record
                self._observed_expiry = time.monotonic() + spec.get("leaseDurationSeconds", LEASE_DURATION)
        # Also wait if the Lease was deleted: its holder keeps leading until its renew deadline.
        if (holder != self._identity and (holder or not lease)) and time.monotonic() < self._observed_expiry:
            return
        now = format_micro_time()
        spec = {
            **spec,
            "holderIdentity": self._identity,
            "leaseDurationSeconds": LEASE_DURATION,
            "renewTime": now,
        }
        if holder != self._identity:
            spec |= {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
        # Set before the write, whose response may be lost.
        sent_at, self._may_hold_lease = time.monotonic(), True
        await self._write_lease(client, lease, spec)
        self._held_until = sent_at + RENEW_DEADLINE
        self._observed_record, self._observed_expiry = "", 0

    async def _release(self, client: Client) -> None:
        self._held_until = -math.inf
        lease = await self._read_lease(client) if self._may_hold_lease else None
        if lease and lease.get("spec", {}).get("holderIdentity") == self._identity:
            await self._write_lease(
                client, lease, {**lease["spec"], "holderIdentity": "", "renewTime": format_micro_time()}
            )
        self._may_hold_lease = False
