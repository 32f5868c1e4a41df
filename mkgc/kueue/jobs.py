"""Jobs of any kind: decoding a mirror from its metadata, and reading the state of a complete object."""

import re
from sys import intern
from typing import Any

from msgspec import Raw

from mkgc.kinds import JOB_KINDS, LEADER_WORKER_SET, POD, FieldPath, JobKind, Json
from mkgc.kube.errors import InvalidResponseError
from mkgc.kube.meta import Object, decode_metadata, to_epoch_seconds
from mkgc.kube.resource import Resource
from mkgc.kube.response import decode
from mkgc.kueue import names
from mkgc.model import Mirror

_OBJECT_NAME = re.compile(r"[a-z0-9][-a-z0-9.]{0,252}")
_TERMINAL_STATES = frozenset({"complete", "completed", "succeeded", "failed"})
_STATE_PATHS = (("phase",), ("jobDeploymentStatus",), ("applicationState", "state"))


def decode_mirror_job(worker: str, resource: Resource, raw: Raw | bytes) -> Mirror:
    """Tenants write most of a job's metadata, so a marker counts only on the kinds that Kueue sets it on."""
    try:
        metadata, decode_error = decode(raw, Object).metadata, ""
    except InvalidResponseError as error:
        metadata = decode_metadata(raw)
        decode_error = f"{resource.kind} {metadata.name} cannot be decoded ({error})"
    labels, annotations = metadata.labels, metadata.annotations
    annotated, labelled = annotations.get(names.PREBUILT, ""), labels.get(names.PREBUILT, "")
    group_name = origin_uid = ""
    is_shared = annotations.get(names.ELASTIC) == "true"
    if resource.group_kind == LEADER_WORKER_SET.group_kind:
        annotated, labelled, origin_uid, is_shared = "", "", annotations.get(names.ORIGIN_UID, ""), True
    elif resource.group_kind == POD.group_kind:
        group_name, is_shared = annotations.get(names.POD_GROUP) or labels.get(names.POD_GROUP, ""), False
    # An annotation can hold any text, and this one becomes part of a request's path.
    if not _OBJECT_NAME.fullmatch(annotated):
        annotated = ""
    name = intern(metadata.name)
    return Mirror(
        worker=worker,
        resource=resource,
        namespace=intern(metadata.namespace),
        name=name,
        uid=metadata.uid,
        version=intern(str(metadata.generation)),
        workload_name=intern(annotated or labelled),
        alternate_workload_name=labelled if annotated and labelled != annotated else "",
        origin_uid=origin_uid,
        shared_job_key=f"{resource.kind}/{name}" if is_shared else "",
        job_name=group_name or name,
        is_child=any(owner.controller for owner in metadata.owner_references),
        in_pod_group=bool(group_name),
        created_at=to_epoch_seconds(metadata.creation_timestamp),
        terminating=metadata.deletion_timestamp is not None,
        finalizers=metadata.finalizers,
        local_queue=intern(labels.get(names.QUEUE_NAME, "")),
        decode_error=decode_error,
    )


def is_managed_by_multikueue(kind: JobKind, job: Json) -> bool:
    return bool(_get_field(job, kind.managed_by_path) == names.MULTIKUEUE)


def is_suspended(kind: JobKind, job: Json) -> bool:
    return any(_get_field(job, path) is True for path in kind.suspend_paths)


def is_running(resource: Resource, job: Json) -> bool:
    """True unless the job is known to be suspended or finished."""
    kind = JOB_KINDS.get(resource.group_kind)
    if kind is None:
        return True
    if is_suspended(kind, job) or (kind is POD and _get_field(job, ("spec", "schedulingGates"))):
        return False
    status = job.get("status") or {}
    states = [_get_field(status, path) for path in _STATE_PATHS]
    states += [c.get("type") for c in status.get("conditions") or () if c.get("status") == "True"]
    return _TERMINAL_STATES.isdisjoint(str(state).lower() for state in states)


def _get_field(value: Any, path: FieldPath) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value
