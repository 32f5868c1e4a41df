"""A work queue with client-go's semantics that is also fair across groups of keys."""

import asyncio
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable
from typing import NamedTuple

from tenacity import RetryCallState, Retrying, wait_exponential, wait_random_exponential

from mkgc.runtime.tasks import Notifier

OVERCOMMIT_FACTOR = 4
"""A group with no active key may start one beyond `concurrency`, up to this multiple of it."""


class Backoff(NamedTuple):
    """Exponential back-off in seconds, with jitter over the upper half of each delay."""

    initial: float = 0.1
    maximum: float = 2.5
    maximum_if_not_retryable: float = 30.0

    def get_delay(self, failure_count: int, *, retryable: bool) -> float:
        state = RetryCallState(Retrying(), None, (), {})
        state.attempt_number = failure_count
        initial, maximum = (
            self.initial / 2,
            (self.maximum if retryable else self.maximum_if_not_retryable) / 2,
        )
        return (wait_exponential(initial, maximum) + wait_random_exponential(initial, maximum))(state)


class WorkQueue[K: Hashable]:
    """A key is queued at most once and is never active twice. Groups are served round-robin."""

    def __init__(
        self,
        *,
        concurrency: int = 1,
        get_group: Callable[[K], Hashable] = lambda _: None,
        backoff: Backoff = Backoff(),  # noqa: B008
    ) -> None:
        self.concurrency = concurrency
        self._get_group = get_group
        self._backoff = backoff
        self._ready: OrderedDict[Hashable, deque[K]] = OrderedDict()
        self._dirty: set[K] = set()
        self._active: set[K] = set()
        self._active_counts: Counter[Hashable] = Counter()
        self._timers: dict[K, asyncio.TimerHandle] = {}
        self._failure_counts: dict[K, int] = {}
        self._awaiting_retry_after: set[K] = set()
        self._changed = Notifier()

    def __len__(self) -> int:
        """The number of keys that are ready, without those that wait for a timer."""
        return len(self._dirty)

    @property
    def active_count(self) -> int:
        return len(self._active)

    def add(self, key: K) -> None:
        """Queue `key` now. This cuts its back-off short, but not a Retry-After."""
        if key in self._dirty or key in self._awaiting_retry_after:
            return
        self._dirty.add(key)
        if key not in self._active:
            self._push(key)

    def add_after(self, key: K, delay: float) -> None:
        """Queue `key` after `delay` seconds, unless it becomes active before then."""
        if delay <= 0:
            self.add(key)
        elif key not in self._awaiting_retry_after:
            self._set_timer(key, delay)

    def add_rate_limited(self, key: K, *, retryable: bool = True, retry_after: float = 0) -> None:
        """Queue the active `key` after its back-off, and not before `retry_after` seconds."""
        failure_count = self._failure_counts[key] = self._failure_counts.get(key, 0) + 1
        if retry_after:
            self._dirty.discard(key)
            self._awaiting_retry_after.add(key)
        self._set_timer(key, retry_after or self._backoff.get_delay(failure_count, retryable=retryable))

    def forget(self, key: K) -> None:
        """Reset the back-off of `key`."""
        self._failure_counts.pop(key, None)

    async def get(self) -> K:
        while (key := self.get_nowait()) is None:
            await self._changed.wait()
        return key

    def get_nowait(self) -> K | None:
        """Activate the next key that the concurrency limit allows. Call `done` with it afterwards."""
        has_capacity = len(self._active) < self.concurrency
        if len(self._active) >= OVERCOMMIT_FACTOR * self.concurrency:
            return None
        for group, keys in self._ready.items():
            # Requests that hang in one group can hold every slot, so an idle group does not wait for one.
            if has_capacity or group not in self._active_counts:
                key = keys.popleft()
                self._ready.move_to_end(group)
                if not keys:
                    del self._ready[group]
                self._dirty.remove(key)
                self._active.add(key)
                self._active_counts[group] += 1
                if timer := self._timers.pop(key, None):
                    timer.cancel()
                return key
        return None

    def done(self, key: K) -> None:
        group = self._get_group(key)
        self._active.remove(key)
        self._active_counts[group] -= 1
        if not self._active_counts[group]:
            del self._active_counts[group]
        if key in self._dirty:
            self._push(key)
        elif self._ready:
            self._changed.notify_all()

    def cancel_timers(self) -> None:
        while self._timers:
            self._timers.popitem()[1].cancel()

    def _push(self, key: K) -> None:
        self._ready.setdefault(self._get_group(key), deque()).append(key)
        self._changed.notify_all()

    def _set_timer(self, key: K, delay: float) -> None:
        if timer := self._timers.get(key):
            timer.cancel()
        self._timers[key] = asyncio.get_running_loop().call_later(delay, self._on_timer, key)

    def _on_timer(self, key: K) -> None:
        del self._timers[key]
        self._awaiting_retry_after.discard(key)
        self.add(key)
