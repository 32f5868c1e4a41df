"""The compact records that mkgc caches in place of Kubernetes objects, and the terms of a verdict."""

from collections.abc import Mapping
from enum import Enum, StrEnum, auto

from msgspec import Struct

from mkgc.kube.resource import Resource

KEEP_ANNOTATION = "mkgc/keep"
ORPHAN_FINALIZER = "orphan"
"""The finalizer of an object that is being deleted without its dependents."""

type Requests = tuple[tuple[str, str], ...]
"""Resource names and quantities."""

type ReconcileKey = tuple[str, str]
"""The unit of evaluation: a namespace, and a Workload's name or a shared job's `Kind/name`."""


class Reason(StrEnum):
    ORPHANED = "orphaned"
    REJECTED = "rejected"
    FINISHED = "finished"
    WITHDRAWN = "withdrawn"
    DUPLICATE = "duplicate"
    LIVE = "live"


GARBAGE = (Reason.REJECTED, Reason.ORPHANED, Reason.FINISHED, Reason.WITHDRAWN)


class Action(StrEnum):
    DELETE = "delete"
    WAIT = "wait"
    HOLD = "hold"
    KEEP = "keep"


class Guard(StrEnum):
    KEEP = "keep"
    PAUSED = "paused"
    EXCLUDED_NAMESPACE = "excluded_namespace"
    DISABLED_REASON = "disabled_reason"
    BREAKER = "breaker"
    ROLLBACK = "rollback"
    UNREGISTERED = "unregistered"
    DUPLICATE = "duplicate"
    UNLINKED = "unlinked"
    UNDECODABLE = "undecodable"
    SHARED_ORIGIN = "shared_origin"
    UNLISTED_KIND = "unlisted_kind"
    NOT_MANAGER = "not_manager"


DELIBERATE_GUARDS = frozenset({Guard.KEEP, Guard.PAUSED, Guard.EXCLUDED_NAMESPACE, Guard.DISABLED_REASON})
"""The operator chose these holds, so they raise no Warning Event and no alert."""


class Verdict(Struct, frozen=True, gc=False):
    action: Action
    reason: Reason
    evidence: str
    due_at: float | None = None
    """The end of the grace period, on the monotonic clock. None while no grace period is running."""
    guard: Guard | None = None
    """The guard that yields `hold`."""
    override: Guard | None = None
    """The guard that --override has lifted."""


class Rejection(Struct, frozen=True, gc=False):
    """An admission check, MultiKueue's or another, that rejected a Workload."""

    check: str
    is_current: bool
    """The check is in state Rejected. Otherwise Kueue has reset it, and the Workload is still deactivated."""
    message: str
    rejected_at: float = 0
    field_manager: str = ""


class JobRef(Struct, frozen=True, gc=False):
    api_version: str
    kind: str
    name: str
    uid: str

    @property
    def group_kind(self) -> tuple[str, str]:
        return self.api_version.rpartition("/")[0], self.kind

    @property
    def qualified_name(self) -> str:
        return f"{self.kind}/{self.name}"


class Workload(Struct, frozen=True, kw_only=True, gc=False):
    """A Workload on the manager. Its times are on the manager's clock, and 0 if unknown."""

    namespace: str
    name: str
    uid: str
    generation: int = 0
    job: JobRef | None = None
    pod_names: tuple[str, ...] = ()
    """The members of a pod group."""
    shares_job: bool = False
    """Its job is elastic or a LeaderWorkerSet, and so can have other Workloads."""
    is_replacement: bool = False
    """It is a slice that will take an elastic job over from an earlier one."""
    active: bool = True
    terminating: bool = False
    finished: bool = False
    holds_quota: bool = False
    evicted: bool = False
    lost_quota_at: float | None = None
    """The time of its last eviction or OnHold. None if there was none."""
    checks: tuple[str, ...] = ()
    rejections: tuple[Rejection, ...] = ()
    keep: bool = False
    local_queue: str = ""
    cluster_queue: str = ""
    cluster_name: str = ""
    requests: Requests = ()
    created_at: float = 0
    transitioned_at: float = 0
    """The newest of its condition times, its check times and its deletion timestamp."""
    ended_at: float = 0
    """Its deletion timestamp, or else the time of its Finished condition."""
    decode_error: str = ""
    """If set, only its name, UID and job are known."""

    @property
    def changed_at(self) -> float:
        return max(self.created_at, self.transitioned_at)

    @property
    def occurrence_id(self) -> str:
        """Identifies one activation of the Workload, including the deactivation that adds a generation."""
        return f"{self.uid}/{self.generation + self.active}"

    @property
    def is_in_use(self) -> bool:
        """It holds quota, and nothing has begun to take that away."""
        return self.holds_quota and self.active and not (self.evicted or self.rejections or self.terminating)

    def find_rejection(self, check_names: frozenset[str]) -> Rejection | None:
        return next((rejection for rejection in self.rejections if rejection.check in check_names), None)


class Completion(Enum):
    """Whether and how a mirror Workload is Finished."""

    NONE = auto()
    RESULT = auto()
    """Succeeded or Failed, which Kueue has to copy to the manager."""
    OUT_OF_SYNC = auto()
    """OutOfSync or OwnerNotFound, which Kueue does not copy."""
    OTHER = auto()


class Mirror(Struct, frozen=True, kw_only=True, gc=False):
    """A Workload or a job on a worker with this manager's origin. Its times are on the worker's clock."""

    worker: str
    resource: Resource
    namespace: str
    name: str
    uid: str
    is_workload: bool = False
    version: str = ""
    """A Workload's resourceVersion, or a job's generation."""
    workload_name: str = ""
    """The manager Workload that it names."""
    alternate_workload_name: str = ""
    """The label's value, if a job's label and annotation name different Workloads."""
    origin_uid: str = ""
    """The manager job's UID. A LeaderWorkerSet has this in place of a Workload's name."""
    shared_job_key: str = ""
    """`Kind/name` of the shared job that it claims to be or to belong to."""
    job_name: str = ""
    is_child: bool = False
    """It inherited the origin label from its controller, so it is no mirror."""
    is_orphaned_pod: bool = False
    """It is a pod whose Job was deleted without it. It has no origin label, so no watch reports it."""
    in_pod_group: bool = False
    created_at: float = 0
    terminating: bool = False
    finalizers: tuple[str, ...] = ()
    active: bool = True
    admitted: bool = False
    evicting_since: float | None = None
    """Set while it is Evicted and still holds the worker's quota."""
    completion: Completion = Completion.NONE
    keep: bool = False
    local_queue: str = ""
    requests: Requests = ()
    decode_error: str = ""

    @property
    def is_job(self) -> bool:
        return not (self.is_workload or self.is_orphaned_pod)

    @property
    def workload_names(self) -> list[str]:
        return [name for name in (self.workload_name, self.alternate_workload_name) if name]

    @property
    def qualified_name(self) -> str:
        return f"{self.resource.kind}/{self.name}"


class Finding(Struct, frozen=True, kw_only=True, gc=False):
    """A mirror and its verdict, with what is displayed or recorded beside them."""

    key: ReconcileKey
    mirror: Mirror
    verdict: Verdict
    garbage_since: float
    """On the monotonic clock."""
    owner: Workload | None
    workload_name: str
    job_name: str
    local_queue: str
    admitted: bool
    requests: Requests
    copies: tuple[Mirror, ...] = ()
    """For a duplicate, the same job on other workers."""


def has_keep_annotation(annotations: Mapping[str, str]) -> bool:
    return annotations.get(KEEP_ANNOTATION, "").lower() == "true"
