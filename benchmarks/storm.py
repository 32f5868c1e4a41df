"""Running jobs rejected or deactivated all at once, beside a real Kueue, with mkgc's default settings."""

import asyncio
import json
import math
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from statistics import mean
from typing import NamedTuple

import aiohttp

from benchmarks.daemon import start_daemon
from benchmarks.session import Program, Session
from benchmarks.table import Row
from mkgc.sandbox.client import Object, SandboxClient
from mkgc.sandbox.fake_kueue import FakeKueue, open_fake_kueue
from mkgc.sandbox.servers import Sandbox
from mkgc.sandbox.workloads import is_condition_true
from tests.real_kueue.driver import set_check
from tests.real_kueue.job_types import JOB_TYPES
from tests.real_kueue.kueue import add_queues, install
from tests.real_kueue.operators import OperatorRelease
from tests.support.waiting import wait_until

type Trigger = Callable[[FakeKueue, Object], Awaitable[object]]

TIMEOUT = 300
SETTLE_SECONDS = 3
"""An outcome counts once it has lasted this long, because Kueue can re-create a mirror."""
LEAK_SECONDS = 30
"""What remains after this long without any change has leaked, and its outcome takes an infinite time."""
PODS, MIRRORS, QUOTA = OUTCOMES = ("pods stopped", "mirrors deleted", "quota released")


class StormResult(NamedTuple):
    seconds: dict[str, float]
    """By outcome, from the first trigger."""
    mean_delay: float
    """From a job's trigger to the deletion of its pod."""


class LeftoverTracker:
    """Tracks the remaining pods, mirrors and reservations by watches, which add little load."""

    def __init__(self, namespace: str) -> None:
        self.remaining: dict[str, set[str]] = {outcome: set() for outcome in OUTCOMES}
        self.change_times: dict[str, dict[str, float]] = {outcome: {} for outcome in OUTCOMES}
        self._namespace = namespace

    async def watch_kind(self, client: SandboxClient, kind: str, outcome: str) -> None:
        path, query = client.path(kind, "", self._namespace), {"watch": "true", "timeoutSeconds": "3600"}
        # The API server closes a watch that falls behind, so it is resumed.
        while True:
            async with client.session.get(path, params=query, timeout=aiohttp.ClientTimeout()) as response:
                async for line in response.content:
                    event = json.loads(line)
                    assert event["type"] != "ERROR", f"the watch of {kind} on {client.name} failed: {event}"
                    query["resourceVersion"] = event["object"]["metadata"]["resourceVersion"]
                    self._handle_event(event, outcome)

    def _handle_event(self, event: Object, outcome: str) -> None:
        obj, remaining = event["object"], self.remaining[outcome]
        remains = event["type"] != "DELETED" and (outcome != QUOTA or is_condition_true(obj, "QuotaReserved"))
        if remains != ((uid := obj["metadata"]["uid"]) in remaining):
            remaining ^= {uid}
            self.change_times[outcome][uid] = time.monotonic()

    def get_last_change_time(self, outcome: str) -> float:
        return max(self.change_times[outcome].values(), default=0)

    def is_quiet(self, seconds: float = SETTLE_SECONDS) -> bool:
        return time.monotonic() > max(map(self.get_last_change_time, OUTCOMES)) + seconds

    def is_finished(self) -> bool:
        return self.is_quiet(LEAK_SECONDS if any(self.remaining.values()) else SETTLE_SECONDS)


