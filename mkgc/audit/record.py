"""The audit record, format 1. A later format only adds fields and events."""

import hashlib
from enum import StrEnum
from typing import Annotated, Any

from msgspec import UNSET, Meta, Struct, UnsetType

FORMAT = 1
MAX_SEQ = 2**63 - 1
MAX_LINE_BYTES = 16 << 20
"""The longest line that a reader accepts."""


class Event(StrEnum):
    # About a mirror.
    INTENT = "intent"
    DELETED = "deleted"
    ABSENT = "absent"
    TERMINATING = "terminating"
    STUCK = "stuck"
    FAILED = "failed"
    SPARED = "spared"
    HELD = "held"
    WOULD_DELETE = "would_delete"
    # About a manager Workload.
    REJECTION = "rejection"
    QUOTA_INTENT = "quota_intent"
    QUOTA_RELEASED = "quota_released"
    QUOTA_UNCHANGED = "quota_unchanged"
    QUOTA_FAILED = "quota_failed"
    QUOTA_STRANDED = "quota_stranded"
    # About a mirror or a manager Workload.
    ANOMALY = "anomaly"
    # About mkgc.
    STARTED = "started"
    LEADING = "leading"
    STOPPED = "stopped"
    WORKER_DOWN = "worker_down"
    WORKER_UP = "worker_up"
    WORKER_REMOVED = "worker_removed"
    LOG_REMOVED = "log_removed"


class ObjectRef(Struct, rename="camel", gc=False):
    """A Kubernetes object."""

    api_version: str
    kind: str
    namespace: str
    name: str
    uid: str


class WorkloadRef(Struct, rename="camel", gc=False):
    """The manager Workload, in the namespace of the record's object."""

    name: str
    uid: Annotated[str | None, Meta(description="Null when the manager no longer has it.")] = None
    local_queue: str | None = None
    cluster_queue: str | None = None
    job: Annotated[str | None, Meta(description="The name of its job, where known.")] = None


class RemovedFile(Struct, rename="camel", gc=False):
    """A log file that retention removed."""

    name: str
    size: Annotated[int, Meta(description="In bytes.")]
    last_seq: Annotated[int | UnsetType, Meta(description="The seq of the file's last record.")] = UNSET
    last_time: Annotated[str | UnsetType, Meta(description="The time of the file's last record.")] = UNSET


class RecordRef(Struct, frozen=True, gc=False):
    """A record of another stream."""

    stream: str
    seq: int
    hash: Annotated[str, Meta(description="Hex SHA-256 of its line, without the line terminator.")]


class Record(Struct, kw_only=True, rename="camel", gc=False):
    """One line of mkgc's audit log."""

    audit: Annotated[int, Meta(description="The format version.")]
    time: Annotated[str, Meta(description="RFC 3339, UTC, with milliseconds.")]
    stream: Annotated[str, Meta(description="One run of one process: HOST/ID.")]
    seq: Annotated[int, Meta(description="The index in the stream, from 1.", ge=0, le=MAX_SEQ)]
    prev: Annotated[
        str | None,
        Meta(description="Hex SHA-256 of the stream's previous line, without the line terminator."),
    ] = None
    event: Annotated[str, Meta(description="The event type.", examples=[e.value for e in Event])]
    reason: Annotated[str | None, Meta(description="The verdict's reason.")] = None
    evidence: Annotated[str | None, Meta(description="The verdict's evidence. May quote a tenant.")] = None
    cluster: Annotated[str | None, Meta(description="The worker.")] = None
    object: Annotated[ObjectRef | None, Meta(description="The mirror, or the manager Workload.")] = None
    workload: WorkloadRef | None = None
    garbage_since: Annotated[
        str | None, Meta(description="When the mirror became garbage. rejection: when it was rejected.")
    ] = None
    admitted: Annotated[bool | None, Meta(description="Whether it held the worker's resources.")] = None
    requests: Annotated[
        dict[str, str] | None,
        Meta(description="The Workload's total resource requests, repeated on each of its mirrors."),
    ] = None
    attempt: Annotated[int | None, Meta(description="The attempt number, from 1.")] = None
    error: str | None = None
    message: Annotated[str | UnsetType, Meta(description="rejection: the check's message.")] = UNSET
    rejected_by: Annotated[
        str | UnsetType | None, Meta(description="rejection: the field manager that wrote the check's state.")
    ] = UNSET
    rejection_id: Annotated[
        str | UnsetType, Meta(description="rejection: identifies it across restarts of mkgc.")
    ] = UNSET
    guard: Annotated[str | UnsetType, Meta(description="held: the guard that holds the mirror.")] = UNSET
    override: Annotated[str | UnsetType, Meta(description="The guard that --override lifted.")] = UNSET
    anomaly: Annotated[str | UnsetType, Meta(description="anomaly: its type.")] = UNSET
    command: Annotated[
        str | UnsetType,
        Meta(description="held, stuck, anomaly, quota_stranded: the command that resolves it."),
    ] = UNSET
    user: Annotated[
        str | UnsetType | None, Meta(description="started: the Kubernetes user on the manager, if known.")
    ] = UNSET
    previous: Annotated[
        RecordRef | UnsetType | None,
        Meta(description="started: the last record of the preceding stream in the same log directory."),
    ] = UNSET
    finalizers: Annotated[list[str] | UnsetType, Meta(description="terminating, stuck.")] = UNSET
    mirrors: Annotated[
        list[ObjectRef] | UnsetType, Meta(description="worker_removed: the remaining mirrors.")
    ] = UNSET
    version: Annotated[str | UnsetType, Meta(description="started: mkgc's version.")] = UNSET
    settings: Annotated[dict[str, Any] | UnsetType, Meta(description="started.")] = UNSET
    file: Annotated[RemovedFile | UnsetType, Meta(description="log_removed.")] = UNSET


def compute_digest(line: bytes) -> str:
    """Return the `prev` of the record that follows `line`, which has no line terminator."""
    return hashlib.sha256(line).hexdigest()
