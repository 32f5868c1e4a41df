"""A loopback proxy in front of a cluster, for faults that a real API server cannot be made to produce.

It terminates TLS, so it forwards tokens but not client certificates. It runs on the test's event loop.
"""

import asyncio
import json
import math
import re
import ssl
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from email.utils import formatdate
from http import HTTPStatus

import aiohttp
from aiohttp import web
from yarl import URL

from mkgc.sandbox.processes import get_free_port
from tests.support.waiting import wait_until

HOP_HEADERS = {"host", "connection", "content-length", "transfer-encoding", "keep-alive"}
TIMESTAMP = re.compile(rb'("(?:creationTimestamp|deletionTimestamp|lastTransitionTime)": ?")([^"]+)')
EXPIRED_EVENT = json.dumps(
    {"type": "ERROR", "object": {"kind": "Status", "code": 410, "message": "too old resource version"}}
)


@dataclass
class RecordedRequest:
    """A request that reached the proxy. `status` is None until the response starts."""

    method: str
    path: str
    query: dict
    headers: dict
    body: bytes
    connection: int
    time: float = field(default_factory=time.monotonic)
    status: int | None = None

    @property
    def watch(self):
        return self.query.get("watch") in ("1", "true", "True")


class Fault:
    """Applies to the first `times` matching requests, until it is cleared or its `with` block exits.

    `path` is a regular expression for the path without its query. `when` is a predicate on a RecordedRequest.
    """

    def __init__(self, action, *, method=None, path="", when=None, times=math.inf):
        self.action, self.hits, self.cleared = action, [], asyncio.Event()
        self._method, self._path, self._when, self._times = method, path, when, times

    def matches(self, recorded):
        return (
            not self.cleared.is_set()
            and len(self.hits) < self._times
            and self._method in (None, recorded.method)
            and re.search(self._path, recorded.path)
            and (not self._when or self._when(recorded))
        )

    async def wait_for_hits(self, count=1, timeout=15):
        """Wait until the fault has matched `count` requests."""
        await wait_until(lambda: min(len(self.hits), count), count, timeout=timeout, step=0.01)

    def clear(self):
        """End the fault, and release the requests that it holds."""
        self.cleared.set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.clear()


