"""Whether this process may write to a cluster or record a decision at this moment."""

from collections.abc import Callable

import structlog

from mkgc.audit.record import Event
from mkgc.audit.writer import AuditLog
from mkgc.kube.leader_election import LeaderElector

log = structlog.get_logger()


class WriteGate:
    def __init__(self, audit: AuditLog, elector: LeaderElector | None, on_reopen: Callable[[], None]) -> None:
        """`on_reopen` is called when work that the gate has refused can continue."""
        self.is_stopping = False
        self._audit = audit
        self._elector = elector
        self._on_reopen = on_reopen
        self._has_refused = False
        self._was_leader = False

    @property
    def is_leader(self) -> bool:
        return self._elector is None or self._elector.is_leader

    def is_open(self) -> bool:
        """Call again before each request: a Lease expires by the clock, with no event."""
        is_open = self.is_leader and self._audit.error is None and not self.is_stopping
        self._has_refused |= not is_open
        return is_open

    def update(self) -> None:
        """Call when the state of the Lease or of the audit log may have changed."""
        if self._elector and self.is_leader != self._was_leader:
            self._was_leader = self.is_leader
            log.info("leading" if self.is_leader else "no longer leading")
            if self.is_leader:
                self._audit.write(Event.LEADING)
        if self._has_refused and self.is_open():
            self._has_refused = False
            self._on_reopen()