async def run_storm(
    fleet: FakeKueue, namespace: str, kind: str, job_count: int, trigger: Trigger
) -> StormResult:
    """Start `job_count` jobs in a new namespace, apply `trigger` to each Workload, and time the cleanup."""
    manager, tracker, trigger_times = fleet.manager, LeftoverTracker(namespace), []
    job_type = next(job_type for job_type in JOB_TYPES if job_type.name == kind)
    await add_queues(fleet, namespace)
    watches = [tracker.watch_kind(manager, "Workload", QUOTA)]
    for worker in fleet.workers.values():
        watches += [tracker.watch_kind(worker, mirror_kind, MIRRORS) for mirror_kind in ("Workload", kind)]
        watches.append(tracker.watch_kind(worker, "Pod", PODS))

    async def count_running_jobs() -> int:
        statuses = [job.get("status", {}) for job in await manager.list_objects(kind, namespace)]
        return sum(bool((s.get("replicatedJobsStatus") or [s])[0].get("active")) for s in statuses)

    async def apply_trigger(workload: Object) -> None:
        await trigger(fleet, workload)
        trigger_times.append(time.monotonic())

    async with asyncio.TaskGroup() as group:
        tasks = list(map(group.create_task, watches))
        for index in range(job_count):
            await manager.create(*job_type.build(f"job-{index}", namespace))
        await wait_until(lambda: len(tracker.remaining[PODS]), job_count, timeout=TIMEOUT)
        await wait_until(count_running_jobs, job_count, timeout=TIMEOUT, step=2)
        await wait_until(tracker.is_quiet)
        workloads = await manager.list_objects("Workload", namespace)
        started_at = time.monotonic()
        await asyncio.gather(*map(apply_trigger, workloads))
        await wait_until(tracker.is_finished, timeout=TIMEOUT)
        for task in tasks:
            task.cancel()
    seconds = {outcome: tracker.get_last_change_time(outcome) - started_at for outcome in OUTCOMES}
    for outcome, uids in tracker.remaining.items():
        if uids:
            print(
                f"{namespace}: {outcome} after {seconds[outcome]:.1f} s, except {len(uids)}", file=sys.stderr
            )
            seconds[outcome] = math.inf
    return StormResult(seconds, mean(tracker.change_times[PODS].values()) - mean(trigger_times))


async def deactivate_workload(fleet: FakeKueue, workload: Object) -> None:
    await fleet.manager.patch(workload, {"spec": {"active": False}})


@asynccontextmanager
async def start_kueue_fleet(
    session: Session, releases: Sequence[OperatorRelease]
) -> AsyncIterator[FakeKueue]:
    with Sandbox(api_audit_log=False) as sandbox:
        await install(sandbox, session.kueue_binary, session.kueue_config, releases)
        async with open_fake_kueue(sandbox) as fleet:
            yield fleet


async def compare_with_kueue(
    session: Session, kind: str, trigger: Trigger, releases: Sequence[OperatorRelease] = ()
) -> AsyncIterator[tuple[Program, int, StormResult, StormResult]]:
    """Yield each program, the job count, its result for `kind`, and that for batch Jobs with Kueue alone."""
    job_count = 50 if session.quick else 200
    async with start_kueue_fleet(session, releases) as fleet:
        reference = await run_storm(fleet, "kueue-alone", "Job", job_count, trigger)
        kubeconfig = fleet.sandbox.write("kubeconfig", fleet.sandbox.build_kubeconfig())
        for index, program in enumerate(session.programs):
            async with start_daemon(program.command, kubeconfig, "--no-dry-run", worker_count=2):
                actual = await run_storm(fleet, f"program-{index}", kind, job_count, trigger)
            yield program, job_count, actual, reference


async def measure_rejected_jobs(session: Session) -> AsyncIterator[Row]:
    reject_workload = partial(set_check, state="Rejected")
    async for program, job_count, actual, reference in compare_with_kueue(session, "Job", reject_workload):
        pairs = {outcome: (actual.seconds[outcome], reference.seconds[outcome]) for outcome in OUTCOMES}
        pairs["mean delay"] = (actual.mean_delay, reference.mean_delay)
        for name, (seconds, alone) in pairs.items():
            result = f"{alone / seconds:.1f} times sooner: {seconds:.1f} s; Kueue alone {alone:.1f} s"
            yield program.build_row(f"{job_count} Jobs rejected: {name}", result)


async def measure_deactivated_jobsets(session: Session) -> AsyncIterator[Row]:
    """Kueue alone never releases a deactivated JobSet's quota, so the reference is batch Jobs."""
    release = OperatorRelease("jobset", session.jobset_config, session.jobset_binary, dashboard_url="")
    results = compare_with_kueue(session, "JobSet", deactivate_workload, [release])
    async for program, job_count, actual, reference in results:
        for outcome in OUTCOMES:
            seconds, alone = actual.seconds[outcome], reference.seconds[outcome]
            yield program.build_row(
                f"{job_count} JobSets deactivated: {outcome}",
                f"{seconds / alone:.2f} times: {seconds:.1f} s; batch Jobs with Kueue alone {alone:.1f} s",
                *(("1.25 times", seconds <= 1.25 * alone) if outcome == QUOTA else ()),
            )
