"""The uvloop event loop, with workarounds for its name resolution and its error reports."""

import asyncio
import socket
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import uvloop


class EventLoop(uvloop.Loop):
    def __init__(self) -> None:
        super().__init__()
        self._lookups: dict[tuple[Any, ...], Future[Any]] = {}
        self.set_exception_handler(_report_exception)

    async def getaddrinfo(
        self, host: Any, port: Any, *, family: int = 0, type: int = 0, proto: int = 0, flags: int = 0
    ) -> Any:
        """Resolve `host` in a daemon thread that concurrent callers with equal arguments share.

        libuv runs two lookups at a time, queues IP literals behind them and waits for them at exit, so one
        slow host name would block every new connection and the shutdown.
        """
        with suppress(socket.gaierror):
            return socket.getaddrinfo(host, port, family, type, proto, flags | socket.AI_NUMERICHOST)
        arguments = (host, port, family, type, proto, flags)
        lookup = self._lookups.get(arguments)
        if lookup is None or lookup.done():
            lookup = self._lookups[arguments] = _start_lookup(arguments)
        return await asyncio.wrap_future(lookup)


def _start_lookup(arguments: tuple[Any, ...]) -> Future[Any]:
    def resolve() -> None:
        try:
            lookup.set_result(socket.getaddrinfo(*arguments))
        except Exception as error:
            lookup.set_exception(error)

    lookup: Future[Any] = Future()
    # A running future cannot be cancelled, so one caller's timeout does not affect the others.
    lookup.set_running_or_notify_cancel()
    threading.Thread(target=resolve, name="getaddrinfo", daemon=True).start()
    return lookup


def _report_exception(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    # uvloop reports a RuntimeError when its TLS layer writes to a transport that was closed during the
    # handshake or while data arrived. The request on that transport already fails with its own error.
    if not ("transport" in context and type(context.get("exception")) is RuntimeError):
        loop.default_exception_handler(context)
