"""Rejections beside the bare loop, from the first stored rejection until the last Job is deleted."""

import asyncio
import os
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from itertools import batched
from statistics import median, quantiles
from typing import NamedTuple

from benchmarks.bare_loop import open_bare_loop
from benchmarks.daemon import get_server_cpu_seconds, start_daemon
from benchmarks.fleet import Fleet
from benchmarks.objects import JOB, Instance, build_instances
from benchmarks.session import Program, Session
from benchmarks.stand_in import start_stand_in
from benchmarks.table import Row
from mkgc.sandbox import workloads
from mkgc.sandbox.client import MERGE_PATCH
from tests.support.waiting import wait_until

type RejectionCallback = Callable[[Instance], None]

BURST_FLAGS = ("--no-dry-run", "--qps=0")
CONCURRENCIES = (64, 32, 16, 8)
PROGRESS_TIMEOUT = 15
"""A run fails if no Job is deleted for this many seconds, as when a guard holds the mirrors."""
RUN_COUNTS, QUICK_RUN_COUNTS = {500: 3, 5000: 1}, {500: 2}
"""By the number of rejections."""
MAX_RATIO = 1.25


class BurstResult(NamedTuple):
    seconds: float
    server_cpu_seconds: float


async def time_burst(
    fleet: Fleet, instances: Sequence[Instance], on_rejected: RejectionCallback = lambda _: None
) -> BurstResult:
    """Reject all `instances` through etcd, and wait until their Jobs are deleted."""
    stored_times: list[float] = []

    def handle_stored(instance: Instance) -> None:
        stored_times.append(time.perf_counter())
        on_rejected(instance)

    # Otherwise mkgc's first fsync would wait for the setup's writes.
    os.sync()
    async with fleet.watch_deletions("Job") as deletions:
        cpu_before = get_server_cpu_seconds()
        await fleet.put_individually(fleet.manager, JOB.rejected, instances, handle_stored)
        for _ in instances:
            await asyncio.wait_for(deletions.get(), PROGRESS_TIMEOUT)
        result = BurstResult(time.perf_counter() - stored_times[0], get_server_cpu_seconds() - cpu_before)
    assert await fleet.count_mirrors("Workload", "Job") == 0
    return result


async def time_bare_burst(fleet: Fleet, instances: Sequence[Instance], concurrency: int) -> BurstResult:
    await fleet.add_jobs(JOB, instances)
    async with open_bare_loop(fleet) as bare_loop, bare_loop.run_deletions(concurrency) as queue_deletion:
        return await time_burst(fleet, instances, queue_deletion)


async def find_fastest_concurrency(fleet: Fleet, job_count: int) -> int:
    instances = build_instances(range(job_count), len(fleet.workers))
    # The first run only warms up the API servers.
    await time_bare_burst(fleet, instances, CONCURRENCIES[0])
    return min([(await time_bare_burst(fleet, instances, n), n) for n in CONCURRENCIES])[1]


async def measure_daemon_burst(
    program: Program, fleet: Fleet, instances: Sequence[Instance]
) -> tuple[float, ...]:
    """Return the fields of BurstResult, then the daemon's CPU seconds and peak MiB."""
    await fleet.add_jobs(JOB, instances)
    async with start_daemon(
        program.command, fleet.kubeconfig, *BURST_FLAGS, worker_count=len(fleet.workers)
    ) as daemon:
        cpu_before = daemon.get_cpu_seconds()
        burst = await time_burst(fleet, instances)
        result = *burst, daemon.get_cpu_seconds() - cpu_before, daemon.get_peak_mebibytes()
        await wait_until(lambda: daemon.count_records("deleted"), 2 * len(instances))
    return result


