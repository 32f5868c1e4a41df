"""The index of manager Workloads and mirrors. It does no I/O, and notifies subscribers of changes."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator

from mkgc.cache.entries import IndexEntry, Worker, is_steady, merge_erased_fields
from mkgc.cache.workload_names import resolve_workload_name
from mkgc.kube.sync_status import InformerKey, SyncStatus
from mkgc.model import Mirror, ReconcileKey, Workload

type NamespacedName = tuple[str, str]

DELETION_HISTORY_SIZE = 10_000
"""An unreachable worker may report a Workload's mirrors long after the Workload's deletion."""


class Store:
    """Times in arguments are on the monotonic clock."""

    def __init__(self) -> None:
        self.manager_status = SyncStatus()
        self.workers: dict[str, Worker] = {}
        self.registered_names: frozenset[str] = frozenset()
        """The names of the MultiKueueClusters."""
        self.unwatched_names: frozenset[str] = frozenset()
        """Workers that may have mirrors but are not in `workers`."""
        self.check_names: frozenset[str] = frozenset()
        """The names of MultiKueue's AdmissionChecks."""
        self.origin_may_be_shared = False
        self.enforced_namespaces: frozenset[str] = frozenset()
        """The namespaces that --enforce-namespace-selector matches, if it is set."""
        self.key_subscribers: list[Callable[[ReconcileKey], None]] = []
        self.status_subscribers: list[Callable[[], None]] = []
        self._entries: dict[NamespacedName, IndexEntry] = {}
        self._unsteady: set[NamespacedName] = set()
        self._names_by_shared_job: dict[ReconcileKey, set[str]] = {}
        self._ambiguous: dict[str, dict[tuple[str, str], tuple[Mirror, str]]] = {}
        """By namespace, worker and UID: each job with two Workload names, and the name that indexes it."""
        self._deletion_history: OrderedDict[NamespacedName, float] = OrderedDict()
        self._was_ever_synced = False
        """No key is reported before the manager's first sync: until then, every mirror lacks its owner."""

    # Reading.

    def get_entry(self, namespace: str, name: str) -> IndexEntry | None:
        return self._entries.get((namespace, name))

    def list_entries(self, key: ReconcileKey) -> list[IndexEntry]:
        if names := self._names_by_shared_job.get(key):
            return [self._entries[key[0], name] for name in names]
        entry = self._entries.get(key)
        return [entry] if entry and not entry.shared_job_key else []

    def list_keys(self) -> set[ReconcileKey]:
        return {_get_key(name, entry) for name, entry in self._entries.items()}

    def list_unsteady_keys(self) -> set[ReconcileKey]:
        """Return the keys that may have garbage, stranded quota or an anomaly."""
        return {_get_key(name, self._entries[name]) for name in self._unsteady}

    def get_workloads(self, namespace: str, names: Iterable[str]) -> dict[str, Workload]:
        entries = (self._entries.get((namespace, name)) for name in names)
        return {entry.workload.name: entry.workload for entry in entries if entry and entry.workload}

    def iterate_workloads(self) -> Iterator[Workload]:
        return (entry.workload for entry in self._entries.values() if entry.workload)

    def get_deletion_time(self, namespace: str, name: str) -> float | None:
        """Return when a Workload of this name, or of this shared job, was observed to be deleted."""
        entry = self._entries.get((namespace, name))
        if entry and entry.deleted_at is not None:
            return entry.deleted_at
        return self._deletion_history.get((namespace, name))

    # The manager.

    def put_workload(self, workload: Workload) -> None:
        name = (workload.namespace, workload.name)
        entry = self._entries.get(name) or self._entries.setdefault(name, IndexEntry())
        old = entry.workload
        workload = merge_erased_fields(workload, old)
        if workload == old:
            return
        if workload.holds_quota and not (old and old.holds_quota and old.uid == workload.uid):
            entry.job_workers = tuple({mirror.worker for mirror in entry.mirrors if _is_live_job(mirror)})
            entry.job_was_deleted, entry.lost_location = False, ""
            if not workload.terminating:
                # It may get new mirrors now, and an earlier deletion is no evidence about those.
                self._forget_deletion(workload, entry)
        entry.workload = workload
        self._update_entry(name, entry)
        self._reindex_ambiguous(name)

    def observe_deletion(self, workload: Workload, now: float) -> None:
        """Record that the cached `workload` was seen terminating or deleted."""
        if entry := self._entries.get((workload.namespace, workload.name)):
            entry.deleted_at = now
        for name in _list_history_names(workload):
            self._deletion_history[name] = now
        while len(self._deletion_history) > DELETION_HISTORY_SIZE:
            self._deletion_history.popitem(last=False)

    def forget_deletions(self) -> None:
        """Deleting the Workload CRD deletes every Workload, which is no evidence about their jobs."""
        self._deletion_history.clear()
        for name in self._unsteady:
            self._entries[name].deleted_at = None
        self.notify_status_change()

    def remove_workload(self, namespace: str, name: str) -> None:
        if entry := self._entries.get((namespace, name)):
            entry.workload = None
            self._update_entry((namespace, name), entry)
            self._reindex_ambiguous((namespace, name))

    def replace_workloads(self, namespace: str | None, workloads: list[Workload]) -> None:
        listed_uids = {workload.uid for workload in workloads}
        vanished = [
            workload
            for workload in self.iterate_workloads()
            if workload.uid not in listed_uids and namespace in (None, workload.namespace)
        ]
        for workload in vanished:
            if not workload.terminating:
                self._forget_deletion(workload, self._entries[workload.namespace, workload.name])
            self.remove_workload(workload.namespace, workload.name)
        for workload in workloads:
            self.put_workload(workload)

    def notify_status_change(self, worker_name: str | None = None) -> None:
        """Call after changing a field of this worker, or with no name any other public field."""
        for subscriber in self.status_subscribers:
            subscriber()
        if not self.manager_status.has_synced:
            # Nothing can be evaluated now, and the manager's sync reports every unsteady key.
            return
        self._was_ever_synced = True
        for name in list(self._unsteady):
            entry = self._entries[name]
            if (
                worker_name is None
                or (entry.workload and entry.workload.holds_quota)
                or any(mirror.worker == worker_name for mirror in entry.mirrors)
            ):
                self._notify(name, entry)

    def recheck_assignments(self, worker_names: Iterable[str]) -> None:
        """Call when these workers have become usable, or have lost their MultiKueueCluster."""
        names = {"", *worker_names}
        for name, entry in self._entries.items():
            workload = entry.workload
            if workload and workload.cluster_name in names and workload.holds_quota:
                self._update_steadiness(name, entry)

    # The workers.

    def put_mirror(self, informer: InformerKey, mirror: Mirror) -> None:
        worker = self.workers[mirror.worker]
        mirrors = worker.mirrors_by_informer.setdefault(informer, {})
        old = mirrors.get(mirror.uid)
        if old == mirror or mirror.uid in worker.tombstones:
            return
        if mirror.is_child:
            self._swap_mirror(mirrors.pop(mirror.uid, None), None)
        else:
            mirrors[mirror.uid] = mirror
            self._swap_mirror(old, mirror)

    def remove_mirror(self, worker_name: str, informer: InformerKey, uid: str) -> None:
        worker = self.workers[worker_name]
        worker.tombstones.pop(uid, None)
        self._swap_mirror(worker.mirrors_by_informer.get(informer, {}).pop(uid, None), None)

    def replace_mirrors(
        self, worker_name: str, informer: InformerKey, mirrors: list[Mirror], requested_at: float
    ) -> list[Mirror]:
        """Return the mirrors that have vanished since the last list."""
        worker, listed_uids = self.workers[worker_name], {mirror.uid for mirror in mirrors}
        cached = worker.mirrors_by_informer.get(informer, {})
        vanished = [mirror for uid, mirror in cached.items() if uid not in listed_uids]
        for mirror in vanished:
            self.remove_mirror(worker_name, informer, mirror.uid)
        # A list requested after a deletion has the object only if the worker was restored from a backup.
        worker.tombstones = {
            uid: (key, deleted_at)
            for uid, (key, deleted_at) in worker.tombstones.items()
            if key != informer or (deleted_at >= requested_at and uid in listed_uids)
        }
        for mirror in mirrors:
            self.put_mirror(informer, mirror)
        return vanished

    def add_tombstone(self, mirror: Mirror, now: float) -> None:
        """Remove a mirror that a request has proved gone."""
        if worker := self.workers.get(mirror.worker):
            for informer, mirrors in worker.mirrors_by_informer.items():
                if mirror.uid in mirrors:
                    self.remove_mirror(worker.name, informer, mirror.uid)
                    worker.tombstones[mirror.uid] = (informer, now)

    def mark_lost(self, mirrors: Iterable[Mirror], location: str) -> None:
        """Record that these mirrors leave the cache although they may still exist at `location`."""
        for mirror in mirrors:
            entry = self._entries.get((mirror.namespace, self._get_index_name(mirror)))
            if entry and mirror.is_job:
                entry.lost_location = location

    def remove_worker(self, name: str) -> None:
        mirrors = list(self.workers.pop(name).iterate_mirrors())
        self.mark_lost(mirrors, name)
        for mirror in mirrors:
            self._swap_mirror(mirror, None)
        self.notify_status_change(name)

    # Indexing.

    def _swap_mirror(self, old: Mirror | None, new: Mirror | None) -> None:
        old_name = (old.namespace, self._unindex(old)) if old else None
        new_name = (new.namespace, self._index(new)) if new else None
        if old and old_name:
            entry = self._entries[old_name]
            entry.mirrors = tuple([mirror for mirror in entry.mirrors if mirror is not old])
            entry.job_was_deleted |= old.is_job and not new
            if old_name != new_name:
                self._update_entry(old_name, entry)
        if new and new_name:
            entry = self._entries.get(new_name) or self._entries.setdefault(new_name, IndexEntry())
            entry.mirrors += (new,)
            if _is_live_job(new) and new.worker not in entry.job_workers:
                entry.job_workers += (new.worker,)
            self._update_entry(new_name, entry)

    def _index(self, mirror: Mirror) -> str:
        if mirror.alternate_workload_name:
            name = resolve_workload_name(mirror, self.get_workloads(mirror.namespace, mirror.workload_names))
            indexed = (mirror, name or mirror.qualified_name)
            self._ambiguous.setdefault(mirror.namespace, {})[mirror.worker, mirror.uid] = indexed
        return self._get_index_name(mirror)

    def _get_index_name(self, mirror: Mirror) -> str:
        """A job that names no Workload is indexed by `Kind/name`, which no Workload can be named."""
        if mirror.alternate_workload_name:
            return self._ambiguous[mirror.namespace][mirror.worker, mirror.uid][1]
        return mirror.workload_name or mirror.qualified_name

    def _unindex(self, mirror: Mirror) -> str:
        name = self._get_index_name(mirror)
        if mirror.alternate_workload_name:
            del self._ambiguous[mirror.namespace][mirror.worker, mirror.uid]
            if not self._ambiguous[mirror.namespace]:
                del self._ambiguous[mirror.namespace]
        return name

    def _reindex_ambiguous(self, name: NamespacedName) -> None:
        if name[0] in self._ambiguous:
            for mirror, _ in list(self._ambiguous[name[0]].values()):
                if name[1] in mirror.workload_names:
                    self._swap_mirror(mirror, mirror)

    def _update_entry(self, name: NamespacedName, entry: IndexEntry) -> None:
        shared_job_key = _find_shared_job_key(entry)
        if shared_job_key != entry.shared_job_key:
            self._notify(name, entry)
            if entry.shared_job_key:
                siblings = self._names_by_shared_job[name[0], entry.shared_job_key]
                siblings.remove(name[1])
                if not siblings:
                    del self._names_by_shared_job[name[0], entry.shared_job_key]
            if shared_job_key:
                self._names_by_shared_job.setdefault((name[0], shared_job_key), set()).add(name[1])
            entry.shared_job_key = shared_job_key
        if entry.workload or entry.mirrors:
            self._update_steadiness(name, entry)
            return
        del self._entries[name]
        if name in self._unsteady:
            self._unsteady.remove(name)
            self._notify(name, entry)

    def _update_steadiness(self, name: NamespacedName, entry: IndexEntry) -> None:
        if not is_steady(entry, self.workers, self.registered_names):
            self._unsteady.add(name)
        elif name in self._unsteady:
            self._unsteady.remove(name)
        else:
            return
        self._notify(name, entry)

    def _notify(self, name: NamespacedName, entry: IndexEntry) -> None:
        for subscriber in self.key_subscribers if self._was_ever_synced else ():
            subscriber(_get_key(name, entry))

    def _forget_deletion(self, workload: Workload, entry: IndexEntry) -> None:
        entry.deleted_at = None
        if self._deletion_history:
            for name in _list_history_names(workload):
                self._deletion_history.pop(name, None)


def _get_key(name: NamespacedName, entry: IndexEntry) -> ReconcileKey:
    return (name[0], entry.shared_job_key) if entry.shared_job_key else name


def _is_live_job(mirror: Mirror) -> bool:
    return mirror.is_job and not mirror.terminating


def _list_history_names(workload: Workload) -> list[NamespacedName]:
    job_names = [workload.job.qualified_name] if workload.shares_job and workload.job else []
    return [(workload.namespace, name) for name in (workload.name, *job_names)]


def _find_shared_job_key(entry: IndexEntry) -> str:
    workload = entry.workload
    if workload and workload.shares_job and workload.job:
        return workload.job.qualified_name
    for mirror in entry.mirrors:
        if mirror.shared_job_key:
            return mirror.shared_job_key
    return ""
