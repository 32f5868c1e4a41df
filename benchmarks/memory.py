"""The daemon's peak memory and responsiveness on the stand-in, through its first list and two relists."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from itertools import pairwise

from benchmarks.daemon import SYNC_TIMEOUT, DaemonProcess, start_daemon
from benchmarks.idle import BUILT_IN_INTEGRATIONS
from benchmarks.objects import Instance, build_instances
from benchmarks.session import CURRENT, Session
from benchmarks.stand_in import MANAGER, StandIn, start_stand_in
from benchmarks.table import Row
from mkgc.kube.leader_election import RENEW_DEADLINE
from tests.support.waiting import wait_until

FLAGS = ("--no-dry-run", "--leader-elect")
REJECTION_INTERVAL = 0.25


async def force_relist(stand_in: StandIn, daemon: DaemonProcess, clusters: list[str]) -> None:
    """Change every object on `clusters`, expire their watches, and wait until the daemon has relisted."""
    watch_keys = set(stand_in.watches)
    stand_in.revisions.update(clusters)
    stand_in.expire_watches(clusters)
    await wait_until(lambda: watch_keys <= stand_in.watches.keys(), timeout=SYNC_TIMEOUT)
    await daemon.wait_for_cache_sync(len(stand_in.worker_names))


async def measure_small_fleet(session: Session) -> AsyncIterator[Row]:
    """With fewer objects, the connections' buffers would dominate, so --quick has no effect."""
    worker_count, job_count = 20, 33_334
    for program in session.programs:
        async with start_stand_in(worker_count) as stand_in:
            async with start_daemon(
                program.command, stand_in.kubeconfig, worker_count=worker_count
            ) as daemon:
                empty_peak = daemon.get_peak_mebibytes()
            stand_in.add_jobs(build_instances(range(job_count), worker_count))
            async with start_daemon(
                program.command, stand_in.kubeconfig, worker_count=worker_count
            ) as daemon:
                description = f"{3 * job_count:,} objects, listed in {daemon.get_cpu_seconds():.1f} s of CPU"
                peaks = {description: daemon.get_peak_mebibytes()}
                for description, clusters in (
                    ("a relist of the manager, every object changed", [MANAGER]),
                    ("a relist of all clusters, every object changed", [MANAGER, *stand_in.worker_names]),
                ):
                    await force_relist(stand_in, daemon, clusters)
                    peaks[description] = daemon.get_peak_mebibytes()
                assert not await daemon.sum_metric("mkgc_garbage")
        yield program.build_row(f"no objects, {worker_count} workers", f"{empty_peak:.0f} MiB")
        for description, peak in peaks.items():
            result = f"{peak:.0f} MiB, {(peak - empty_peak) * 2**10 / (3 * job_count):.2f} KiB per object"
            yield program.build_row(description, result, "256 MiB", peak <= 256)


async def time_rejections_until(
    stand_in: StandIn, instances: Iterator[Instance], task: asyncio.Task[None]
) -> list[float]:
    """Reject one job after another until `task` is done, and return the seconds that each took."""
    durations = []
    while not task.done():
        started_at = time.perf_counter()
        deleted = await stand_in.reject_job(next(instances))
        await asyncio.wait_for(deleted.wait(), SYNC_TIMEOUT)
        durations.append(time.perf_counter() - started_at)
        await asyncio.wait([task], timeout=REJECTION_INTERVAL)
    await task
    return sorted(durations)


def build_latency_row(description: str, durations: list[float]) -> Row:
    result = f"median {durations[len(durations) // 2]:.3f} s, maximum {durations[-1]:.3f} s"
    return Row(f"{len(durations)} rejections {description}", result, "1 s", durations[-1] < 1)


async def measure_large_fleet(session: Session) -> AsyncIterator[Row]:
    worker_count, job_count = 50, 66_667 if session.quick else 333_334
    instances = build_instances(range(job_count), worker_count)
    remaining = iter(instances)
    async with start_stand_in(worker_count, BUILT_IN_INTEGRATIONS) as stand_in:
        stand_in.add_jobs(instances)
        async with start_daemon(CURRENT.command, stand_in.kubeconfig, *FLAGS, worker_count=None) as daemon:
            usage_before = (time.monotonic(), 0.0)

            def build_usage_row(description: str) -> Row:
                nonlocal usage_before
                usage, peak = (time.monotonic(), daemon.get_cpu_seconds()), daemon.get_peak_mebibytes()
                seconds, cpu_seconds = (
                    after - before for before, after in zip(usage_before, usage, strict=True)
                )
                usage_before = usage
                result = f"{peak:,.0f} MiB; {seconds:.0f} s, {cpu_seconds:.0f} s of CPU"
                return Row(description, result, "1,280 MiB", peak <= 1280)

            await daemon.wait_for_cache_sync(worker_count)
            yield build_usage_row(f"{3 * job_count:,} objects on {worker_count} workers, first list")
            durations = await time_rejections_until(
                stand_in, remaining, asyncio.create_task(asyncio.sleep(5))
            )
            yield build_latency_row("among them", durations)

            # A rejection is not visible while the manager itself is relisted, so only the workers are.
            relist = asyncio.create_task(force_relist(stand_in, daemon, stand_in.worker_names))
            durations = await time_rejections_until(stand_in, remaining, relist)
            yield build_usage_row("a relist of all workers, every object changed")
            yield build_latency_row("during that relist", durations)

            await force_relist(stand_in, daemon, [MANAGER, *stand_in.worker_names])
            yield build_usage_row("a relist of all clusters, every object changed")
            assert not await daemon.sum_metric("mkgc_garbage")
            interval = max(b - a for a, b in pairwise([*stand_in.lease_renewal_times, time.monotonic()]))
            yield Row(
                "longest interval between Lease renewals, throughout",
                f"{interval:.1f} s",
                f"{RENEW_DEADLINE} s",
                interval < RENEW_DEADLINE,
            )
