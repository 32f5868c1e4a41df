"""Structured concurrency helpers, and the entry point of the event loop."""

import gc
import resource
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio

from mkgc.errors import MkgcError
from mkgc.runtime.imports import hide_module
lazy from mkgc.runtime.event_loop import EventLoop

# For renderers that mkgc does not use, structlog imports rich if it is installed: a tenth of the start time.
with hide_module("rich"):
    import structlog

log = structlog.get_logger()

RESTART_DELAY = 30.0
GC_THRESHOLD = 20_000
TIMER_TOLERANCE = 0.01
"""Seconds by which the event loop may wake a sleeping task early."""
MACOS_OPEN_MAX = 10_240
"""macOS reports an infinite hard RLIMIT_NOFILE, but refuses it as the soft limit."""


async def run_until_first_completes(*functions: Callable[[], Awaitable[object]]) -> None:
    """Run `functions` concurrently until one returns or raises. An MkgcError is not wrapped in a group."""
    errors: list[MkgcError] = []

    async def run_and_cancel_others(function: Callable[[], Awaitable[object]]) -> None:
        try:
            await function()
        except MkgcError as error:
            errors.append(error)
        group.cancel_scope.cancel()

    async with anyio.create_task_group() as group:
        for function in functions:
            group.start_soon(run_and_cancel_others, function)
    if errors:
        raise errors[0]


@asynccontextmanager
async def run_in_background(function: Callable[[], Coroutine[Any, Any, object]]) -> AsyncIterator[None]:
    """Run `function` until the block exits. An MkgcError of the block is not wrapped in a group."""
    failure = None
    async with anyio.create_task_group() as group:
        group.start_soon(function)
        try:
            yield
        except MkgcError as error:
            failure = error
        group.cancel_scope.cancel()
    if failure:
        raise failure


async def run_with_restart(
    function: Callable[[], Awaitable[None]], on_error: Callable[[], None] = lambda: None, **log_fields: str
) -> None:
    """Restart `function` after an unexpected exception, so that it does not stop unrelated tasks."""
    while True:
        try:
            return await function()
        except Exception:
            log.exception("unexpected error; please report it", **log_fields)
            on_error()
            await anyio.sleep(RESTART_DELAY)


class Notifier:
    """A reusable event. A waiter sees only notifications that come after it began to wait."""

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def notify_all(self) -> None:
        if self._event:
            self._event.set()
            self._event = None

    async def wait(self, timeout: float | None = None) -> None:
        self._event = event = self._event or anyio.Event()
        with anyio.move_on_after(timeout):
            await event.wait()

    async def wait_until(self, condition: Callable[[], object], timeout: float | None = None) -> None:
        if condition():
            return
        with anyio.move_on_after(timeout):
            while not condition():
                await self.wait()


def get_delay_to_next_tick(period: float) -> float:
    """Seconds until the next multiple of `period`. Tasks that wake together use half the CPU time."""
    return period - (anyio.current_time() + TIMER_TOLERANCE) % period + TIMER_TOLERANCE


def run[T](main: Callable[[], Awaitable[T]]) -> T:
    """Run `main` in a new event loop."""
    _raise_open_file_limit()
    # At the default threshold, a burst of deletions scans the requests in flight repeatedly.
    gc.set_threshold(GC_THRESHOLD)
    return anyio.run(main, backend_options={"loop_factory": EventLoop})


def _raise_open_file_limit() -> None:
    """Each watch holds a descriptor, and the soft limit is 1,024 under containerd and 256 on macOS."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(soft_limit, MACOS_OPEN_MAX) if hard_limit == resource.RLIM_INFINITY else hard_limit
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard_limit))
