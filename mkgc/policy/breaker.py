"""The circuit breaker. A restored or wrong manager shows as running orphans with no observed deletion."""

from collections.abc import Set
from enum import IntEnum, auto

from mkgc.model import ReconcileKey
from mkgc.policy.inputs import BreakerState

_NO_KEYS = frozenset[ReconcileKey]()


class OrphanStatus(IntEnum):
    """A key with several groups has the greatest of their statuses."""

    IDLE = auto()
    UNCONFIRMED = auto()
    """It is or may be running, and no live read has confirmed it yet."""
    RUNNING = auto()


class CircuitBreaker:
    """Circuit breaker for one worker. Opens when its running, unobserved orphans exceed `limit`."""

    def __init__(self, limit: int, outside_count: int | None = 0) -> None:
        self.outside_count = outside_count
        """The running orphans outside the listed scope. None until they have been counted."""
        self._limit = limit
        self._keys: dict[OrphanStatus, set[ReconcileKey]] = {status: set() for status in OrphanStatus}
        self._latched: set[ReconcileKey] = set()
        self._state = BreakerState.COUNTING if outside_count is None else BreakerState.CLOSED

    def __contains__(self, key: ReconcileKey) -> bool:
        return any(key in keys for keys in self._keys.values())

    @property
    def needs_outside_count(self) -> bool:
        return self.outside_count is None and len(self._keys[OrphanStatus.RUNNING]) <= self._limit

    def get_state(self, key: ReconcileKey) -> BreakerState:
        # Orphans stay held when the count falls, as it does while Kueue's own collector deletes them.
        return BreakerState.OPEN if key in self._latched else self._state

    def list_running_keys(self) -> set[ReconcileKey]:
        return self._keys[OrphanStatus.RUNNING] | self._keys[OrphanStatus.UNCONFIRMED]

    def count(self, key: ReconcileKey, status: OrphanStatus | None) -> None:
        """`status` is None unless the key has an unobserved orphan on this worker."""
        for keys in self._keys.values():
            keys.discard(key)
        if status:
            self._keys[status].add(key)
        if status in (None, OrphanStatus.IDLE):
            self._latched.discard(key)
        elif status is OrphanStatus.RUNNING and self._state is BreakerState.OPEN:
            self._latched.add(key)

    def update_state(self) -> Set[ReconcileKey]:
        """Call after counting a complete batch. Return the keys whose verdicts may have changed."""
        running, previous = self._keys[OrphanStatus.RUNNING], self._state
        confirmed_count = len(running) + (self.outside_count or 0)
        if confirmed_count > self._limit:
            self._state = BreakerState.OPEN
            if previous is not BreakerState.OPEN:
                self._latched |= running
        elif (
            self.outside_count is None
            or confirmed_count + len(self._keys[OrphanStatus.UNCONFIRMED]) > self._limit
        ):
            self._state = BreakerState.COUNTING
        else:
            self._state = BreakerState.CLOSED
        return _NO_KEYS if self._state is previous else set[ReconcileKey]().union(*self._keys.values())
