"""Lists and watches one resource, like client-go's Reflector."""

import random
import time
from typing import Protocol

import aiohttp
import anyio
import structlog
from msgspec import Raw

from mkgc.errors import MkgcError
from mkgc.kube.client import JSON, METADATA, Client
from mkgc.kube.errors import ClusterError, NoResponseError, TooLargeError, has_status
from mkgc.kube.listing import Query, list_all
from mkgc.kube.response import Status, build_status_error, decode
from mkgc.kube.throttling import MAX_THROTTLED_RETRIES, get_throttle_delay
from mkgc.kube.watch import WatchEvent, read_event_batches
from mkgc.runtime.backoff import build_retrying

log = structlog.get_logger()

WATCH_TIMEOUT_RANGE = (35, 45)
"""Range of `timeoutSeconds`. Bookmarks are not guaranteed, so only this bounds a healthy watch's silence."""
UNUSED_KIND_WATCH_TIMEOUT_RANGE = (180, 240)
"""For metadata-only watches that have seen no object: most of a fleet's watches, and of its idle CPU time."""
WATCH_TIMEOUT_MARGIN = 10
CLOCK_TOLERANCE = 0.05
MIN_WATCH_INTERVAL = 1.0
MIN_IDLE_TIMEOUT = 1.0
"""A connection that is lost after less silence than this was not closed for being idle."""
BACKOFF_RESET_DURATION = 5.0
MAX_RELIST_BACKOFF = 30.0
FAILURE_THRESHOLD = 3
"""Consecutive retryable list errors before the handler is notified."""
REFUSED_LIST_DELAY = 5.0


class EventHandler[T](Protocol):
    def convert(self, raw: Raw) -> T: ...

    def replace(self, items: list[T], requested_at: float) -> None:
        """`requested_at` is when the list's first request was sent, on the monotonic clock."""

    def put(self, item: T) -> None: ...

    def remove(self, item: T) -> None: ...

    def fail(self, error: MkgcError) -> None:
        """The handler's items are stale until the next `replace`."""

    def interrupt(self) -> None:
        """A watch ended before its `timeoutSeconds`, with or without an error, as when its CRD is deleted."""


class Reflector[T]:
    """Keeps `handler` in sync with the objects that `query` selects."""

    def __init__(self, client: Client, query: Query, handler: EventHandler[T]) -> None:
        self._client = client
        self._query = query
        self._handler = handler
        self._resource_version = ""
        self._has_seen_objects = False
        self._last_received_at = 0.0
        """When the last list, watch response or event arrived, on the monotonic clock."""

    async def run(self, *, watch: bool) -> None:
        """List and watch until cancelled. Without `watch`, return after one complete list."""
        backoff = 0.0
        while True:
            await self._list()
            if not watch:
                return
            started_at = time.monotonic()
            try:
                await self._watch_and_resume()
            except MkgcError as error:
                if time.monotonic() - started_at < BACKOFF_RESET_DURATION:
                    backoff = min(max(2 * backoff, 0.1), MAX_RELIST_BACKOFF)
                else:
                    backoff = 0
                    log.info("watch failed, relisting", **self._describe_failure(error))
                if has_status(error, 401, 403, 404, 405, 429) or backoff > 1:
                    self._handler.fail(error)
                await anyio.sleep(max(backoff * random.uniform(0.5, 1), getattr(error, "retry_after", 0)))

    async def _list(self) -> None:
        async for attempt in build_retrying(0.1, 2):
            with attempt:
                try:
                    requested_at = time.monotonic()
                    listing = await list_all(self._client, self._query, self._handler.convert)
                except MkgcError as error:
                    # The client has already retried a throttled request.
                    is_transient = (
                        isinstance(error, ClusterError) and error.retryable and not has_status(error, 429)
                    )
                    if not is_transient or attempt.retry_state.attempt_number >= FAILURE_THRESHOLD:
                        self._handler.fail(error)
                    if has_status(error, 403) or isinstance(error, TooLargeError):
                        await anyio.sleep(REFUSED_LIST_DELAY)
                    raise
        self._resource_version, self._last_received_at = listing.resource_version, time.monotonic()
        self._has_seen_objects = bool(listing.items)
        self._handler.replace(listing.items, requested_at)

    async def _watch_and_resume(self) -> None:
        """Watch from the last resourceVersion, until an error requires a relist."""
        throttled_count = 0
        while True:
            is_unused = self._query.metadata_only and not self._has_seen_objects
            timeout = random.randint(*(UNUSED_KIND_WATCH_TIMEOUT_RANGE if is_unused else WATCH_TIMEOUT_RANGE))
            await self._client.rate_limiter.acquire()
            started_at, resource_version = time.monotonic(), self._resource_version
            try:
                await self._watch(timeout)
            except MkgcError as error:
                self._handler.interrupt()
                throttled_count = throttled_count + 1 if has_status(error, 429) else 0
                if 0 < throttled_count <= MAX_THROTTLED_RETRIES:
                    await anyio.sleep(get_throttle_delay(error) or 0)
                elif not self._is_idle_timeout(error, started_at, timeout):
                    raise
                await self._verify_resumable(error)
                continue
            throttled_count = 0
            if time.monotonic() < started_at + timeout - CLOCK_TOLERANCE:
                self._handler.interrupt()
                if self._resource_version == resource_version:
                    await anyio.sleep(max(started_at + MIN_WATCH_INTERVAL - time.monotonic(), 0))
                await self._verify_resumable(ClusterError("the server ended the watch early"))

    async def _verify_resumable(self, error: MkgcError) -> None:
        """Raise `error` if the API server may have restarted: a restore invalidates the resourceVersion."""
        if not await self._client.has_stayed_connected(since=self._last_received_at):
            raise error
        log.debug("watch interrupted, resuming", **self._describe_failure(error))

    def _is_idle_timeout(self, error: MkgcError, started_at: float, timeout: float) -> bool:
        """Whether the peer closed an established, silent watch early, as a load balancer does."""
        return (
            isinstance(error, NoResponseError)
            and started_at < self._last_received_at
            and self._last_received_at + MIN_IDLE_TIMEOUT < time.monotonic()
            and time.monotonic() < self._last_received_at + timeout
        )

    async def _watch(self, timeout: int) -> None:
        path = self._query.path(
            watch="true",
            resourceVersion=self._resource_version,
            allowWatchBookmarks="true",
            timeoutSeconds=timeout,
        )
        accept = METADATA if self._query.metadata_only else JSON
        limits = aiohttp.ClientTimeout(connect=WATCH_TIMEOUT_MARGIN, sock_read=timeout + WATCH_TIMEOUT_MARGIN)
        async with self._client.stream(path, accept, limits) as response:
            self._last_received_at = time.monotonic()
            await read_event_batches(response.content, self._handle_events)

    def _handle_events(self, events: list[WatchEvent]) -> None:
        handler = self._handler
        for event in events:
            if event.type in ("ADDED", "MODIFIED"):
                self._has_seen_objects = True
                handler.put(handler.convert(event.object))
            elif event.type == "DELETED":
                handler.remove(handler.convert(event.object))
            elif event.type == "ERROR":
                code = decode(event.object, Status).code
                raise build_status_error(code, bytes(event.object), secret=self._client.config.token)
        self._resource_version, self._last_received_at = events[-1].get_resource_version(), time.monotonic()

    def _describe_failure(self, error: MkgcError) -> dict[str, str]:
        return {"server": self._client.config.server, "kind": self._query.resource.kind, "error": str(error)}
