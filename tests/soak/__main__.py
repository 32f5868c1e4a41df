"""Two replicas under steady churn and random faults, checked against the API servers' own audit logs."""

import argparse
import asyncio
import itertools
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from random import Random

from mkgc.sandbox.servers import Sandbox
from tests.faults import invariants
from tests.soak.checks import MAX_OPEN_FILE_GROWTH, check_evidence, check_records, check_usage
from tests.soak.churn import LIVE_JOB_COUNT, Churn
from tests.soak.faults import Faults
from tests.soak.replicas import Replicas
from tests.support.fleet import open_fleet, prepare_sandbox
from tests.support.waiting import wait_until

RECOVERY_TIMEOUT = 60
"""Seconds after a fault in which all garbage must be cleared: a failover, a grace period and a back-off."""
WARM_UP_SECONDS = 300
"""Seconds until the connection pools, and so the memory, reach their full size."""


async def wait_for_recovery(churn):
    """Wait until the current garbage is deleted and released, or reported. Return the jobs that leak."""
    expected_names = {job.name for job in churn.garbage}

    async def list_leaks():
        async with churn.lock:
            await churn.remove_held()
            await churn.remove_collected()
        return sorted(expected_names & {job.name for job in churn.garbage})

    with suppress(AssertionError):
        return await wait_until(list_leaks, [], timeout=RECOVERY_TIMEOUT, step=0.5)
    return await list_leaks()


async def inject_faults(faults, churn, replicas, proxies, random, seconds):
    """Inject the faults in random permutations, so that each occurs before any repeats, until one leaks.

    Return the count of each fault, the memory after each one past the warm-up, and the leaked jobs.
    """
    start_time, fault_counts, warm_memory_samples = time.monotonic(), Counter(), []
    by_name = faults.network_faults | faults.leader_faults | faults.state_faults | faults.process_faults
    permutations = (random.sample(list(by_name), len(by_name)) for _ in itertools.count())
    schedule = itertools.chain(faults.state_faults, itertools.chain.from_iterable(permutations))
    while time.monotonic() < start_time + seconds:
        names = [next(schedule)]
        if names[0] in faults.network_faults and random.random() < 0.15:
            names.append(random.choice(list(faults.leader_faults)))
        fault_counts.update(names)
        print(f"{time.monotonic() - start_time:5.0f} s  {', '.join(names)}", end="", flush=True)
        await asyncio.gather(*(by_name[name]() for name in names))
        end_time = time.monotonic()
        if leaked_names := await wait_for_recovery(churn):
            print(f": not recovered after {RECOVERY_TIMEOUT} s: {', '.join(leaked_names)}", flush=True)
            return fault_counts, warm_memory_samples, leaked_names
        memory_mib = (await replicas.get_usage()).memory_mib
        print(f": recovered in {time.monotonic() - end_time:.1f} s, {memory_mib:.0f} MiB", flush=True)
        if time.monotonic() > start_time + WARM_UP_SECONDS:
            warm_memory_samples.append(memory_mib)
        for proxy in proxies.values():
            proxy.requests.clear()
    return fault_counts, warm_memory_samples, []


def print_summary(fleet, churn, fault_counts, initial, final):
    deletes = invariants.list_deletes(fleet)
    event_counts = Counter(record["event"] for record in invariants.read_records(fleet.directory))
    print(f"\nFaults: {fault_counts.total()}")
    print(*(f"  {count:3}  {name}" for name, count in sorted(fault_counts.items())), sep="\n")
    print(
        f"Jobs: {len(churn.deletable_since) // 2} deletable, {churn.held_count} held, {len(churn.live)} live."
    )
    print(f"DELETE requests: {len(deletes)}, of which {sum(d.code < 300 for d in deletes)} succeeded.")
    print("Records:", ", ".join(f"{count} {event}" for event, count in event_counts.most_common()))
    print(f"Memory: {initial.memory_mib:.1f} MiB at the start, {final.memory_mib:.1f} MiB at the end.")
    print(f"Open files: {initial.open_file_count} at the start, {final.open_file_count} at the end.")


async def run_soak(fleet, seconds, seed):
    """Return a mapping from each possible violation to its instances."""
    churn, random = Churn(fleet, Random(f"churn {seed}")), Random(f"faults {seed}")
    proxies = {cluster.name: await fleet.add_proxy(cluster.name) for cluster in fleet.sandbox.clusters}
    for proxy in proxies.values():
        proxy.clock_shift = random.randint(-600, 600)
    async with Replicas(fleet) as replicas:
        async with asyncio.TaskGroup() as group:
            churn_task = group.create_task(churn.run())
            await wait_until(lambda: len(churn.deletable_since) > LIVE_JOB_COUNT / 2, timeout=120)
            initial_usage = await replicas.get_usage()
            faults = Faults(fleet, proxies, churn, replicas, random)
            fault_counts, warm_memory_samples, leaked_names = await inject_faults(
                faults, churn, replicas, proxies, random, seconds
            )
            async with churn.lock:
                churn_task.cancel()
        leaked_names = leaked_names or await wait_for_recovery(churn)

        async def are_files_closed():
            usage = await replicas.get_usage()
            return usage.open_file_count <= initial_usage.open_file_count + MAX_OPEN_FILE_GROWTH

        # Idle connections stay in their pools until a timeout.
        with suppress(AssertionError):
            await wait_until(are_files_closed, timeout=40, step=1)
        final_usage = await replicas.get_usage()

    print_summary(fleet, churn, fault_counts, initial_usage, final_usage)
    return {
        **await check_evidence(fleet, churn, faults.misrouted_intervals),
        "neither deleted, released nor reported": leaked_names,
        **await check_records(fleet),
        **check_usage(initial_usage, final_usage, warm_memory_samples),
    }


async def run_in_sandbox(sandbox, log_directory, seconds, seed):
    await prepare_sandbox(sandbox)
    async with open_fleet(sandbox, log_directory) as fleet:
        return await run_soak(fleet, seconds, seed)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="how long to inject faults (default: 20)")
    parser.add_argument("--seed", type=int, default=1, help="random seed for faults and jobs (default: 1)")
    options = parser.parse_args()
    if sys.platform != "linux":
        sys.exit("The soak requires Linux, to simulate a full disk and to count open files.")
    log_directory = Path(tempfile.mkdtemp(prefix="mkgc-soak-"))
    print(f"Seed {options.seed}, {options.minutes:g} minutes. On failure, the logs stay in {log_directory}.")
    with Sandbox() as sandbox:
        results = asyncio.run(run_in_sandbox(sandbox, log_directory, 60 * options.minutes, options.seed))
    if violations := [f"{name}: {instances}" for name, instances in results.items() if instances]:
        sys.exit("\n".join(["FAILED", *violations]))
    shutil.rmtree(log_directory)
    print("No running job was deleted without evidence, no leak was silent, and every write was recorded.")


main()
