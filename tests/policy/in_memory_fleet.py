"""A fleet with no servers. Wire objects are decoded into a Store, and an Evaluator evaluates them."""

import json
import time

from msgspec.structs import replace

from mkgc.cache.entries import Worker
from mkgc.cache.orphaned_pods import ORPHANED_PODS
from mkgc.cache.store import Store
from mkgc.errors import MkgcError
from mkgc.kinds import JOB_KINDS, POD, WORKLOAD
from mkgc.kube.resource import Resource
from mkgc.kube.sync_status import InformerKey
from mkgc.kueue.jobs import decode_mirror_job, is_running
from mkgc.kueue.workloads import decode_manager_workload, decode_mirror_workload
from mkgc.model import Action
from mkgc.policy.evaluator import Evaluator
from mkgc.policy.inputs import Inspection, Policy
from mkgc.sandbox import workloads as wl
from tests.policy.objects import WORKERS, get_name, get_uid

GRACE = 15
STUCK_AFTER = Policy(grace=GRACE).stuck_after
INSPECTION_LIFETIME = 60
RESOURCES = {resource.kind: resource for resource in (WORKLOAD, *JOB_KINDS.values())}
INFORMERS = {kind: InformerKey(*resource.group_kind) for kind, resource in RESOURCES.items()}


def decode_workload(wire):
    return decode_manager_workload(json.dumps(wire).encode())


def decode_mirror(worker, wire):
    group, _, version = wire["apiVersion"].rpartition("/")
    resource = RESOURCES.get(wire["kind"]) or Resource(group, version, "", wire["kind"])
    decode = decode_mirror_workload if resource is WORKLOAD else decode_mirror_job
    return decode(worker, resource, json.dumps(wire).encode())


def summarize_findings(findings):
    """The distinct verdicts, such as "delete rejected" or "hold orphaned by breaker"."""
    verdicts = (finding.verdict for finding in findings)
    return ", ".join(
        sorted({f"{v.action} {v.reason}" + (f" by {v.guard}" if v.guard else "") for v in verdicts})
    )


