"""Sends a model's DELETE requests through a DeletionTracker, and checks its records against their effects."""

from collections import defaultdict

from mkgc.audit.record import Event
from mkgc.controllers.deletion_tracker import DeletionTracker, Delivery, Trigger

RESULTS = ("accepted", "refused", "response lost", "request lost")
REFUSAL = "403 Forbidden"


class DeletionModel:
    """The deletions of one process."""

    def __init__(self, kueue, fleet):
        self._kueue, self._fleet = kueue, fleet
        self._tracker = DeletionTracker(self._record)
        self._records_by_uid = defaultdict(list)
        self._deleted_uids = set()

    def delete(self, key, finding, result):
        """Return whether the mirror is known to be gone."""
        tracker, mirror = self._tracker, finding.mirror
        tracker.confirm(key, finding, server=mirror.worker, attempt=1)
        events = [event for event, _ in self._records_by_uid[mirror.uid]]
        assert Event.INTENT in events, "a DELETE has no intent"
        if result == "refused":
            tracker.record_failure(key, finding, "403", REFUSAL)
            return False
        stream = (mirror.worker, mirror.resource.kind)
        was_deleted = result != "request lost" and self._kueue.delete(stream, mirror.name, mirror.uid)
        if was_deleted:
            self._deleted_uids.add(mirror.uid)
        if result != "accepted":
            tracker.update(key, finding, delivery=Delivery.UNKNOWN)
            return False
        if was_deleted:
            tracker.update(key, finding, delivery=Delivery.ACCEPTED)
        tracker.apply(key, finding, Trigger.FOUND_GONE)
        self._fleet.add_tombstone(mirror, self._kueue.now)
        return True

    def stop(self):
        """Shut down, and check that each intent has a true outcome."""
        self._tracker.close()
        for uid, records in self._records_by_uid.items():
            event, error = records[-1]
            assert event is not Event.INTENT, "an intent has no outcome"
            if uid in self._deleted_uids:
                assert event in (Event.DELETED, Event.FAILED), f"a deleted mirror is recorded as {event}"
                assert error != REFUSAL, "a deleted mirror is recorded as refused"
            else:
                assert event is not Event.DELETED or error, "another client's deletion is recorded as mkgc's"

    def _record(self, event, finding, error=None, **_):
        self._records_by_uid[finding.mirror.uid].append((event, error))
