"""The store and the policy, with default settings, against a model of Kueue with stale, reordered watches."""

import sys

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from mkgc.model import Action, Reason
from mkgc.sandbox import workloads as wl
from tests.policy.deletion_model import RESULTS, DeletionModel
from tests.policy.in_memory_fleet import GRACE, STUCK_AFTER, InMemoryFleet
from tests.policy.kueue_model import (
    CLOCK_OFFSETS,
    MANAGER,
    STREAMS,
    KueueModel,
    get_workload_name,
    is_elastic,
    is_evicting,
)
from tests.policy.objects import (
    WORKERS,
    get_name,
    get_uid,
    holds_quota,
    is_live,
    is_rejected,
    reject_by_budget,
)

BACKUP_AGE = 6
"""A restore that loses less than the rollback guard's tolerance cannot be detected."""
STEPS = {
    "reject": lambda kueue, name, _: kueue.update(name, wl.reject_check),
    "reject and reset": lambda kueue, name, _: kueue.reject(name, wl.CHECK),
    "reject by another check": lambda kueue, name, _: kueue.update(name, reject_by_budget),
    "reset after another check": lambda kueue, name, _: kueue.reject(name, "budget"),
    "evict": lambda kueue, name, _: kueue.update(name, wl.evict_workload),
    "deactivate": lambda kueue, name, _: kueue.update(name, wl.deactivate_workload),
    "finish": lambda kueue, name, _: kueue.update(name, wl.finish_workload),
    "reconcile": lambda kueue, name, _: kueue.reconcile(name),
    "free the quota": lambda kueue, name, _: kueue.free_quota(name),
    "mark out of sync": lambda kueue, name, _: kueue.mark_out_of_sync(name),
    "dispatch": KueueModel.dispatch,
    "reactivate": KueueModel.reactivate,
    "requeue": KueueModel.requeue,
    "re-create mirrors": KueueModel.recreate_mirrors,
    "scale up": lambda kueue, name, _: kueue.scale_up(name),
    "clean up": KueueModel.clean_up,
    "delete": lambda kueue, name, _: kueue.delete(MANAGER, name),
    "resubmit": KueueModel.resubmit,
}
steps = st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 1), st.sampled_from([*WORKERS, None]))
streams, workers = st.sampled_from(STREAMS), st.sampled_from(WORKERS)


