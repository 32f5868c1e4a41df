"""The controller loop: takes keys from a work queue, reconciles them and owns every retry."""

import time
from collections.abc import Awaitable, Callable, Hashable
from typing import NamedTuple, Self

import anyio
import structlog

from mkgc.errors import MkgcError
from mkgc.runtime.workqueue import WorkQueue

log = structlog.get_logger()

TIME_SLICE = 0.005
"""Seconds after which a consumer exits, so that other tasks run: a reconciler may never await."""
TIMER_RESOLUTION = 0.002
DRAIN_POLL_INTERVAL = 0.02


class Result(NamedTuple):
    requeue_after: float | None = None
    retry: bool = False
    """Requeue with back-off, although nothing failed."""

    @classmethod
    def requeue_at(cls, deadline: float | None) -> Self:
        """`deadline` is on the monotonic clock. None does not requeue."""
        return cls(None if deadline is None else deadline - time.monotonic() + TIMER_RESOLUTION)


class Controller[K: Hashable]:
    def __init__(self, name: str, queue: WorkQueue[K], reconcile: Callable[[K], Awaitable[Result]]) -> None:
        self.queue = queue
        self._name = name
        self._reconcile = reconcile
        self._failed_keys: set[K] = set()

    @property
    def is_busy(self) -> bool:
        """Whether a key is ready, is active, or will be retried after an exception."""
        return bool(len(self.queue) or self.queue.active_count or self._failed_keys)

    async def run(self) -> None:
        """Start a consumer whenever the queue allows one more active key."""
        try:
            async with anyio.create_task_group() as consumers:
                while True:
                    consumers.start_soon(self._consume, await self.queue.get())
        finally:
            self.queue.cancel_timers()

    async def drain(self) -> None:
        """Wait until no key is active."""
        while self.queue.active_count:
            await anyio.sleep(DRAIN_POLL_INTERVAL)

    async def _consume(self, key: K | None) -> None:
        exit_at = time.monotonic() + TIME_SLICE
        while key is not None:
            await self._process(key)
            key = self.queue.get_nowait() if time.monotonic() < exit_at else None

    async def _process(self, key: K) -> None:
        queue = self.queue
        try:
            result = await self._reconcile(key)
        except Exception as error:
            if not isinstance(error, MkgcError):
                log.exception("unexpected error; please report it", controller=self._name, key=str(key))
            self._failed_keys.add(key)
            queue.add_rate_limited(
                key,
                retryable=getattr(error, "retryable", False),
                retry_after=getattr(error, "retry_after", 0),
            )
        else:
            self._failed_keys.discard(key)
            if result.retry:
                queue.add_rate_limited(key)
            else:
                queue.forget(key)
                if result.requeue_after is not None:
                    queue.add_after(key, result.requeue_after)
        finally:
            queue.done(key)
