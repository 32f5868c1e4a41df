"""A model of Kueue 0.19 or 0.21 on a manager and two workers. Each change queues a watch event."""

import json
import re
from collections import defaultdict, deque
from datetime import UTC, datetime

from mkgc.sandbox import jobs
from mkgc.sandbox import workloads as wl
from tests.policy.objects import (
    ELASTIC,
    KUEUE,
    WORKERS,
    RunningJob,
    get_name,
    get_uid,
    holds_quota,
    is_live,
    is_rejected,
    mark_suspended,
    with_metadata,
    with_new_uid,
)

MANAGER = (None, "Workload")
STREAMS = [MANAGER, *((worker, kind) for worker in WORKERS for kind in ("Workload", "Job", "JobSet"))]
CLOCK_OFFSETS = {None: 10**9, "worker1": 10**9 + 600, "worker2": 10**9 - 600}
"""Each cluster's clock, in 2001, when the model's is 0."""
WALL_CLOCK_TIME = re.compile(r"20[2-9]\d-\d\d-\d\dT[\d:]+Z")


def get_workload_name(mirror):
    return mirror["metadata"]["annotations"].get(jobs.PREBUILT, get_name(mirror))


def is_elastic(wire):
    return ELASTIC.items() <= wire["metadata"]["annotations"].items()


def is_evicting(workload):
    return holds_quota(workload) and wl.is_condition_true(workload, "Evicted")