class CollectionMachine(RuleBasedStateMachine):
    # Kueue and its users.

    @initialize(release=st.sampled_from(["0.19", "0.21"]), is_elastic=st.booleans())
    def start_two_jobs(self, release, is_elastic):
        self.kueue = kueue = KueueModel(release)
        kueue.dispatch(kueue.submit("a", "Job", is_elastic), "worker1")
        kueue.dispatch(kueue.submit("b", "JobSet", False), "worker2")
        self.start_process()

    @rule(step=steps)
    def apply_step(self, step):
        step_name, index, worker = step
        if names := list(self.kueue.workloads):
            self.kueue.now += 1
            STEPS[step_name](self.kueue, names[index - 1], worker)

    @rule(step=steps, delay=st.sampled_from([0, GRACE]))
    def apply_observed_step(self, step, delay):
        self.apply_step(step)
        self.deliver_all_events()
        self.collect(delay, is_read_slow=False)

    @rule(step=steps)
    def apply_step_between_lists(self, step):
        self.apply_step(step)
        for stream in STREAMS:
            self.relist(stream)

    @rule(observed=steps, unobserved=steps, is_reverted=st.booleans(), is_read_slow=st.booleans())
    def collect_with_a_stale_watch(self, observed, unobserved, is_reverted, is_read_slow):
        """The manager's watch stops after one step, and the next step often reverts it."""
        self.apply_step(observed)
        self.deliver_all_events()
        self.apply_step(("reactivate", *observed[1:]) if is_reverted else unobserved)
        self.collect(GRACE, is_read_slow)

    # Loss of state.

    @rule(saved=steps, lost=st.lists(steps, max_size=2), is_readmitted=st.booleans())
    def restore_manager(self, saved, lost, is_readmitted):
        self.apply_step(saved)
        backup = self.kueue.back_up()
        self.kueue.now += BACKUP_AGE
        for step in [("requeue", *saved[1:])] * is_readmitted + lost:
            self.apply_observed_step(step, 0)
        self.finish_attempts("accepted")
        self.kueue.now += 1
        self.kueue.restore(backup)
        self.fleet.disconnect(None)
        self.relist(MANAGER)
        self.fleet.connect(None)
        self.observed_names -= self.kueue.workloads.keys()

    @rule()
    def recreate_workload_crd(self):
        self.finish_attempts("accepted")
        names = list(self.kueue.workloads)
        for name in names:
            self.kueue.delete(MANAGER, name)
        self.deliver_events(MANAGER, 1000)
        self.fleet.remove_workload_crd()
        self.observed_names.clear()
        self.kueue.dispatch(self.kueue.submit(f"job-{len(self.kueue.runs)}", "JobSet", False), "worker1")

    @rule(worker=workers, stays_watched=st.booleans())
    def unregister_worker(self, worker, stays_watched):
        self.finish_attempts("accepted")
        self.kueue.registered.discard(worker)
        self.fleet.unregister(worker, stays_watched=stays_watched)
        if not stays_watched:
            self.watched.discard(worker)

    @precondition(lambda self: len(self.kueue.registered) < len(WORKERS))
    @rule()
    def register_workers(self):
        for worker in sorted(set(WORKERS) - self.kueue.registered):
            self.kueue.registered.add(worker)
            self.watched.add(worker)
            self.fleet.register(worker)
            for stream in STREAMS:
                if stream[0] == worker:
                    self.relist(stream)
            self.fleet.connect(worker)

    @rule()
    def restart(self):
        self.deletions.stop()
        self.start_process()

    @rule(step=steps, results=st.lists(st.sampled_from(RESULTS), min_size=1, max_size=2))
    def restart_during_a_deletion(self, step, results):
        self.apply_step(step)
        self.deliver_all_events()
        for result in results:
            self.collect(GRACE, is_read_slow=True)
            self.finish_attempts(result)
        self.restart()

    def start_process(self):
        self.fleet = InMemoryFleet(clock_offsets=CLOCK_OFFSETS)
        self.deletions = DeletionModel(self.kueue, self.fleet)
        self.attempts, self.first_seen_times, self.observed_names = [], {}, set()
        self.watched = {None, *self.kueue.registered}
        for worker in set(WORKERS) - self.watched:
            self.fleet.unregister(worker, stays_watched=False)
        for stream in STREAMS:
            self.relist(stream)

    # mkgc's informers.

    @rule(stream=streams)
    def relist(self, stream):
        (worker, kind), wires = stream, list(self.kueue.objects[stream].values())
        self.kueue.events[stream].clear()
        if not worker:
            self.cached_workloads = dict(self.kueue.workloads)
            self.fleet.replace_workloads(*wires)
        elif worker in self.watched:
            self.first_seen_times = dict.fromkeys(map(get_uid, wires), self.kueue.now) | self.first_seen_times
            self.fleet.replace_mirrors(worker, kind, wires, self.kueue.now + 0.5)

    @rule(stream=streams, count=st.integers(1, 4))
    def deliver_events(self, stream, count):
        worker, events, now = stream[0], self.kueue.events[stream], self.kueue.now
        for _ in range(min(count, len(events)) if worker in self.watched else 0):
            event_type, wire = events.popleft()
            if event_type == "put" and worker:
                self.first_seen_times.setdefault(get_uid(wire), now)
                self.fleet.put_mirrors(wire, worker=worker)
            elif event_type == "put":
                self.cached_workloads[get_name(wire)] = wire
                self.fleet.put_workloads(wire, now=now)
            elif worker:
                self.fleet.delete_mirrors(wire, worker=worker)
            else:
                self.observed_names.add(get_name(wire))
                self.cached_workloads.pop(get_name(wire), None)
                self.fleet.delete_workloads(wire, now=now)

    def deliver_all_events(self):
        for stream in STREAMS:
            self.deliver_events(stream, 1000)
        self.evaluate()

    # mkgc's controllers.

    def evaluate(self):
        return self.fleet.evaluate_changed(self.kueue.now, list(self.kueue.workloads.values()))

    @rule(delay=st.sampled_from([0, 1, GRACE]), is_read_slow=st.booleans())
    def collect(self, delay, is_read_slow):
        """The response to a slow read is in flight while the fleet changes."""
        kueue = self.kueue
        kueue.now += delay
        for key, evaluation in list(self.evaluate().items()):
            if due_uids := {f.mirror.uid for f in evaluation.findings if f.verdict.action is Action.DELETE}:
                self.attempts.append((key, due_uids, dict(kueue.workloads), kueue.list_needed_names()))
        if not is_read_slow:
            self.finish_attempts("accepted")

    @precondition(lambda self: self.attempts)
    @rule(result=st.sampled_from(RESULTS))
    def finish_attempts(self, result):
        attempts, self.attempts, now = self.attempts, [], self.kueue.now
        for key, due_uids, live_workloads, needed_names in attempts:
            findings = [
                finding
                for worker in sorted(self.watched - {None})
                for finding in self.fleet.confirm_findings(key, worker, live_workloads.values(), now)
                if finding.verdict.action is Action.DELETE and finding.mirror.uid in due_uids
            ]
            for finding in findings:
                self.check_deletion(finding, live_workloads, needed_names)
            for finding in findings:
                if not self.deletions.delete(key, finding, result):
                    break

    @rule()
    def release_quota(self):
        """The controller's live reads bring it up to date on every cluster that it watches."""
        self.deliver_all_events()
        kueue = self.kueue
        for quota in [quota for e in self.evaluate().values() for quota in e.stranded_quotas]:
            name = quota.workload.name
            if not quota.obstacle and quota.release_at <= kueue.now and kueue.runs[name] in kueue.active_runs:
                # A copy from an earlier dispatch cannot be known on a worker that is not watched.
                known_workers = {*self.watched, kueue.assigned_workers[kueue.runs[name]]}
                jobs = [
                    job
                    for (worker, kind), job in kueue.list_mirrors(name)
                    if kind != "Workload" and worker in known_workers
                ]
                assert all(job["spec"]["suspend"] for job in jobs), "the quota of a running job was released"
                kueue.active_runs.remove(kueue.runs[name])

    # The invariants.

    def check_deletion(self, finding, live_workloads, needed_names):
        kueue, mirror = self.kueue, finding.mirror
        name, stream = mirror.workload_name, (mirror.worker, mirror.resource.kind)
        owner, wire = live_workloads.get(name), kueue.objects[stream].get(mirror.name)
        if not (wire and get_uid(wire) == mirror.uid):
            return
        job = kueue.objects[mirror.worker, kueue.runs[name].job["kind"]].get(get_name(kueue.runs[name].job))
        # A live slice keeps the job, but not another slice's mirror Workload that the job does not name.
        is_unused = mirror.is_workload and not is_live(owner) and not (job and get_workload_name(job) == name)
        # The worker can abandon the mirror of an evicted Workload while the read is in flight.
        is_unused = is_unused or (owner and is_evicting(owner) and kueue.is_deadlocked(name))
        assert name not in needed_names or is_unused, "it was live at its live read"
        if finding.verdict.reason is not Reason.REJECTED:
            assert kueue.now - self.first_seen_times[mirror.uid] >= GRACE, "the grace period was skipped"
            assert mirror.worker in kueue.registered, "only a rejection applies to an unregistered worker"
        if not mirror.active and owner and holds_quota(owner) and not wl.is_condition_true(wire, "Finished"):
            assert is_rejected(owner, wl.CHECK), "Kueue would re-create this mirror"
        # The resourceVersion precondition protects a mirror that was admitted after the last watch event.
        if kueue.is_running(stream, wire) and not kueue.events[mirror.worker, "Workload"]:
            assert self.has_evidence(wire, self.cached_workloads | live_workloads), (
                "a running job was deleted on absence alone"
            )

    def has_evidence(self, mirror, workloads):
        """Whether mkgc observed a deletion, or the manager has a status that no restore has outdated."""
        kueue = self.kueue
        names = kueue.list_names_of_job(get_workload_name(mirror))
        lost_at = kueue.lost_uids.get(get_uid(mirror), -1)
        return not names.isdisjoint(self.observed_names) or any(
            "status" in workloads[name] and kueue.transition_times[name] >= lost_at
            for name in names & workloads.keys()
        )

    @invariant()
    def check_that_every_change_is_notified(self):
        def index_verdicts(evaluations):
            findings = (finding for evaluation in evaluations for finding in evaluation.findings)
            return {f.mirror.uid: f.verdict for f in findings if f.verdict.action is not Action.KEEP}

        incremental = index_verdicts(self.evaluate().values())
        assert index_verdicts(self.fleet.evaluate_without_cache(self.kueue.now)) == incremental

    @invariant()
    def check_that_skipped_keys_have_nothing_to_report(self):
        for evaluation in self.fleet.evaluate_steady_keys(self.kueue.now):
            assert {(f.verdict.action, f.verdict.due_at) for f in evaluation.findings} <= {
                (Action.KEEP, None)
            }
            assert (*evaluation.stranded_quotas, *evaluation.anomalies, evaluation.expires_at) == (None,)

    def check_that_no_leak_is_silent(self):
        kueue, evaluations = self.kueue, self.evaluate().values()
        held = [finding for e in evaluations for finding in e.findings if finding.verdict.guard]
        guards = {finding.mirror.uid: finding.verdict.guard for finding in held}
        # A hold is recorded when it becomes due.
        reported_names = {
            *(f.workload_name for f in held if f.verdict.due_at is not None),
            *(a.workload.name for e in evaluations for a in e.anomalies if a.workload),
            *(q.workload.name for e in evaluations for q in e.stranded_quotas if q.obstacle),
        }
        for name, workload in kueue.workloads.items():
            assert not is_evicting(workload) or name in reported_names, "quota leaked silently"
        # An elastic job is also kept for a newer job of its name, to which Kueue hands it.
        live_jobs = {
            get_name(kueue.runs[n].job) for n, w in kueue.workloads.items() if is_elastic(w) and is_live(w)
        }
        for (worker, _), mirror in kueue.list_mirrors():
            name, guard = get_workload_name(mirror), guards.get(get_uid(mirror))
            is_needed = name in kueue.list_needed_names() or get_name(kueue.runs[name].job) in live_jobs
            if worker in self.watched and not is_needed:
                assert not reported_names.isdisjoint(kueue.list_names_of_job(name)), (
                    "a mirror leaked silently"
                )
                assert guard != "rollback" or kueue.lost_uids, "rollback holds a mirror with no restore"
                assert guard != "breaker" or kueue.list_names_of_job(name) - self.observed_names, (
                    "the breaker holds an observed orphan"
                )

    def run_to_completion(self):
        """A mirror gets a second grace period if its shared job is deleted first."""
        for delay in (0, GRACE, GRACE, GRACE, STUCK_AFTER, STUCK_AFTER):
            self.deliver_all_events()
            self.collect(delay, is_read_slow=False)
            self.release_quota()
            for name in list(self.kueue.workloads):
                self.kueue.reconcile(name)
        self.deliver_all_events()

    def teardown(self):
        # A failure here would hide the one that ended the run.
        if sys.exception() or not hasattr(self, "kueue"):
            return
        kueue = self.kueue
        self.finish_attempts("accepted")
        self.run_to_completion()
        self.check_that_no_leak_is_silent()

        self.register_workers()
        for name in list(kueue.workloads):
            kueue.delete(MANAGER, name)
        self.run_to_completion()
        self.check_that_no_leak_is_silent()
        for stream, mirror in kueue.list_mirrors():
            kueue.delete(stream, get_name(mirror))
        self.deliver_all_events()
        assert self.fleet.find_retained_state() == {}
        self.deletions.stop()


TestCollection = CollectionMachine.TestCase
TestCollection.settings = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=300,
    stateful_step_count=15,
    suppress_health_check=list(HealthCheck),
)
