"""The requests that read or remove one mirror on a worker. Each write has a precondition on its UID."""

from enum import Enum, auto
from typing import Any

from msgspec import Struct

from mkgc.errors import MkgcError
from mkgc.kinds import Json
from mkgc.kube.client import METADATA, Client, is_not_found
from mkgc.kube.errors import ClusterError, InvalidResponseError, StatusError
from mkgc.kube.meta import Metadata, decode_metadata, format_condition_time
from mkgc.kube.resource import Resource
from mkgc.kube.response import decode
from mkgc.kueue.jobs import decode_mirror_job
from mkgc.kueue.names import ORIGIN, RESOURCE_IN_USE
from mkgc.kueue.workloads import decode_mirror_workload
from mkgc.model import Mirror, Workload

FINISHED_REASON = "OutOfSync"
"""The one reason for Finished that no Kueue release copies from a mirror to the manager."""


class Removal(Enum):
    DELETED = auto()
    ALREADY_GONE = auto()


class OutdatedMirrorError(MkgcError):
    """The mirror Workload has changed since its verdict, so nothing was written."""

    def __init__(self, live_mirror: Mirror, origin: str | None) -> None:
        self.live_mirror = live_mirror
        self.origin = origin


class _DeletedObject(Struct):
    uid: str = ""


class _DeleteResponse(Struct):
    kind: str
    details: _DeletedObject | None = None


async def get_metadata(client: Client, mirror: Mirror, resource: Resource | None = None) -> Metadata | None:
    """Return None if the mirror is proved gone."""
    body = await client.read(resource or mirror.resource, mirror.namespace, mirror.name, METADATA)
    metadata = None if body is None else decode_metadata(body)
    return metadata if metadata and metadata.uid == mirror.uid else None


async def get_object(client: Client, mirror: Mirror) -> Json | None:
    """Return None if the mirror is proved gone."""
    body = await client.read(mirror.resource, mirror.namespace, mirror.name)
    return decode(body, dict[str, Any]) if body and decode_metadata(body).uid == mirror.uid else None


async def has_mirror(client: Client, resource: Resource, namespace: str, name: str, origin: str) -> bool:
    """Whether a mirror of this name exists and is not terminating."""
    body = await client.read(resource, namespace, name, METADATA)
    if body is None:
        return False
    metadata = decode_metadata(body)
    return metadata.labels.get(ORIGIN) == origin and not metadata.deletion_timestamp


async def find_mirror_job(
    client: Client, worker: str, resource: Resource, workload: Workload, origin: str
) -> Mirror | None:
    """Return the mirror of the Workload's job, if the worker has it."""
    assert workload.job
    body = await client.read(resource, workload.namespace, workload.job.name, METADATA)
    if body is None or decode_metadata(body).labels.get(ORIGIN) != origin:
        return None
    mirror = decode_mirror_job(worker, resource, body)
    return mirror if workload.name in mirror.workload_names or workload.shares_job else None


async def delete_mirror(client: Client, mirror: Mirror) -> Removal | Metadata:
    """Return the mirror's metadata if it is left terminating. The caller has acquired a rate limit token."""
    # A Workload's version is pinned too: the keep annotation or an admission may be ahead of the watch.
    preconditions = {"uid": mirror.uid} | ({"resourceVersion": mirror.version} if mirror.is_workload else {})
    # The options are in the body, since the server ignores those in the query once there is one.
    options = {"preconditions": preconditions, "propagationPolicy": "Background"}
    try:
        body = await client.write("DELETE", _get_path(mirror), options, accept=METADATA, skip_rate_limit=True)
    except StatusError as error:
        if is_not_found(error, mirror.resource, mirror.name):
            return Removal.ALREADY_GONE
        if error.status == 409 and await _read_unchanged(client, mirror) is None:
            return Removal.ALREADY_GONE
        raise
    details = decode(body, _DeleteResponse).details
    if details and details.uid == mirror.uid:
        return Removal.DELETED
    try:
        remaining = await get_metadata(client, mirror)
    except ClusterError as error:
        error.outcome_unknown = True
        raise
    if remaining and not remaining.deletion_timestamp:
        raise InvalidResponseError("the deletion was accepted, but the object is not terminating")
    return remaining or Removal.DELETED


async def remove_finalizer(client: Client, mirror: Mirror, metadata: Metadata) -> Metadata | None:
    """Remove Kueue's finalizer from a terminating mirror Workload. The caller has acquired a token."""
    others = [finalizer for finalizer in metadata.finalizers if finalizer != RESOURCE_IN_USE]
    patch = {
        "metadata": {"uid": mirror.uid, "resourceVersion": metadata.resource_version, "finalizers": others}
    }
    try:
        await client.write("PATCH", _get_path(mirror), patch, accept=METADATA, skip_rate_limit=True)
    except StatusError as error:
        if not is_not_found(error, mirror.resource, mirror.name):
            raise
    return await get_metadata(client, mirror)


async def build_finished_patch(client: Client, mirror: Mirror) -> Json | None:
    """Return the patch that marks a pod group's Workload Finished, so that the worker releases its pods."""
    body = await _read_unchanged(client, mirror)
    if body is None:
        return None
    conditions = (decode(body, dict[str, Any]).get("status") or {}).get("conditions") or []
    if any(c["type"] == "Finished" and c["status"] == "True" for c in conditions):
        return None
    finished = {
        "type": "Finished",
        "status": "True",
        "reason": FINISHED_REASON,
        "message": "mkgc is deleting this mirror",
        "lastTransitionTime": format_condition_time(),
    }
    return {
        "metadata": {"uid": mirror.uid, "resourceVersion": mirror.version},
        "status": {"conditions": [*(c for c in conditions if c["type"] != "Finished"), finished]},
    }


async def patch_status(client: Client, mirror: Mirror, patch: Json) -> None:
    await client.write("PATCH", f"{_get_path(mirror)}/status", patch, accept=METADATA, skip_rate_limit=True)


async def _read_unchanged(client: Client, mirror: Mirror) -> bytes | None:
    """Return None if the mirror is proved gone, and raise if it is a Workload that has changed."""
    body = await client.read(mirror.resource, mirror.namespace, mirror.name)
    if body is None or (metadata := decode_metadata(body)).uid != mirror.uid:
        return None
    if mirror.is_workload and metadata.resource_version != mirror.version:
        raise OutdatedMirrorError(
            decode_mirror_workload(mirror.worker, mirror.resource, body), metadata.labels.get(ORIGIN)
        )
    return body


def _get_path(mirror: Mirror) -> str:
    return mirror.resource.path(mirror.namespace, mirror.name)
