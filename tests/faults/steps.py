"""Steps that the fault tests share."""

import asyncio
import os
import resource
import time
from contextlib import contextmanager, suppress

from mkgc.sandbox import workloads
from mkgc.sandbox.crds import build_kueue_crds
from tests.support.waiting import wait_until

ALL_PERMISSIONS = [{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}]


async def wait_until_workers_synced(daemon, *workers, value=1):
    """Wait until `mkgc_worker_up` equals `value` for these workers, by default both."""
    for worker in workers or ("worker1", "worker2"):
        await wait_until(
            lambda name=worker: daemon.get_metric("mkgc_worker_up", cluster=name), value, timeout=20
        )


def build_workload_crd(*served):
    return next(crd for crd in build_kueue_crds(*served) if crd["spec"]["names"]["kind"] == "Workload")


async def assert_collects_new_job(fleet, name, worker="worker1"):
    """Start a job, reject it, and wait until its mirrors are deleted."""
    job = await fleet.start(name, worker)
    await fleet.reject(job)
    await fleet.wait_until_collected(job)


async def revert_rejection(fleet, job):
    await fleet.change(job, lambda workload: workloads.set_check_state(workload, workloads.CHECK, "Ready"))


async def create_rejected_jobs(fleet, count):
    """Each job has a mirror Workload on both workers."""
    jobs = await asyncio.gather(*(fleet.submit(f"storm-{n}") for n in range(count)))
    await asyncio.gather(*map(fleet.reject, jobs))
    return jobs


async def count_storm_mirrors(fleet):
    names = [name for w in fleet.workers.values() for name in await w.list_names("Workload", fleet.namespace)]
    return sum("storm" in name for name in names)


async def get_lease_holder(fleet):
    lease = await fleet.manager.get("Lease", "mkgc", "default")
    return lease and lease["spec"]["holderIdentity"]


@contextmanager
def simulate_full_disk(daemon):
    """Make every file write of the process fail, through RLIMIT_FSIZE."""
    original_limits = resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (0, original_limits[1]))
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, original_limits)


@contextmanager
def open_full_pipe():
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with suppress(BlockingIOError):
        while True:
            os.write(writer, b"\n" * 4096)
    os.set_blocking(writer, True)
    with os.fdopen(reader, "rb") as read_file, os.fdopen(writer, "wb") as write_file:
        yield read_file, write_file


@contextmanager
def assert_duration_below(seconds, description):
    """Fail unless the block finishes within `seconds`. pytest -rP shows the durations."""
    start_time = time.monotonic()
    yield
    duration = time.monotonic() - start_time
    print(f"{description} took {duration:.2f} s")
    assert duration < seconds, f"{description} took {duration:.1f} s, expected under {seconds} s"