class InMemoryFleet:
    """Settings are the defaults, except for `policy`. A `cluster` of None is the manager.

    The monotonic clock is 0 at construction, unless `clock_offsets` gives each cluster's clock at that time.
    """

    def __init__(self, *, single_pass=False, clock_offsets=None, **policy):
        self._clock_offsets = clock_offsets or dict.fromkeys((None, *WORKERS), time.time())
        self._wires_by_uid = {}
        self.store = Store()
        self.store.check_names, self.store.registered_names = frozenset({wl.CHECK}), frozenset(WORKERS)
        self.store.workers = {name: Worker(name) for name in WORKERS}
        self.evaluator = Evaluator(self.store, Policy(**{"grace": GRACE} | policy), single_pass=single_pass)
        self._changed_keys = set()
        self.evaluator.subscribers.append(self._changed_keys.add)
        for cluster in (None, *WORKERS):
            self.connect(cluster)

    # Connections and registrations.

    def connect(self, cluster, *, unlisted=(), forbidden=()):
        """The lists of the kinds in `unlisted` are pending, and those in `forbidden` have failed."""
        status = self._get_status(cluster)
        status.mark_disconnected(None)
        status.set_expected(INFORMERS.values())
        status.clock_offset = self._clock_offsets[cluster]
        for kind, informer in INFORMERS.items():
            if kind in forbidden:
                status.mark_failed(informer, MkgcError("forbidden"))
            elif kind not in unlisted:
                status.mark_listed(informer)
        self.store.notify_status_change(cluster)
        if cluster:
            self.store.recheck_assignments([cluster])

    def disconnect(self, cluster):
        self._get_status(cluster).mark_disconnected(MkgcError("connection refused"))
        self.store.notify_status_change(cluster)

    def unregister(self, name, *, stays_watched=True):
        store = self.store
        store.registered_names -= {name}
        if name in store.workers:
            store.workers[name].is_registered = False
            if not stays_watched:
                store.unwatched_names |= {name}
                store.remove_worker(name)
        store.recheck_assignments([name])
        store.notify_status_change()

    def register(self, name):
        store = self.store
        store.registered_names |= {name}
        store.unwatched_names -= {name}
        store.workers.setdefault(name, Worker(name)).is_registered = True
        store.notify_status_change()

    def _get_status(self, cluster):
        return self.store.workers[cluster].status if cluster else self.store.manager_status

    # Watch events and lists.

    def put_workloads(self, *wires, now=0):
        for workload in map(decode_workload, filter(None, wires)):
            self.store.put_workload(workload)
            if workload.terminating:
                self.store.observe_deletion(workload, now)
        return self

    def delete_workloads(self, *wires, now=0):
        """The watch reports their deletion."""
        for workload in map(decode_workload, wires):
            self.store.observe_deletion(workload, now)
            self.store.remove_workload(workload.namespace, workload.name)
        return self

    def replace_workloads(self, *wires):
        self.store.replace_workloads(None, [decode_workload(wire) for wire in wires])
        return self

    def remove_workload_crd(self):
        self.replace_workloads().store.forget_deletions()

    def put_mirrors(self, *wires, worker="worker1"):
        for wire in wires:
            mirror = self._decode_mirror(worker, wire)
            self.store.put_mirror(InformerKey(*mirror.resource.group_kind), mirror)
        return self

    def put_orphaned_pod(self, job):
        """A pod that remains on worker1 after the deletion of this mirror Job."""
        pod = replace(decode_mirror("worker1", job), resource=POD, name="orphaned", is_orphaned_pod=True)
        self.store.put_mirror(ORPHANED_PODS, pod)

    def delete_mirrors(self, *wires, worker="worker1"):
        for wire in wires:
            self.store.remove_mirror(worker, INFORMERS[wire["kind"]], get_uid(wire))
        return self

    def replace_mirrors(self, worker, kind, wires, now):
        self.store.replace_mirrors(
            worker, INFORMERS[kind], [self._decode_mirror(worker, w) for w in wires], now
        )

    def add_tombstone(self, mirror, now=0):
        self.store.add_tombstone(mirror, now)

    def _decode_mirror(self, worker, wire):
        self._wires_by_uid[get_uid(wire)] = wire
        return decode_mirror(worker, wire)

    # Evaluation.

    def evaluate_changed(self, now, live_workloads=None):
        """Like the daemon, evaluate only the keys that were notified or have expired, and run inspections.

        `live_workloads` are the wire objects that a live read returns. By default it agrees with the cache.
        """
        evaluations = self.evaluator.evaluations
        self._changed_keys.update(key for key, e in evaluations.items() if (e.expires_at or now + 1) <= now)
        while self._changed_keys:
            self._changed_keys.remove(key := min(self._changed_keys))
            for worker in self.evaluator.evaluate_key(key, now).workers_to_inspect:
                if self.store.workers[worker].is_usable:
                    self._inspect(key, worker, now, live_workloads)
        return evaluations

    def evaluate_all(self, now=0, live_workloads=None):
        self.evaluate_changed(now, live_workloads)
        return [self.evaluator.evaluate_key(key, now) for key in sorted(self.store.list_keys())]

    def evaluate_without_cache(self, now):
        for key in self.store.list_keys():
            for subscriber in self.store.key_subscribers:
                subscriber(key)
        return [self.evaluator.evaluate_key(key, now) for key in sorted(self.store.list_keys())]

    def evaluate_steady_keys(self, now):
        """The daemon skips these keys."""
        keys = self.store.list_keys() - self.store.list_unsteady_keys()
        return [self.evaluator.evaluate_key(key, now) for key in sorted(keys)]

    def find_retained_state(self):
        """The non-empty containers that should be empty in a fleet with no objects."""
        permanent = ("workers", "breakers", "_worker_statuses", "_deletion_history")
        return {
            name: value
            for holder in (self.store, self.evaluator, *self.evaluator.breakers.values())
            for name, value in vars(holder).items()
            if isinstance(value, dict | set) and name not in permanent
            if any(value.values() if isinstance(value, dict) else value)
        } | {worker.name: worker.tombstones for worker in self.store.workers.values() if worker.tombstones}

    def list_findings(self, now=0):
        return [finding for evaluation in self.evaluate_all(now) for finding in evaluation.findings]

    def summarize(self, now=0, mirrors=None):
        """The distinct verdicts on `mirrors`, by default on all."""
        uids = mirrors and set(map(get_uid, mirrors))
        return summarize_findings(f for f in self.list_findings(now) if not uids or f.mirror.uid in uids)

    def confirm_findings(self, key, worker, live_workloads, now):
        """A live read returns the Workloads that the mirrors name, or all of them for a shared job."""
        mirrors = [mirror for entry in self.store.list_entries(key) for mirror in entry.mirrors]
        names = {name for mirror in mirrors for name in mirror.workload_names}
        read = {
            get_name(w): decode_workload(w) for w in live_workloads if get_name(w) in names or "/" in key[1]
        }
        return self.evaluator.confirm_findings(key, worker, read, now)

    def summarize_confirmed(self, *live_workloads, now=0):
        self.evaluate_changed(now)
        keys = self.store.list_keys()
        return summarize_findings(
            f for k in keys for f in self.confirm_findings(k, "worker1", live_workloads, now)
        )

    def _inspect(self, key, worker, now, live_workloads):
        findings = self.evaluator.list_findings(key, worker, now)
        jobs = [finding.mirror for finding in findings if finding.mirror.is_job]
        running_jobs = [job for job in jobs if is_running(job.resource, self._wires_by_uid[job.uid])]
        if live_workloads is not None:
            findings = self.confirm_findings(key, worker, live_workloads, now)
        inspection = Inspection(
            confirmed_uids=frozenset(f.mirror.uid for f in findings if f.verdict.action is not Action.KEEP),
            idle_jobs=frozenset((job.uid, job.version) for job in jobs if job not in running_jobs),
            running_uids=frozenset(job.uid for job in running_jobs),
            expires_at=now + INSPECTION_LIFETIME,
        )
        self.evaluator.record_inspection(key, worker, inspection)
        if not inspection.confirmed_uids:
            # The controller retries with back-off.
            self._changed_keys.discard(key)
