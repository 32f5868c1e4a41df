"""`plan`, `explain`, `apply` and `doctor` on real API servers, each from process start to exit."""

import asyncio
import tempfile
import time
from collections.abc import AsyncIterator

from benchmarks.audit import Measurement, measure_alternately
from benchmarks.bare_loop import open_bare_loop
from benchmarks.fleet import Fleet
from benchmarks.objects import JOB, build_instances
from benchmarks.rejections import MAX_RATIO, find_fastest_concurrency
from benchmarks.session import CURRENT, Program, Session
from benchmarks.table import Row

MAX_DOCTOR_RATIO = 1.5


async def measure_mkgc(program: Program, fleet: Fleet, *arguments: str, run_count: int = 1) -> Measurement:
    """Return the fastest of `run_count` runs."""
    command = [*program.command, *arguments, "--kubeconfig", str(fleet.kubeconfig)]
    return (await asyncio.to_thread(measure_alternately, [command], run_count))[0]


async def time_bare_list(fleet: Fleet) -> float:
    started_at = time.perf_counter()
    async with open_bare_loop(fleet) as bare_loop:
        await bare_loop.list_fleet()
    return time.perf_counter() - started_at


async def measure_plan(session: Session) -> AsyncIterator[Row]:
    """One job in a hundred is rejected."""
    fleet, job_count = await session.get_empty_fleet(), 2000 if session.quick else 10_000
    instances = build_instances(range(job_count))
    name = f"{instances[1].namespace}/{instances[1].get_name(JOB.workload)}"
    explain_runs = {program: [] for program in session.programs}
    for part in (instances[: job_count // 10], instances[job_count // 10 :]):
        await fleet.add_jobs(JOB, part)
        await fleet.put_in_batches(fleet.manager, JOB.rejected, part[::100])
        for program, runs in explain_runs.items():
            runs.append((await measure_mkgc(program, fleet, "explain", name, run_count=3)).seconds)
    for program, (small, large) in explain_runs.items():
        yield program.build_row(
            f"explain, {job_count:,} Workloads",
            f"{large / small:.2f} times: {large:.2f} s; among a tenth of them {small:.2f} s",
            "1.1 times",
            large <= 1.1 * small,
        )

    bare_runs, plan_runs = [], {program: [] for program in session.programs}
    for _ in range(2):
        bare_runs.append(await time_bare_list(fleet))
        for program, runs in plan_runs.items():
            runs.append(await measure_mkgc(program, fleet, "plan"))
    for program, runs in plan_runs.items():
        assert b"rejected" in runs[0].output, runs[0].output[:2000]
        ratio = min(runs).seconds / min(bare_runs)
        yield program.build_row(
            f"plan, {job_count:,} Workloads",
            f"{ratio:.2f} times: {min(runs)}; bare loop {min(bare_runs):.2f} s",
            f"{MAX_RATIO} times",
            ratio <= MAX_RATIO,
        )


async def measure_apply(session: Session) -> AsyncIterator[Row]:
    """Every job is rejected. The bare loop writes no Events, so they are disabled."""
    fleet, job_count = await session.get_empty_fleet(), 1000 if session.quick else 5000
    instances = build_instances(range(job_count))
    concurrency = await find_fastest_concurrency(fleet, 100)

    async def add_rejected_jobs() -> None:
        await fleet.add_jobs(JOB, instances)
        await fleet.put_in_batches(fleet.manager, JOB.rejected, instances)
        await fleet.wait_for_caches()

    await add_rejected_jobs()
    with tempfile.TemporaryDirectory() as directory:
        flags = ("--yes", "--qps=0", "--no-events", "--timeout=10m", f"--audit-log={directory}")
        actual = await measure_mkgc(CURRENT, fleet, "apply", *flags)
    assert await fleet.count_mirrors("Workload", "Job") == 0

    await add_rejected_jobs()
    started_at = time.perf_counter()
    async with open_bare_loop(fleet) as bare_loop, bare_loop.run_deletions(concurrency) as queue_deletion:
        await bare_loop.list_fleet()
        for instance in instances:
            queue_deletion(instance)
    bare_seconds = time.perf_counter() - started_at
    ratio = actual.seconds / bare_seconds
    result = f"{ratio:.2f} times: {actual}; bare loop {bare_seconds:.2f} s at concurrency {concurrency}"
    yield Row(f"apply, {job_count:,} jobs", result, f"{MAX_RATIO} times", ratio <= MAX_RATIO)


async def measure_doctor(session: Session) -> AsyncIterator[Row]:
    """It has API servers of its own: deleting many objects slows them down, and etcd times out on 33,000."""
    await session.stop_fleet()
    fleet, job_count = await session.get_empty_fleet(), 3000 if session.quick else 33_000
    empty = await measure_mkgc(CURRENT, fleet, "doctor", run_count=7)
    await fleet.add_jobs(JOB, build_instances(range(job_count)))
    populated = await measure_mkgc(CURRENT, fleet, "doctor", run_count=7)
    await session.stop_fleet()
    ratio = populated.seconds / empty.seconds
    result = f"{ratio:.2f} times: {populated}; on an empty fleet {empty.seconds:.2f} s"
    yield Row(
        f"doctor, {job_count:,} Workloads", result, f"{MAX_DOCTOR_RATIO} times", ratio <= MAX_DOCTOR_RATIO
    )
