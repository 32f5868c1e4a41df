"""The state machine of each mirror's deletion. Its transitions are the only source of their audit records."""

from collections.abc import Callable, Mapping
from enum import Enum, IntEnum, auto
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from mkgc.audit.record import Event
from mkgc.model import Finding, Mirror, ReconcileKey
from mkgc.runtime.once import OnceSet


class State(Enum):
    PENDING = auto()
    """Garbage with no open intent."""
    SPARED = auto()
    DRY_RUN = auto()
    INTENDED = auto()
    MARKED_FINISHED = auto()
    """A pod group's mirror Workload, which is deleted after its pods."""
    TERMINATING = auto()
    STUCK = auto()


class Trigger(Enum):
    CONFIRMED = auto()
    SIMULATED = auto()
    MARKED_FINISHED = auto()
    FOUND_TERMINATING = auto()
    TIMED_OUT = auto()
    FOUND_GONE = auto()
    FOUND_IN_USE = auto()
    FOUND_RESTORED = auto()
    DISCARDED = auto()
    """It is no longer due, or can no longer be followed."""


class Delivery(IntEnum):
    """What is known about this process's DELETE requests for a mirror."""

    NONE = auto()
    UNKNOWN = auto()
    ACCEPTED = auto()


_WITHOUT_INTENT = (State.PENDING, State.SPARED, State.DRY_RUN)
_WITH_INTENT = (State.INTENDED, State.MARKED_FINISHED)
_TERMINATING = (State.TERMINATING, State.STUCK)

TRANSITIONS: Mapping[tuple[State, Trigger], tuple[State | None, Event | None]] = {
    (state, trigger): (next_state, event)
    for states, trigger, next_state, event in (
        (_WITHOUT_INTENT, Trigger.CONFIRMED, State.INTENDED, Event.INTENT),
        ((State.PENDING, State.SPARED), Trigger.SIMULATED, State.DRY_RUN, Event.WOULD_DELETE),
        ((State.PENDING, *_WITH_INTENT), Trigger.FOUND_IN_USE, State.SPARED, Event.SPARED),
        (_WITHOUT_INTENT, Trigger.DISCARDED, None, None),
        ((State.INTENDED,), Trigger.MARKED_FINISHED, State.MARKED_FINISHED, None),
        (_WITH_INTENT, Trigger.FOUND_TERMINATING, State.TERMINATING, Event.TERMINATING),
        ((State.TERMINATING,), Trigger.TIMED_OUT, State.STUCK, Event.STUCK),
        (_TERMINATING, Trigger.FOUND_RESTORED, None, None),
        ((*_WITH_INTENT, *_TERMINATING), Trigger.FOUND_GONE, None, Event.DELETED),
        ((*_WITH_INTENT, *_TERMINATING), Trigger.DISCARDED, None, Event.FAILED),
    )
    for state in states
}
"""The next state, or None to stop tracking, and the record. Other pairs change nothing."""


class Deletion(Struct, frozen=True, gc=False):
    finding: Finding
    """As it was when last confirmed."""
    state: State = State.PENDING
    delivery: Delivery = Delivery.NONE
    server: str = ""
    attempt: int | None = None
    finalizers: tuple[str, ...] = ()
    terminating_since: float = 0
    checked_at: float = 0
    """When a request last showed it terminating."""
    live_mirror: Mirror | None = None
    superseded_version: str = ""
    """A conflict has shown `live_mirror` while the cache had this version."""

    @property
    def has_intent(self) -> bool:
        return self.state not in _WITHOUT_INTENT

    @property
    def is_terminating(self) -> bool:
        return self.state in _TERMINATING


class DeletionTracker:
    """Tracks the deletions on one worker."""

    def __init__(self, record: Callable[..., None]) -> None:
        """`record` takes an event, a finding and the record's further fields."""
        self.deletions: dict[ReconcileKey, dict[str, Deletion]] = {}
        """By key and UID."""
        self._record = record
        self._failures = OnceSet[tuple[ReconcileKey, str]]()

    def get(self, key: ReconcileKey, finding: Finding) -> Deletion:
        return self.deletions.get(key, {}).get(finding.mirror.uid) or Deletion(finding)

    def list_deletions(self, key: ReconcileKey) -> list[Deletion]:
        return list(self.deletions.get(key, {}).values())

    def update(self, key: ReconcileKey, finding: Finding, /, **changes: Any) -> Deletion:
        """Change fields other than the state."""
        deletion = replace(self.get(key, finding), **changes)
        self.deletions.setdefault(key, {})[finding.mirror.uid] = deletion
        return deletion

    def confirm(self, key: ReconcileKey, finding: Finding, server: str, attempt: int) -> None:
        previous = self.get(key, finding)
        self.update(key, finding, finding=finding, server=server, attempt=attempt)
        if previous.has_intent and previous.finding.verdict.reason is not finding.verdict.reason:
            self._record(Event.INTENT, finding, attempt=attempt)
        self.apply(key, finding, Trigger.CONFIRMED)

    def mark_terminating(
        self, key: ReconcileKey, finding: Finding, finalizers: tuple[str, ...], now: float
    ) -> None:
        deletion = self.get(key, finding)
        since = deletion.terminating_since if deletion.is_terminating else now
        self.update(key, finding, finalizers=finalizers, terminating_since=since, checked_at=now)
        self.apply(key, finding, Trigger.FOUND_TERMINATING)

    def record_failure(self, key: ReconcileKey, finding: Finding, code: str, error: str) -> None:
        """A failure is recorded once for each `code`, not on every retry."""
        deletion = self.update(key, finding)
        if self._failures.add((key, finding.mirror.uid), code):
            self._record(Event.FAILED, deletion.finding, attempt=deletion.attempt, error=error)

    def apply(self, key: ReconcileKey, finding: Finding, trigger: Trigger, error: str | None = None) -> None:
        """The record has the verdict of `finding`."""
        deletion, uid = self.get(key, finding), finding.mirror.uid
        if (deletion.state, trigger) not in TRANSITIONS:
            return
        next_state, event = TRANSITIONS[deletion.state, trigger]
        if next_state:
            self.update(key, finding, state=next_state)
        elif self.deletions.get(key, {}).pop(uid, None):
            self._failures.clear((key, uid))
            if not self.deletions[key]:
                del self.deletions[key]
        if event is Event.DELETED and deletion.delivery is Delivery.NONE:
            event = Event.ABSENT
        elif event is Event.DELETED and deletion.delivery is Delivery.UNKNOWN:
            error = "the response was lost, so another client may have deleted it first"
        if event:
            fields = {"finalizers": list(deletion.finalizers)} if next_state in _TERMINATING else {}
            self._record(event, finding, attempt=deletion.attempt, error=error, **fields)

    def abandon(self, cause: str) -> None:
        """Stop tracking every deletion."""
        for key in list(self.deletions):
            for deletion in self.list_deletions(key):
                self.apply(key, deletion.finding, Trigger.DISCARDED, cause)

    def close(self) -> None:
        """At shutdown, give an outcome to each intent that has none."""
        for key in list(self.deletions):
            for deletion in self.list_deletions(key):
                finding = deletion.finding
                if deletion.state not in _WITH_INTENT:
                    continue
                if deletion.delivery is Delivery.NONE:
                    if (key, finding.mirror.uid) not in self._failures:
                        self.apply(
                            key, finding, Trigger.FOUND_IN_USE, "mkgc stopped before it sent the DELETE"
                        )
                else:
                    self.apply(
                        key,
                        finding,
                        Trigger.DISCARDED,
                        "mkgc stopped before it knew the result of the DELETE",
                    )
