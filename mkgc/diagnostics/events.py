"""Reads the manager's Events about a Workload and its job. Kubernetes keeps them for an hour by default."""

import re
from collections.abc import Collection
from datetime import datetime

from msgspec import Struct

from mkgc.kinds import WORKLOAD
from mkgc.kube.client import Client
from mkgc.kube.listing import Query
from mkgc.kube.meta import Metadata, to_epoch_seconds
from mkgc.kube.resource import Resource
from mkgc.kube.response import decode
from mkgc.kueue.names import MULTIKUEUE_CLUSTER

# The core API also serves the Events of events.k8s.io, and is the one that Kubernetes' `view` role grants.
_CORE_EVENTS = Resource("", "v1", "events", "Event")
_NAME_CHARACTER = r"[-a-z0-9]"
_HELD_WORKLOAD = re.compile(r"Held Workload (\S+)/(\S+) on (\S+):")


class _InvolvedObject(Struct):
    kind: str = ""
    name: str = ""


class _EventSeries(Struct, rename="camel"):
    last_observed_time: datetime | None = None


class KubernetesEvent(Struct, rename="camel"):
    metadata: Metadata
    involved_object: _InvolvedObject
    type: str = ""
    reason: str = ""
    message: str = ""
    last_timestamp: datetime | None = None
    event_time: datetime | None = None
    series: _EventSeries | None = None

    @property
    def last_seen_at(self) -> float:
        """On the manager's clock."""
        repeated_at = self.series.last_observed_time if self.series else None
        return to_epoch_seconds(
            repeated_at or self.last_timestamp or self.event_time or self.metadata.creation_timestamp
        )


class _EventList(Struct):
    items: list[KubernetesEvent] | None


async def list_events_by_name(
    client: Client, namespace: str | None, names: Collection[str]
) -> list[KubernetesEvent]:
    return [e for name in names for e in await _list_events(client, namespace, f"involvedObject.name={name}")]


async def list_former_workload_events(
    client: Client, namespace: str | None, job_name: str
) -> list[KubernetesEvent]:
    """Once both objects are deleted, only the format of a Workload's name links it to its job."""
    pattern = re.compile(rf"[a-z]+-{re.escape(job_name)}-[0-9a-f]{{5}}")
    events = await _list_events(client, namespace, f"involvedObject.kind={WORKLOAD.kind}")
    return [event for event in events if pattern.fullmatch(event.involved_object.name)]


async def list_orphan_events(
    client: Client, namespace: str | None, names: Collection[str]
) -> list[KubernetesEvent]:
    """An orphan's Event is on its worker's MultiKueueCluster, and has the orphan's name in its message."""
    namespace_pattern = re.escape(namespace) if namespace else f"{_NAME_CHARACTER}+"
    name_pattern = "|".join(map(re.escape, names))
    pattern = re.compile(
        rf"(?<!{_NAME_CHARACTER}){namespace_pattern}/({name_pattern})(?!\.?{_NAME_CHARACTER})"
    )
    events = await _list_events(client, "default", f"involvedObject.kind={MULTIKUEUE_CLUSTER[1]}")
    return [event for event in events if pattern.search(event.message)]


async def list_held_orphans(client: Client, limit: int) -> list[tuple[str, str, str]]:
    """Return the worker, namespace and name of up to `limit` orphans that a daemon has reported as held."""
    events = await _list_events(client, "default", "reason=MirrorHeld", limit)
    matches = (_HELD_WORKLOAD.match(event.message) for event in events)
    return [(match[3], match[1], match[2]) for match in matches if match]


async def _list_events(
    client: Client, namespace: str | None, field_selector: str, limit: int | None = None
) -> list[KubernetesEvent]:
    path = Query(_CORE_EVENTS, namespace, fields=field_selector).path(limit=limit)
    return decode(await client.get(path), _EventList).items or []
