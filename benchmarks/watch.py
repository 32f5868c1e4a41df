"""Watch events that change no verdict, through `mkgc run` and through kubernetes-asyncio's Watch.

Each event changes the timestamps of another Workload, so none equals the cached record. The rates are per
CPU second of the consumer, which excludes the stand-in's own time.
"""

import asyncio
import sys
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from itertools import batched
from statistics import median

from benchmarks.daemon import get_cpu_seconds, start_daemon
from benchmarks.objects import JOB, Instance, build_instances
from benchmarks.session import Program, Session
from benchmarks.stand_in import StandIn, build_event, encode_template, frame_chunks, start_stand_in
from benchmarks.table import Row
from mkgc.sandbox.crds import KUEUE
from tests.support.waiting import wait_until

EVENTS_PER_WRITE = 40
TIMEOUT = 120

# Prints a line when it has received the rejection.
LIBRARY_PROGRAM = f"""
import sys, uvloop
from kubernetes_asyncio import client, config, watch

async def main():
    async with await config.new_client_from_config(sys.argv[1], persist_config=False) as api:
        list_workloads = client.CustomObjectsApi(api).list_cluster_custom_object
        async for event in watch.Watch().stream(list_workloads, "{KUEUE}", "v1beta2", "workloads"):
            if event["object"]["status"]["admissionChecks"][0]["state"] == "Rejected":
                print(flush=True)

uvloop.run(main())
"""


def _build_events(instances: Sequence[Instance], revision: int) -> list[bytes]:
    event = build_event("MODIFIED", encode_template(JOB.workload, revision))
    return [instance.render(event) for instance in instances]


async def _send_events(stand_in: StandIn, events: list[bytes]) -> None:
    """Send `events`, and then a rejection that marks their end."""
    queue = await stand_in.wait_for_workload_watch()
    for batch in batched(events, EVENTS_PER_WRITE, strict=False):
        queue.put_nowait(frame_chunks(batch))
    await stand_in.reject_job(*build_instances(range(1)))


async def _measure_daemon_rate(program: Program, stand_in: StandIn, events: list[bytes]) -> float:
    async with start_daemon(program.command, stand_in.kubeconfig, worker_count=2) as daemon:
        cpu_before = daemon.get_cpu_seconds()
        await _send_events(stand_in, events)
        await wait_until(lambda: daemon.count_records("rejection"), timeout=TIMEOUT)
        return len(events) / (daemon.get_cpu_seconds() - cpu_before)


async def _measure_library_rate(stand_in: StandIn, events: list[bytes]) -> float:
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", LIBRARY_PROGRAM, stand_in.kubeconfig, stdout=asyncio.subprocess.PIPE
    )
    try:
        await stand_in.wait_for_workload_watch()
        cpu_before = get_cpu_seconds(process.pid)
        await _send_events(stand_in, events)
        await process.stdout.readexactly(1)
        return len(events) / (get_cpu_seconds(process.pid) - cpu_before)
    finally:
        process.kill()
        await process.wait()


async def measure_watch_events(session: Session) -> AsyncIterator[Row]:
    instances, revisions = build_instances(range(10_000)), range(1, 3 if session.quick else 5)
    events = [event for revision in revisions for event in _build_events(instances, revision)]
    library_rates, rates = [], defaultdict(list)
    async with start_stand_in(2) as stand_in:
        stand_in.add_jobs(instances)
        for _ in range(1 if session.quick else 3):
            for program in session.programs:
                rates[program].append(await _measure_daemon_rate(program, stand_in, events))
            stand_in.watches.clear()
            library_rates.append(await _measure_library_rate(stand_in, events))
    for program in session.programs:
        actual, reference = median(rates[program]), median(library_rates)
        result = (
            f"{actual / reference:.1f} times as many: {actual:,.0f} per CPU second; Watch {reference:,.0f}"
        )
        yield program.build_row("watch events that change no verdict", result)
