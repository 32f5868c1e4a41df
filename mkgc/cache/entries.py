"""The values that the store holds for each Workload name and for each worker."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from msgspec import Struct
from msgspec.structs import replace

from mkgc.kinds import WORKLOAD
from mkgc.kube.sync_status import InformerKey, SyncStatus
from mkgc.model import Mirror, Rejection, Workload


class IndexEntry(Struct, gc=False):
    """The manager Workload of one name, and the mirrors on all workers that belong to that name."""

    workload: Workload | None = None
    mirrors: tuple[Mirror, ...] = ()
    shared_job_key: str = ""
    deleted_at: float | None = None
    """When this process observed the Workload's deletion, on the monotonic clock."""
    job_workers: tuple[str, ...] = ()
    """The workers on which the job has been seen since the Workload reserved quota."""
    job_was_deleted: bool = False
    lost_location: str = ""
    """A cluster that had the job when mkgc stopped watching it."""


@dataclass(slots=True)
class Worker:
    name: str
    uid: str = ""
    """The UID of its MultiKueueCluster, if it has one."""
    is_registered: bool = True
    """It has a MultiKueueCluster or a --worker-context."""
    is_paused: bool = False
    status: SyncStatus = field(default_factory=SyncStatus)
    mirrors_by_informer: dict[InformerKey, dict[str, Mirror]] = field(default_factory=dict)
    """By UID. They are kept during an outage, since they probably still exist."""
    tombstones: dict[str, tuple[InformerKey, float]] = field(default_factory=dict)
    """By UID, when a request proved a mirror gone. A watch or an older list may still report it."""

    @property
    def is_usable(self) -> bool:
        """Whether garbage can be collected there. A job kind that cannot be listed blocks no other."""
        status = self.status
        return status.is_settled and status.has_synced_kind(WORKLOAD.group_kind)

    def iterate_mirrors(self) -> Iterator[Mirror]:
        for mirrors in self.mirrors_by_informer.values():
            yield from mirrors.values()


def is_steady(entry: IndexEntry, workers: Mapping[str, Worker], registered_names: frozenset[str]) -> bool:
    """Whether evaluation would find nothing to delete, time or report. True for most of a healthy fleet."""
    workload = entry.workload
    if workload is None or entry.shared_job_key or workload.decode_error or workload.rejections:
        return False
    if not workload.is_in_use:
        return not (workload.holds_quota or entry.mirrors)
    assigned_name = job_worker = workload.cluster_name
    is_admitted_there = False
    for mirror in entry.mirrors:
        if mirror.decode_error or mirror.evicting_since is not None or mirror.alternate_workload_name:
            return False
        if mirror.is_workload:
            is_admitted_there |= mirror.admitted and mirror.worker == assigned_name
        else:
            job_worker = job_worker or mirror.worker
            if mirror.worker != job_worker:
                return False
    if job_worker and job_worker not in registered_names:
        return False
    assigned = workers.get(assigned_name)
    return is_admitted_there or assigned is None or not assigned.is_usable


def share_with_cached[T: (Workload, Mirror)](new: T, cached: T | None) -> T:
    """Return a record equal to `new` that reuses `cached` or its fields: a relist holds both in memory."""
    if cached is None or cached.uid != new.uid:
        return new
    if cached == new:
        return cached
    if isinstance(new, Workload) and isinstance(cached, Workload) and new.job == cached.job:
        return replace(new, uid=cached.uid, job=cached.job)
    return replace(new, uid=cached.uid)


def merge_erased_fields(new: Workload, old: Workload | None) -> Workload:
    """Keep what Kueue erases in an eviction: the rejection's details, the ClusterQueue and the worker."""
    if old is None or new.uid != old.uid or not (new.rejections or new.evicted):
        return new
    previous = {rejection.check: rejection for rejection in old.rejections}
    return replace(
        new,
        rejections=tuple(_merge_rejection(r, previous.get(r.check)) for r in new.rejections),
        cluster_queue=new.cluster_queue or old.cluster_queue,
        cluster_name=new.cluster_name or old.cluster_name,
    )


def _merge_rejection(new: Rejection, old: Rejection | None) -> Rejection:
    if old is None or new.is_current:
        return new
    return replace(old, is_current=False, message=new.message or old.message)
