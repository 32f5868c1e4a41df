"""The API client for one cluster."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any, Literal, Self

import aiohttp
import anyio
from msgspec.structs import replace

from mkgc.errors import MkgcError
from mkgc.kube.config import ClientConfig, ConfigProvider
from mkgc.kube.errors import ClusterError, NoResponseError, ReconnectError, StatusError
from mkgc.kube.resource import Resource
from mkgc.kube.response import (
    OBJECT_LIMIT,
    TRANSPORT_ERRORS,
    build_status_error,
    build_transport_error,
    read_body,
)
from mkgc.kube.throttling import retry_if_throttled
from mkgc.kube.transport import Transport
from mkgc.runtime.rate_limiter import RateLimiter

JSON = "application/json"
METADATA = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json"
METADATA_LIST = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"
MERGE_PATCH = "application/merge-patch+json"
ACCESS_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
SELF_SUBJECT_REVIEWS = "/apis/authentication.k8s.io/v1/selfsubjectreviews"

TIMEOUT = aiohttp.ClientTimeout(total=10)

type _Pool = Literal["requests", "probes"]
"""Probes have a pool of their own, so that they reuse one connection that is as old as the watches."""


class Client:
    """Unless `writable` is set, it sends no request that can change the cluster."""

    def __init__(
        self, provider: ConfigProvider, config: ClientConfig, *, qps: float = 0, writable: bool = False
    ) -> None:
        self.config = config
        self.rate_limiter = RateLimiter(qps, max(2 * qps, 1))
        self.clock_offset = time.time() - time.monotonic()
        """The cluster's clock minus the local monotonic clock, as of the first probe."""
        self._provider = provider
        self._writable = writable
        self._transports: dict[_Pool, Transport] = {}
        self._is_closed = False
        self._is_clock_synced = False
        self._probe_lock = anyio.Lock(fast_acquire=True)
        self._last_probe_sent_at = -math.inf
        self._request_scopes: set[anyio.CancelScope] = set()
        self._tasks: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._is_closed = True
        # aiohttp would let a connecting request hang, and end a resolving one with a bare CancelledError.
        for scope in self._request_scopes:
            scope.cancel()
        for task in self._tasks:
            task.cancel()
        with anyio.CancelScope(shield=True):
            for transport in self._transports.values():
                await transport.close()

    def start_task(self, function: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run `function` until the client is closed."""
        if not self._is_closed:
            self._tasks.append(asyncio.create_task(function()))

    async def refresh(self, *, refused: bool = False) -> None:
        """Reload the token. Raises ReconnectError if any other part of the configuration has changed."""
        config = await self._provider.load(refused=refused)
        if config != self.config:
            if replace(config, token=self.config.token, expires=self.config.expires) != self.config:
                raise ReconnectError("the client configuration has changed")
            self.config = config
            for transport in self._transports.values():
                transport.set_token(config.token)

    async def probe(self) -> None:
        """Raises unless the API server responds and accepts the credentials. Concurrent calls coalesce."""
        called_at = time.monotonic()
        async with self._probe_lock:
            if self._last_probe_sent_at < called_at:
                sent_at = time.monotonic()
                await self._send_probe()
                self._last_probe_sent_at = sent_at

    async def has_stayed_connected(self, since: float) -> bool:
        """Whether one connection has worked from `since`, on the monotonic clock, until now.

        If so, the API server has not restarted in that time, which a restore of etcd requires.
        """
        try:
            await self.probe()
        except MkgcError:
            return False
        return self._transports["probes"].last_connected_at <= since

    async def get(
        self,
        path: str,
        accept: str = JSON,
        timeout: aiohttp.ClientTimeout = TIMEOUT,
        limit: int = OBJECT_LIMIT,
    ) -> bytes:
        """GET a list page or a discovery document of at most `limit` bytes. Retries when throttled."""

        async def send_request() -> bytes:
            await self.rate_limiter.acquire()
            return await self._fetch_body("GET", path, {"Accept": accept}, None, timeout, limit)

        return await retry_if_throttled(send_request)

    async def read(
        self,
        resource: Resource,
        namespace: str | None,
        name: str,
        accept: str = JSON,
        *,
        skip_rate_limit: bool = False,
    ) -> bytes | None:
        """GET one object. Returns None only if the API server reports that this object does not exist."""
        if not skip_rate_limit:
            await self.rate_limiter.acquire()
        try:
            return await self._fetch_body("GET", resource.path(namespace, name), {"Accept": accept})
        except StatusError as error:
            if is_not_found(error, resource, name):
                return None
            raise

    async def write(
        self,
        method: str,
        path: str,
        body: dict[str, Any],
        *,
        accept: str = JSON,
        skip_rate_limit: bool = False,
    ) -> bytes:
        """Send one write, with no retry. Set `skip_rate_limit` if the caller has acquired a token."""
        if not self._writable and not (method == "POST" and path in (ACCESS_REVIEWS, SELF_SUBJECT_REVIEWS)):
            raise PermissionError(f"a read-only client cannot {method} {path}")
        if not skip_rate_limit:
            await self.rate_limiter.acquire()
        headers = {"Accept": accept, "Content-Type": MERGE_PATCH if method == "PATCH" else JSON}
        return await self._fetch_body(method, path, headers, body)

    async def get_etag(self, path: str, accept: str, known_etag: str) -> str:
        """The ETag of `path`, or "" if unavailable. No body is transferred if it equals `known_etag`."""
        headers = {"Accept": accept, "If-None-Match": known_etag} if known_etag else {"Accept": accept}
        await self.rate_limiter.acquire()
        try:
            async with self._stream(path, headers, TIMEOUT, "requests") as response:
                await read_body(response, OBJECT_LIMIT)
        except StatusError as error:
            return known_etag if error.status == 304 else ""
        return response.headers.get("ETag", "")

    def stream(
        self, path: str, accept: str, timeout: aiohttp.ClientTimeout
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """GET `path`, and leave the reading of the body to the caller."""
        return self._stream(path, {"Accept": accept}, timeout, "requests")

    @asynccontextmanager
    async def _stream(
        self, path: str, headers: dict[str, str], timeout: aiohttp.ClientTimeout, pool: _Pool
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with await self._send("GET", path, headers, None, timeout, pool) as response:
                yield response
        except TRANSPORT_ERRORS as error:
            raise build_transport_error(error, self.config.server) from None

    @asynccontextmanager
    async def open_websocket(
        self, path: str, protocol: str
    ) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
        try:
            with anyio.fail_after(TIMEOUT.total):
                websocket = await self._get_transport("requests").open_websocket(path, protocol)
        except aiohttp.WSServerHandshakeError as error:
            raise build_status_error(error.status, b"") from None
        except TRANSPORT_ERRORS as error:
            raise build_transport_error(error, self.config.server) from None
        async with websocket:
            yield websocket

    def _get_transport(self, pool: _Pool) -> Transport:
        if self._is_closed:
            raise ClusterError(f"the connection to {self.config.server} was closed")
        if pool not in self._transports:
            self._transports[pool] = Transport(self.config)
        return self._transports[pool]

    async def _send_probe(self) -> None:
        try:
            async with self._stream("/version", {"Accept": JSON}, TIMEOUT, "probes") as response:
                await read_body(response, OBJECT_LIMIT)
        except StatusError as error:
            if error.status not in (403, 429):
                raise
            return
        if not self._is_clock_synced:
            self._is_clock_synced = True
            with suppress(ValueError):
                server_time = parsedate_to_datetime(response.headers.get("Date", ""))
                self.clock_offset = server_time.timestamp() - time.monotonic()

    async def _fetch_body(
        self,
        method: str,
        path: str,
        headers: dict[str, str],
        body: object = None,
        timeout: aiohttp.ClientTimeout = TIMEOUT,
        limit: int = OBJECT_LIMIT,
    ) -> bytes:
        with anyio.CancelScope() as scope:
            self._request_scopes.add(scope)
            try:
                async with await self._send(method, path, headers, body, timeout, "requests") as response:
                    return await read_body(response, limit)
            except TRANSPORT_ERRORS as error:
                raise build_transport_error(error, self.config.server) from None
            finally:
                self._request_scopes.discard(scope)
        raise NoResponseError(f"cannot reach {self.config.server}: the connection was closed")

    async def _send(
        self,
        method: str,
        path: str,
        headers: dict[str, str],
        body: object,
        timeout: aiohttp.ClientTimeout,
        pool: _Pool,
    ) -> aiohttp.ClientResponse:
        token = self.config.token
        response = await self._get_transport(pool).send(method, path, headers, body, timeout)
        if response.status < 300:
            return response
        async with response:
            error_body = await read_body(response, OBJECT_LIMIT)
        if response.status == 401:
            await self.refresh(refused=token == self.config.token)
            # A write is not retried: its verdict may have changed while the token was fetched.
            if method == "GET" and token != self.config.token:
                return await self._send(method, path, headers, body, timeout, pool)
        raise build_status_error(response.status, error_body, response.headers.get("Retry-After", ""), token)


def is_not_found(error: StatusError, resource: Resource, name: str) -> bool:
    """Whether `error` is a 404 for this object. A missing CRD or a proxy's 404 page names no object."""
    return error.status == 404 and error.about == (resource.group, resource.plural, name)


@asynccontextmanager
async def connect(
    provider: ConfigProvider, *, qps: float = 0, writable: bool = False
) -> AsyncIterator[Client]:
    async with Client(provider, await provider.load(), qps=qps, writable=writable) as client:
        yield client
