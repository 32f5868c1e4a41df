"""The inputs of the rules."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto

from msgspec import Struct

from mkgc.model import GARBAGE, Guard, Mirror, ReconcileKey, Workload
from mkgc.settings import Settings


class Policy(Struct, frozen=True, kw_only=True):
    """The settings that verdicts depend on."""

    grace: float
    max_orphans: int = 0
    stuck_after: float = 300
    reasons: frozenset[str] = frozenset(GARBAGE)
    excluded_namespaces: frozenset[str] = frozenset()
    requires_check: bool = True
    """Whether all garbage is held while the cluster has no MultiKueue AdmissionCheck."""
    overrides: frozenset[Guard] = frozenset()
    duplicate_worker: str = ""
    """The worker whose copy `--override duplicate` deletes."""


def build_policy(settings: Settings, *, single_pass: bool) -> Policy:
    return Policy(
        grace=settings.grace,
        max_orphans=settings.max_orphans,
        stuck_after=settings.stuck_after,
        reasons=frozenset(settings.reasons),
        excluded_namespaces=frozenset(settings.exclude_namespace),
        requires_check=not (single_pass and settings.origin),
    )


class WorkerStatus(Struct, frozen=True, kw_only=True):
    """What applies to all mirrors on one worker."""

    check_names: frozenset[str]
    """The names of MultiKueue's AdmissionChecks."""
    is_paused: bool = False
    is_registered: bool = True
    is_usable: bool = True
    unlisted_kinds: tuple[str, ...] = ()
    origin_may_be_shared: bool = False
    clock_offset: float = 0
    manager_clock_offset: float = 0
    """Each offset is that cluster's clock minus the local monotonic clock."""


class BreakerState(Enum):
    CLOSED = auto()
    COUNTING = auto()
    """The limit may be exceeded, and live reads have yet to decide."""
    OPEN = auto()


class Inspection(Struct, frozen=True, gc=False):
    """What live reads have shown about one key on one worker."""

    confirmed_uids: frozenset[str] = frozenset()
    """The mirrors that are still garbage according to a live read of the manager."""
    idle_jobs: frozenset[tuple[str, str]] = frozenset()
    """The UID and version of each job that is suspended, finished or gone."""
    running_uids: frozenset[str] = frozenset()
    expires_at: float = 0


class EvaluationInput(Struct, frozen=True, kw_only=True):
    """The state of one key on one worker."""

    key: ReconcileKey
    mirrors: Sequence[Mirror]
    """Workloads come before jobs, which is the order of deletion."""
    workloads: Mapping[str, Workload]
    """The manager's, by name. One that is not here does not exist."""
    worker: WorkerStatus
    jobs_elsewhere: Mapping[Mirror, float] = {}
    """The key's jobs on other usable workers, and their creation times on the monotonic clock."""
    deletion_times: Mapping[str, float] = {}
    """By Workload name or shared job key, when a deletion was observed, on the monotonic clock."""
    inspection: Inspection = Inspection()
    breaker: BreakerState = BreakerState.CLOSED
