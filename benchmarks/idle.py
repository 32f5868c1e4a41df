"""The daemon's CPU and memory on the stand-in while nothing changes."""

import asyncio
from collections.abc import AsyncIterator, Sequence

from benchmarks.daemon import start_daemon
from benchmarks.objects import build_instances
from benchmarks.session import Program, Session
from benchmarks.stand_in import start_stand_in
from benchmarks.table import Row
from mkgc.kinds import JOB_KINDS
from mkgc.sandbox.jobs import KINDS, SandboxJobKind

BUILT_IN_INTEGRATIONS = [KINDS[kind] for _, kind in JOB_KINDS]
WARM_UP_SECONDS = 50
"""Discovery is cached from its fourth call."""
CHART_MEMORY_MEBIBYTES = 320


async def measure_idle_daemon(
    program: Program, worker_count: int, job_kinds: Sequence[SandboxJobKind], seconds: float
) -> Row:
    async with start_stand_in(worker_count, job_kinds) as stand_in:
        stand_in.add_jobs(build_instances(range(200), worker_count))
        async with start_daemon(
            program.command, stand_in.kubeconfig, "--no-dry-run", "--leader-elect", worker_count=worker_count
        ) as daemon:
            await asyncio.sleep(WARM_UP_SECONDS)
            cpu_before, stand_in.request_count = daemon.get_cpu_seconds(), 0
            await asyncio.sleep(seconds)
            percentage = 100 * (daemon.get_cpu_seconds() - cpu_before) / seconds
            peak, request_rate = daemon.get_peak_mebibytes(), stand_in.request_count / seconds
    return program.build_row(
        f"idle, {worker_count} workers with {len(job_kinds)} job kinds",
        f"{percentage:.2f} % of a core, {peak:.0f} MiB, {request_rate:.0f} requests a second",
        f"1.5 %, {CHART_MEMORY_MEBIBYTES} MiB",
        percentage < 1.5 and peak < CHART_MEMORY_MEBIBYTES,
    )


async def measure_idle(session: Session) -> AsyncIterator[Row]:
    """The daemons run concurrently. In 240 s, every watch is renewed at least once."""
    fleets = ((20, [KINDS[kind] for kind in ("Job", "Pod", "StatefulSet")]), (50, BUILT_IN_INTEGRATIONS))
    measurements = [
        measure_idle_daemon(program, worker_count, job_kinds, 60 if session.quick else 240)
        for worker_count, job_kinds in fleets
        for program in session.programs
    ]
    for row in await asyncio.gather(*measurements):
        yield row