async def measure_bursts(worker_count: int, session: Session) -> AsyncIterator[Row]:
    fleet = await session.get_empty_fleet(worker_count)
    run_counts = QUICK_RUN_COUNTS if session.quick else RUN_COUNTS
    concurrency = await find_fastest_concurrency(fleet, 100 if session.quick else 500)
    for job_count, run_count in run_counts.items():
        instances = build_instances(range(job_count), worker_count)
        bare_runs, runs = [], defaultdict(list)
        for _ in range(run_count):
            bare_runs.append(await time_bare_burst(fleet, instances, concurrency))
            for program in session.programs:
                runs[program].append(await measure_daemon_burst(program, fleet, instances))
        bare = BurstResult(*map(median, zip(*bare_runs, strict=True)))
        for program in session.programs:
            seconds, server_cpu_seconds, cpu_seconds, mebibytes = map(
                median, zip(*runs[program], strict=True)
            )
            ratio = seconds / bare.seconds
            yield program.build_row(
                f"{job_count:,} rejections, {worker_count} workers",
                f"{ratio:.2f} times: {seconds:.2f} s ({cpu_seconds:.2f} s of CPU, {mebibytes:.0f} MiB); "
                f"bare loop {bare.seconds:.2f} s at concurrency {concurrency}; "
                f"servers' CPU {server_cpu_seconds:.1f} s and {bare.server_cpu_seconds:.1f} s",
                f"{MAX_RATIO} times",
                ratio <= MAX_RATIO,
            )


async def measure_cpu_per_rejection(session: Session) -> AsyncIterator[Row]:
    """On the stand-in, so that the API servers' load does not affect the result."""
    worker_count, job_count = 10, 2000 if session.quick else 5000
    instances, runs = build_instances(range(job_count), worker_count), defaultdict(list)
    for program in session.programs * 3:
        async with start_stand_in(worker_count) as stand_in:
            stand_in.add_jobs(instances)
            async with start_daemon(
                program.command, stand_in.kubeconfig, *BURST_FLAGS, worker_count=worker_count
            ) as daemon:
                cpu_before = daemon.get_cpu_seconds()
                for deleted in [await stand_in.reject_job(instance) for instance in instances]:
                    await asyncio.wait_for(deleted.wait(), PROGRESS_TIMEOUT)
                runs[program].append((daemon.get_cpu_seconds() - cpu_before, daemon.get_peak_mebibytes()))
    for program in session.programs:
        cpu_seconds, mebibytes = min(runs[program])
        result = f"{1000 * cpu_seconds / job_count:.2f} ms of CPU each, {mebibytes:.0f} MiB"
        yield program.build_row(f"{job_count:,} rejections, {worker_count} stand-in workers", result)


async def time_single_rejections(
    fleet: Fleet, instances: Sequence[Instance], on_rejected: RejectionCallback = lambda _: None
) -> list[float]:
    """Reject each through the API, and return the seconds from that response until its Job is deleted."""
    manager, durations = fleet.manager, []
    patch = {"status": {"admissionChecks": workloads.reject_check(JOB.workload)["status"]["admissionChecks"]}}
    os.sync()
    async with fleet.watch_deletions("Job") as deletions:
        for instance in instances:
            await asyncio.sleep(0.01)
            path = manager.path("Workload", instance.get_name(JOB.workload), instance.namespace)
            await manager.request("PATCH", f"{path}/status", patch, content_type=MERGE_PATCH)
            started_at = time.perf_counter()
            on_rejected(instance)
            await asyncio.wait_for(deletions.get(), PROGRESS_TIMEOUT)
            durations.append(time.perf_counter() - started_at)
    return durations


async def measure_latency(session: Session) -> AsyncIterator[Row]:
    fleet = await session.get_empty_fleet()
    round_count, round_size = (2, 50) if session.quick else (4, 125)
    instances = build_instances(range((len(session.programs) + 1) * round_count * round_size))
    batches = batched(instances, round_size, strict=True)
    await fleet.add_jobs(JOB, instances)
    bare_durations, durations = [], defaultdict(list)
    for _ in range(round_count):
        async with open_bare_loop(fleet) as bare_loop, bare_loop.run_deletions(1) as queue_deletion:
            bare_durations += await time_single_rejections(fleet, next(batches), queue_deletion)
        for program in session.programs:
            async with start_daemon(program.command, fleet.kubeconfig, "--no-dry-run", worker_count=2):
                durations[program] += await time_single_rejections(fleet, next(batches))
    for name, percentile in (("median", 50), ("p99", 99)):
        for program in session.programs:
            actual, reference = (
                1000 * quantiles(values, n=100, method="inclusive")[percentile - 1]
                for values in (durations[program], bare_durations)
            )
            yield program.build_row(
                f"one rejection, {name} of {len(bare_durations):,}",
                f"{actual / reference:.2f} times: {actual:.1f} ms; bare loop {reference:.1f} ms",
                "2 times",
                actual <= 2 * reference,
            )