class Proxy:
    """An async context manager. The methods for per-request faults accept Fault's keyword arguments."""

    def __init__(self, cluster):
        self.cluster, self.port = cluster, get_free_port()
        self.url = f"https://127.0.0.1:{self.port}"
        self.requests = []
        self.clock_shift = 0  # seconds added to the Date header and to the timestamps of objects
        self.page_size = None  # replaces the limit of every list that has one
        self._connections, self._dropped_connections, self._faults, self._handlers = [], set(), [], set()
        self._listener, self._is_dropping = None, False
        self._black_hole_server, self._black_hole_writers = None, []
        self._open_watches = {}
        self._events_allowed = asyncio.Event()
        self._events_allowed.set()

    async def __aenter__(self):
        directory = self.cluster.sandbox.directory
        self._tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self._tls.load_cert_chain(directory / "tls.crt", directory / "tls.key")
        self._upstream = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=self.cluster.sandbox.tls, limit=0),
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
            skip_auto_headers=["Accept", "Accept-Encoding", "Content-Type", "User-Agent"],
        )
        self._server = web.Server(self._handle_request, handler_cancellation=True, access_log=None)
        await self.restore()
        return self

    async def __aexit__(self, *_):
        await self.restore()
        self.refuse()
        for writer in self._black_hole_writers:
            writer.transport.abort()
        for handler in self._handlers:
            handler.cancel()
        await asyncio.gather(*self._handlers, return_exceptions=True)
        await self._server.shutdown(1)
        await self._upstream.close()

    def build_kubeconfig(self, user="mkgc"):
        return self.cluster.build_kubeconfig(user, url=self.url)

    @property
    def connections(self):
        """The number of accepted connections."""
        return len(self._connections)

    @property
    def open_connections(self):
        return sum(connection.transport is not None for connection in self._connections)

    # Faults that affect every request.

    def refuse(self):
        """Reset every connection, and refuse new ones until `restore`."""
        if self._listener:
            self._listener.close()
            self._listener = None
        self.disconnect()

    def disconnect(self):
        """Reset every connection, once."""
        for connection in self._connections:
            if connection.transport:
                connection.transport.abort()

    def drop_traffic(self):
        """No connection that is opened before `restore` carries another response. None is closed."""
        self._is_dropping = True
        self._dropped_connections.update(self._connections)

    async def black_hole(self):
        """Drop all responses, and do not complete the TLS handshake of new connections until `restore`."""
        self.drop_traffic()
        self._listener.close()
        self._listener = None
        self._black_hole_server = await asyncio.start_server(
            lambda _, writer: self._black_hole_writers.append(writer), "127.0.0.1", self.port
        )

    @contextmanager
    def hold_events(self):
        """Delay every watch event until the block exits. Other requests are forwarded."""
        self._events_allowed.clear()
        try:
            yield
        finally:
            self._events_allowed.set()

    async def expire_watches(self, path):
        """End the open watches that match the pattern `path` with a 410, which requires a new list."""
        for handler, (recorded, response) in list(self._open_watches.items()):
            if re.search(path, recorded.path):
                await response.write_eof(f"{EXPIRED_EVENT}\n".encode())
                handler.cancel()

    async def restore(self):
        """Clear every fault, so that new connections work."""
        self._is_dropping = False
        for fault in self._faults:
            fault.clear()
        self._faults = []
        if self._black_hole_server:
            self._black_hole_server.close()
            self._black_hole_server = None
        loop = asyncio.get_running_loop()
        self._listener = self._listener or await loop.create_server(
            self._accept_connection, "127.0.0.1", self.port, ssl=self._tls
        )

    def redirect_to(self, cluster):
        """Forward to another cluster from the same address."""
        self.cluster = cluster
        self.disconnect()

    # Per-request faults.

    def respond(self, status, body=None, headers=None, **match):
        """Respond without forwarding. `body` is a dict for JSON, text for HTML, or None for a Status."""
        phrase = HTTPStatus(status).phrase
        if body is None:
            reason = {410: "Expired", 500: "InternalError"}.get(status, phrase.replace(" ", ""))
            body = {"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": status}
            body |= {"reason": reason, "message": f"{phrase}, says the proxy"}
        text, content_type = (
            (body, "text/html") if isinstance(body, str) else (json.dumps(body), "application/json")
        )

        async def action(request, recorded, fault):
            recorded.status = status
            defaults = {"Content-Type": content_type, "Date": self._format_date()}
            return web.Response(status=status, body=text.encode(), headers=defaults | (headers or {}))

        return self._add_fault(action, match)

    def hold(self, **match):
        """Forward requests only once the fault is cleared. With no arguments, the cluster hangs."""

        async def action(request, recorded, fault):
            await fault.cleared.wait()
            return await self._forward_request(request, recorded)

        return self._add_fault(action, match)

    def hold_response(self, **match):
        """Forward requests at once, and delay their responses until the fault is cleared."""

        async def action(request, recorded, fault):
            return await self._forward_request(request, recorded, gate=fault.cleared)

        return self._add_fault(action, match)

    def delay(self, seconds, **match):
        async def action(request, recorded, fault):
            await asyncio.sleep(seconds)
            return await self._forward_request(request, recorded)

        return self._add_fault(action, match)

    def drop_response(self, **match):
        """Forward requests, and reset the connection instead of returning the response."""

        async def action(request, recorded, fault):
            async with self._send_upstream(request, recorded) as upstream_response:
                await upstream_response.read()
            return self._reset_connection(request)

        return self._add_fault(action, match)

    def truncate_lists(self, status=None, *, page_size=1, **match):
        """Limit pages to `page_size`, and fail each but the first with `status` or a connection reset."""
        self.page_size = page_size
        match["when"] = lambda recorded: bool(recorded.query.get("continue"))
        if status:
            return self.respond(status, **match)

        async def action(request, recorded, fault):
            return self._reset_connection(request)

        return self._add_fault(action, match)

    def _add_fault(self, action, match):
        self._faults.append(Fault(action, **match))
        return self._faults[-1]

    def _accept_connection(self):
        self._connections.append(connection := self._server())
        if self._is_dropping:
            self._dropped_connections.add(connection)
        return connection

    async def _handle_request(self, request):
        self._handlers.add(task := asyncio.current_task())
        task.add_done_callback(self._handlers.discard)
        task.add_done_callback(lambda _: self._open_watches.pop(task, None))
        body = await request.content.read()
        connection_index = self._connections.index(request.protocol)
        recorded = RecordedRequest(
            request.method, request.path, dict(request.query), dict(request.headers), body, connection_index
        )
        self.requests.append(recorded)
        await self._hang_if_dropped(request)
        try:
            for fault in self._faults:
                if fault.matches(recorded):
                    fault.hits.append(recorded)
                    return await fault.action(request, recorded, fault)
            return await self._forward_request(request, recorded)
        except aiohttp.ClientError, ConnectionError:
            await self._hang_if_dropped(request)
            return self._reset_connection(request)

    def _send_upstream(self, request, recorded):
        url = URL(self.cluster.url + request.raw_path, encoded=True)
        if self.page_size and "limit" in recorded.query:
            url = url.update_query(limit=self.page_size)
        headers = _filter_hop_headers(request.headers)
        if self.clock_shift:
            headers = [(name, value) for name, value in headers if name.lower() != "accept-encoding"]
        return self._upstream.request(
            recorded.method, url, headers=headers, data=recorded.body or None, allow_redirects=False
        )

    async def _forward_request(self, request, recorded, gate=None):
        async with self._send_upstream(request, recorded) as upstream_response:
            if gate:
                await gate.wait()
            await self._hang_if_dropped(request)
            recorded.status = upstream_response.status
            response = web.StreamResponse(
                status=upstream_response.status, headers=_filter_hop_headers(upstream_response.headers)
            )
            response.headers["Date"] = self._format_date()
            await response.prepare(request)
            if recorded.watch:
                self._open_watches[asyncio.current_task()] = recorded, response
            chunks = upstream_response.content.iter_any()
            async for chunk in _shift_timestamps(chunks, self.clock_shift) if self.clock_shift else chunks:
                if recorded.watch:
                    await self._events_allowed.wait()
                await self._hang_if_dropped(request)
                await response.write(chunk)
            await self._hang_if_dropped(request)
            return response

    async def _hang_if_dropped(self, request):
        if request.protocol in self._dropped_connections:
            await asyncio.Future()

    def _reset_connection(self, request):
        if request.transport:
            request.transport.abort()
        return web.Response()

    def _format_date(self):
        return formatdate(time.time() + self.clock_shift, usegmt=True)