class KueueModel:
    def __init__(self, release):
        self.release, self.now = release, 0
        self.objects = {stream: {} for stream in STREAMS}
        self.events = defaultdict(deque)
        self.workloads = self.objects[MANAGER]
        self.runs = {}
        """By the name of every Workload that has ever existed."""
        self.active_runs = set()
        """Those whose manager job looks active, which keeps an evicted Workload's quota reserved."""
        self.assigned_workers = {}
        """By run, the worker that last received its job."""
        self.registered = set(WORKERS)
        self.lost_uids = {}
        """Mirrors that are newer than a restored backup, and the time of that restore."""
        self.transition_times = {}
        """By Workload name, when its status last changed."""

    # The API servers.

    def put(self, stream, wire):
        """Store the object, with the cluster's clock in place of each new timestamp."""
        time = datetime.fromtimestamp(CLOCK_OFFSETS[stream[0]] + self.now, UTC)
        text, count = WALL_CLOCK_TIME.subn(f"{time:%Y-%m-%dT%H:%M:%SZ}", json.dumps(wire))
        self.objects[stream][get_name(wire)] = wire = json.loads(text)
        self.events[stream].append(("put", wire))
        if stream == MANAGER and count:
            self.transition_times[get_name(wire)] = self.now

    def delete(self, stream, name, uid=None):
        """Return whether the object existed."""
        wire = self.objects[stream].get(name)
        if exists := bool(wire and uid in (None, get_uid(wire))):
            self.events[stream].append(("delete", self.objects[stream].pop(name)))
        return exists

    def update(self, name, transition):
        self.put(MANAGER, transition(self.workloads[name]))

    def back_up(self):
        mirror_uids = {get_uid(mirror) for _, mirror in self.list_mirrors()}
        return dict(self.workloads), set(self.active_runs), dict(self.transition_times), mirror_uids

    def restore(self, backup):
        workloads, self.active_runs, self.transition_times, old_uids = backup
        self.workloads.clear()
        self.workloads.update(workloads)
        self.lost_uids |= {get_uid(m): self.now for _, m in self.list_mirrors() if get_uid(m) not in old_uids}

    # Queries.

    def list_mirrors(self, name=None):
        """Streams and objects, by default of every Workload."""
        mirrors = [(stream, wire) for stream in STREAMS[1:] for wire in self.objects[stream].values()]
        return [(stream, wire) for stream, wire in mirrors if name in (None, get_workload_name(wire))]

    def list_needed_names(self):
        """The Workloads whose job must stay: the live ones, and the other slices of their jobs."""
        live = [self.runs[n] for n, w in self.workloads.items() if is_live(w) and not self.is_deadlocked(n)]
        return {name for name, run in self.runs.items() if run in live}

    def list_names_of_job(self, name):
        """The Workloads of this Workload's job. Kueue hands an elastic job to a later job of its name."""
        run = self.runs[name]
        return {
            other_name
            for other_name, other in self.runs.items()
            if other is run or (is_elastic(run.job) and get_name(other.job) == get_name(run.job))
        }

    def is_running(self, stream, mirror):
        mirror_workload = self.objects[stream[0], "Workload"].get(get_workload_name(mirror))
        if mirror_workload:
            return wl.is_condition_true(mirror_workload, "Admitted") and not wl.is_condition_true(
                mirror_workload, "Finished"
            )
        return not mirror["spec"]["suspend"]

    def is_deadlocked(self, name):
        """An eviction waits for a job status that no mirror Workload will provide."""
        mirror_workloads = [wire for (_, kind), wire in self.list_mirrors(name) if kind == "Workload"]
        job_workers = [worker for (worker, kind), _ in self.list_mirrors(name) if kind != "Workload"]
        return is_evicting(self.workloads.get(name, {})) and (
            any(wl.is_condition_true(mirror, "Finished") for mirror in mirror_workloads)
            or any(name not in self.objects[worker, "Workload"] for worker in job_workers)
        )

    # Users and other controllers.

    def submit(self, job_name, kind, elastic):
        """An earlier job of this name is deleted first."""
        for name in [name for name in self.workloads if get_name(self.runs[name].job) == job_name]:
            self.delete(MANAGER, name)
        run = RunningJob(job_name, kind, annotations=ELASTIC if elastic else {})
        self.runs[run.name] = run
        self.put(MANAGER, run.queued)
        return run.name

    def resubmit(self, name, winner):
        job = self.runs[name].job
        self.dispatch(self.submit(get_name(job), job["kind"], is_elastic(job)), winner)

    def reject(self, name, check):
        self.update(name, lambda w: wl.reject_check(w, check=check))
        self.reconcile(name)

    def reactivate(self, name, winner):
        self.update(name, wl.reactivate_workload)
        self.dispatch(name, winner)

    def scale_up(self, name):
        run = self.runs[name]
        if is_elastic(run.job) and is_live(self.workloads[name]):
            successor = run.build_sibling(**{f"{KUEUE}/workload-slice-replacement-for": name})
            self.runs[get_name(successor)] = run
            self.put(MANAGER, wl.reserve_quota(successor))
            self.update(name, lambda w: wl.finish_workload(w, "WorkloadSliceReplaced"))

    # Kueue.

    def dispatch(self, name, winner):
        """Mirrors that survive from an earlier run are reused, with no write to them."""
        workload, run = self.workloads[name], self.runs[name]
        if (
            wl.is_condition_true(workload, "Finished")
            or is_rejected(workload)
            or winner not in {None, *self.registered}
        ):
            return
        if not holds_quota(workload):
            if not workload["spec"]["active"]:
                return
            self.update(name, lambda w: wl.reserve_quota(w, (wl.CHECK, "budget")))
        elif is_evicting(workload) and (self.release == "0.21" or workload["spec"]["active"]):
            return
        for worker in [winner] if winner else sorted(self.registered):
            if name not in self.objects[worker, "Workload"]:
                self.put((worker, "Workload"), with_new_uid(wl.build_mirror_workload(workload, "multikueue")))
        if winner and get_name(run.job) not in self.objects[winner, run.job["kind"]]:
            self._create_job(name, winner)

    def _create_job(self, name, worker):
        run, mirror = self.runs[name], self.objects[worker, "Workload"][name]
        kind, is_active = (
            run.job["kind"],
            mirror["spec"]["active"] and not wl.is_condition_true(mirror, "Finished"),
        )
        job = with_new_uid(jobs.build_mirror_job(run.originals[0], name, "multikueue", jobs.KINDS[kind]))
        self.put((worker, kind), job if is_active else mark_suspended(job))
        self.assigned_workers[run] = worker
        mirror = with_metadata(mirror, ownerReferences=[wl.build_owner_reference(run.job)])
        self.put((worker, "Workload"), wl.admit_workload(mirror) if is_active else mirror)
        if is_active and is_live(self.workloads[name]):
            self.active_runs.add(run)
            self.update(name, lambda w: wl.admit_workload(w, worker))

    def recreate_mirrors(self, name, winner):
        """After a reset, 0.19 replaces the mirrors with inactive ones for as long as the quota is held."""
        self.reject(name, wl.CHECK)
        self.clean_up(name, winner)
        self.dispatch(name, winner)

    def requeue(self, name, winner):
        """A complete eviction of a Workload, and its next admission."""
        self.free_quota(name)
        self.reactivate(name, winner)

    def free_quota(self, name):
        if holds_quota(self.workloads[name]) and not is_rejected(self.workloads[name]):
            self.update(name, wl.evict_workload)
            for stream, mirror in self.list_mirrors(name):
                if stream[0] in self.registered:
                    self.delete(stream, get_name(mirror))
            if not self.list_mirrors(name):
                self.active_runs.discard(self.runs[name])
                self.reconcile(name)

    def mark_out_of_sync(self, name):
        """The worker finishes the mirror Workload and suspends the job, and the manager evicts it."""
        mirrors = self.list_mirrors(name)
        if is_live(self.workloads[name]) and len(mirrors) == len({worker for (worker, _), _ in mirrors}) + 1:
            for stream, mirror in mirrors:
                is_workload = stream[1] == "Workload"
                self.put(
                    stream, wl.finish_workload(mirror, "OutOfSync") if is_workload else mark_suspended(mirror)
                )
            self.update(
                name, lambda w: wl.evict_workload(wl.set_check_state(w, wl.CHECK, "Retry"), "AdmissionCheck")
            )

    def reconcile(self, name):
        """The core controller's next step: reset a rejection, or else free an evicted Workload's quota."""
        workload, run = self.workloads[name], self.runs[name]
        if wl.is_condition_true(workload, "Finished"):
            return
        if is_rejected(workload) and self._can_deactivate(workload):
            self.update(name, self._reset)
        elif is_evicting(workload):
            if self._resets_job_status(name):
                self.active_runs.discard(run)
            if run not in self.active_runs:
                self.update(name, wl.release_quota)

    def _can_deactivate(self, workload):
        if wl.is_condition_true(workload, "Evicted"):
            return self.release == "0.21" and workload["spec"]["active"]
        return holds_quota(workload)

    def _reset(self, workload):
        """An Evicted condition that was already true keeps its time."""
        result = wl.reset_rejected_check(workload)
        for old in workload["status"]["conditions"]:
            if (old["type"], old["status"]) == ("Evicted", "True"):
                result["status"]["conditions"][-1]["lastTransitionTime"] = old["lastTransitionTime"]
        return result

    def _resets_job_status(self, name):
        job, mirrors = self.runs[name].job, self.list_mirrors(name)
        if self.release == "0.19":
            mirror_workloads = [mirror for (_, kind), mirror in mirrors if kind == "Workload"]
            is_synced = all(not mirror["spec"]["active"] for mirror in mirror_workloads)
            return is_synced and 0 < len(mirror_workloads) < len(mirrors)
        is_plain_job = job["kind"] == "Job" and not is_elastic(job)
        is_admitted = any(wl.is_condition_true(mirror, "Admitted") for _, mirror in mirrors)
        return is_plain_job and not is_admitted and len(self.registered) == len(WORKERS)

    def clean_up(self, name, worker):
        """MultiKueue's own clean-up, on one registered worker."""
        if worker in self.registered and name not in self.list_needed_names():
            for stream, mirror in self.list_mirrors(name):
                if stream[0] == worker:
                    self.delete(stream, get_name(mirror))
