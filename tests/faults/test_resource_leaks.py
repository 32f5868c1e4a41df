"""Tasks, timers, sockets, key files and metric series are released with their worker or their key."""

import asyncio
import gc
from collections import Counter
from functools import partial

from mkgc.cache.worker_informers import WorkerInformers
from mkgc.daemon import run_daemon
from mkgc.runtime.tasks import run_in_background
from mkgc.settings import Settings
from tests.faults.steps import assert_collects_new_job
from tests.support.waiting import wait_until


async def test_removed_worker_leaves_no_socket_no_file_and_no_series(fleet):
    proxy = await fleet.add_proxy("worker1")
    (temporary_directory := fleet.directory / "tmp").mkdir()
    stuck = await fleet.start("stuck")
    async with fleet.run_daemon(env={"TMPDIR": temporary_directory}) as daemon:
        await assert_collects_new_job(fleet, "train")
        proxy.respond(500, method="DELETE", times=1)
        hanging = proxy.hold(method="DELETE")
        await fleet.reject(stuck)
        await hanging.wait_for_hits()
        await fleet.unregister("worker1")
        await daemon.wait_for_records("worker_removed")
        await wait_until(lambda: proxy.open_connections, 0, timeout=5)
        await daemon.wait_for_records("failed", 2, error="the worker was removed")
        assert [
            sample for sample in await daemon.list_metric_samples() if "worker1" in sample.labels.values()
        ] == []
        assert list(temporary_directory.iterdir()) == []


def count_objects():
    """Count the tasks, the work queues' timers, and the instances of COUNTED_CLASSES."""
    gc.collect()
    classes = (type(obj) for obj in gc.get_objects())
    counts = Counter(c.__name__ for c in classes if c.__name__ in COUNTED_CLASSES and "mkgc" in c.__module__)
    timers = [
        t for t in asyncio.get_running_loop()._scheduled if not t.cancelled() and "WorkQueue" in repr(t)
    ]
    return counts + Counter(tasks=len(asyncio.all_tasks()), timers=len(timers))


COUNTED_CLASSES = {
    "CircuitBreaker",
    "Client",
    "ConnectionSupervisor",
    "Controller",
    "DeletionReconciler",
    "DeletionTracker",
    "Release",
    "Worker",
    "WorkerInformers",
    "WorkQueue",
}


async def test_removed_workers_and_keys_leave_no_task_timer_or_object(fleet, monkeypatch):
    monkeypatch.setattr(gc, "freeze", lambda: None)
    await fleet.unregister("worker2")
    audit_log = fleet.directory / "app/audit"
    settings = Settings(
        kubeconfig=fleet.kubeconfig, dry_run=False, grace=3600, listen="127.0.0.1:0", audit_log=audit_log
    )
    async with run_in_background(partial(run_daemon, settings)):
        await collect_on_worker1(fleet, "first")
        # The first job's timers last until the daemon observes the deletion of its Workload.
        # One timer remains, for the fixture's live job on the unregistered worker2.
        await wait_until(lambda: count_objects()["timers"], 1, step=0.3)
        baseline = count_objects()
        await fleet.register("worker2", fleet.get_cluster("worker2").build_kubeconfig())
        waiting, terminating = await fleet.start("waiting", "worker2"), await fleet.start("slow", "worker2")
        await fleet.worker2.patch(terminating.job, {"metadata": {"finalizers": ["example.com/slow"]}})
        await asyncio.gather(fleet.finish(waiting), fleet.reject(terminating))
        await asyncio.gather(*(collect_on_worker1(fleet, f"job-{n}") for n in range(10)))
        await wait_until(
            lambda: (
                (count_objects() - baseline).keys() >= {"DeletionReconciler", "WorkerInformers", "timers"}
            ),
            step=0.3,
        )
        await fleet.unregister("worker2")
        await fleet.delete(terminating)
        await wait_until(lambda: count_objects() - baseline, {}, step=0.3)


async def collect_on_worker1(fleet, name):
    job = await fleet.submit(name, workers=["worker1"])
    await fleet.reject(job)
    await fleet.wait_until_collected(job)
    # A rejected Workload that keeps its quota has a timer for --stuck-after.
    await fleet.delete(job)


async def test_unexpected_error_on_one_worker_stops_no_other(fleet, monkeypatch):
    discover = WorkerInformers.discover_informers

    async def discover_or_raise(informers, client):
        return await discover(informers, client) if informers.name == "worker1" else 1 / 0

    monkeypatch.setattr(WorkerInformers, "discover_informers", discover_or_raise)
    monkeypatch.setattr(gc, "freeze", lambda: None)
    audit_log = fleet.directory / "app/audit"
    settings = Settings(kubeconfig=fleet.kubeconfig, dry_run=False, listen="127.0.0.1:0", audit_log=audit_log)
    async with run_in_background(partial(run_daemon, settings)):
        await wait_until(lambda: any("unexpected error" in path.read_text() for path in audit_log.glob("*")))
        await assert_collects_new_job(fleet, "train")