class Tunnel:
    """An async context manager for an HTTP CONNECT proxy at `url`. It maps every host to loopback."""

    async def __aenter__(self):
        self.requests, self._handlers = [], set()
        self._server = await asyncio.start_server(self._handle_request, "127.0.0.1", port := get_free_port())
        self.url = f"http://127.0.0.1:{port}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for handler in self._handlers:
            handler.cancel()
        await asyncio.gather(*self._handlers, return_exceptions=True)

    @property
    def ports(self):
        """The ports in the CONNECT requests."""
        return set(map(_parse_port, self.requests))

    async def _handle_request(self, reader, writer):
        self._handlers.add(asyncio.current_task())
        with closing(writer), suppress(OSError, EOFError, asyncio.CancelledError):
            self.requests.append(head := (await reader.readuntil(b"\r\n\r\n")).decode())
            upstream = await asyncio.open_connection("127.0.0.1", _parse_port(head))
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            await asyncio.gather(_copy_stream(reader, upstream[1]), _copy_stream(upstream[0], writer))


async def _shift_timestamps(chunks, seconds):
    """Yield complete lines, so that no timestamp is split between two chunks."""

    def shift(match):
        shifted = datetime.fromisoformat(match[2].decode()) + timedelta(seconds=seconds)
        return match[1] + f"{shifted:%Y-%m-%dT%H:%M:%SZ}".encode()

    remainder = b""
    async for chunk in chunks:
        lines, separator, remainder = (remainder + chunk).rpartition(b"\n")
        yield TIMESTAMP.sub(shift, lines + separator)
    yield TIMESTAMP.sub(shift, remainder)


def _parse_port(connect_request):
    return int(connect_request.split()[1].rpartition(":")[2])


async def _copy_stream(reader, writer):
    with closing(writer), suppress(OSError):
        while chunk := await reader.read(2**16):
            writer.write(chunk)


def _filter_hop_headers(headers):
    return [(name, value) for name, value in headers.items() if name.lower() not in HOP_HEADERS]
