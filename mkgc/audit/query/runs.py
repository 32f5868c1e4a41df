"""Derives job runs from mirror events, so that a Workload's requests count once for each admission."""

from collections.abc import Mapping
from datetime import datetime
from operator import attrgetter

from msgspec import Struct

from mkgc.audit.query.mirror_events import REMAINING_EVENTS, MirrorEvent
from mkgc.audit.record import Event


class JobRun(Struct, gc=False):
    first_event: MirrorEvent
    end_time: datetime
    is_superseded: bool = False

    def includes_time(self, time: datetime | None) -> bool:
        """Return whether the run was already garbage at `time`."""
        since = self.first_event.garbage_since
        return time is not None and (since is None or since <= time)


def fill_workload_uids(events: list[MirrorEvent]) -> None:
    """An orphan's record has no Workload UID. Use the latest UID with its name, or else the name."""
    orphan_names = {event.workload for event in events if not event.workload_uid}
    latest_uids: dict[str, str] = {}
    for event in events:
        if event.workload in orphan_names:
            name = f"{event.namespace}/{event.workload}"
            if event.workload_uid:
                latest_uids[name] = event.workload_uid
            else:
                event.workload_uid = latest_uids.get(name, name)


def find_runs(events: list[MirrorEvent]) -> list[JobRun]:
    """`events` are in time order, and have one event for each mirror."""
    runs = []
    latest_runs: dict[str | None, JobRun] = {}
    for event in events:
        run = latest_runs.get(event.workload_uid)
        # The job was dispatched again only if a mirror Workload became garbage after the last run ended.
        if run is None or (event.is_workload and event.garbage_since and event.garbage_since > run.end_time):
            if event.requests not in (b"", b"null", b"{}"):
                runs.append(run := JobRun(event, event.time))
                latest_runs[event.workload_uid] = run
            elif run:
                run.is_superseded = True
        elif event.cluster == run.first_event.cluster and not run.is_superseded and event.time > run.end_time:
            run.end_time = event.time
    return runs


def drop_unfinished_runs(runs: list[JobRun], events_by_type: Mapping[str, list[MirrorEvent]]) -> list[JobRun]:
    """A run frees nothing while one of its mirrors on that worker still exists."""
    deleted_uids = {event.uid for name in (Event.DELETED, Event.ABSENT) for event in events_by_type[name]}
    remaining = [event for name in REMAINING_EVENTS for event in events_by_type[name]]
    last_seen_times = {
        (event.workload_uid, event.cluster): event.time
        for event in sorted(remaining, key=attrgetter("time"))
        if event.uid not in deleted_uids
    }
    if not last_seen_times:
        return runs
    return [
        run
        for run in runs
        if not run.includes_time(last_seen_times.get((run.first_event.workload_uid, run.first_event.cluster)))
    ]


def drop_enforced_runs(dry_runs: list[JobRun], deleted_runs: list[JobRun]) -> list[JobRun]:
    """A run that was deleted after a dry run counts only as deleted."""
    if not dry_runs:
        return []
    end_times = {run.first_event.workload_uid: run.end_time for run in deleted_runs}
    return [run for run in dry_runs if not run.includes_time(end_times.get(run.first_event.workload_uid))]
