"""Each command once, on fleets of shapes that mkgc was not tuned to."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from benchmarks.commands import measure_mkgc
from benchmarks.fleet import Fleet
from benchmarks.objects import JOB, Instance, JobTemplate, build_instances
from benchmarks.session import CURRENT, Session
from benchmarks.table import Row
from mkgc.sandbox.client import BUILT_IN
from mkgc.sandbox.jobs import KINDS
from mkgc.sandbox.processes import get_free_port
from mkgc.sandbox.servers import SandboxCluster

type JobGroup = tuple[JobTemplate, Sequence[Instance]]

ROUND_TRIP_SECONDS = 0.1
EXTERNAL_FRAMEWORKS = [{"name": "PipelineRun.v1.tekton.dev"}]


def _is_rejected(instance: Instance) -> bool:
    """True for a tenth of the jobs, on both workers."""
    return instance.number % 20 < 2


async def measure_commands(fleet: Fleet, description: str, *groups: JobGroup) -> Row:
    for job, instances in groups:
        await fleet.add_jobs(job, instances)
        await fleet.put_in_batches(fleet.manager, job.rejected, list(filter(_is_rejected, instances)))
    job, (first, *_) = groups[0]
    commands = (
        ["plan"],
        ["explain", f"{first.namespace}/{first.get_name(job.workload)}"],
        ["doctor"],
        ["run", "--once", "--no-dry-run"],
    )
    results = {arguments[0]: await measure_mkgc(CURRENT, fleet, *arguments) for arguments in commands}
    live_count = sum(not _is_rejected(instance) for _, instances in groups for instance in instances)
    assert await fleet.count_mirrors("Workload", *{job.kind.kind for job, _ in groups}) == 2 * live_count
    await fleet.clear()
    times = ", ".join(f"{name} {result.seconds:.1f} s" for name, result in results.items())
    return Row(
        description, f"{times}; at most {max(result.mebibytes for result in results.values()):.0f} MiB"
    )


@asynccontextmanager
async def start_delaying_proxy(cluster: SandboxCluster) -> AsyncIterator[str]:
    """Yield the URL of a TCP proxy that adds ROUND_TRIP_SECONDS to each round trip and each connection."""
    loop = asyncio.get_running_loop()

    async def forward_data(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        # Timers with equal deadlines may run in any order, so the chunks are queued.
        chunks: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

        async def receive_chunks() -> None:
            with suppress(OSError):
                while chunk := await source.read(2**20):
                    chunks.put_nowait((loop.time() + ROUND_TRIP_SECONDS / 2, chunk))
            chunks.put_nowait((0, b""))

        async def send_chunks() -> None:
            while (item := await chunks.get())[1]:
                await asyncio.sleep(item[0] - loop.time())
                if not sink.is_closing():
                    sink.write(item[1])
            sink.close()

        await asyncio.gather(receive_chunks(), send_chunks())

    async def handle_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await asyncio.sleep(ROUND_TRIP_SECONDS)
        upstream_reader, upstream_writer = await asyncio.open_connection("127.0.0.1", cluster.port)
        await asyncio.gather(forward_data(reader, upstream_writer), forward_data(upstream_reader, writer))

    port = get_free_port()
    async with await asyncio.start_server(handle_connection, "127.0.0.1", port):
        yield f"https://127.0.0.1:{port}"


async def measure_shapes(session: Session) -> AsyncIterator[Row]:
    fleet, job_count = await session.get_empty_fleet(), 200 if session.quick else 2000
    instances = build_instances(range(job_count))
    for description, group in {
        f"{job_count:,} jobs in 40 namespaces": (JOB, instances),
        "all in one namespace": (JOB, build_instances(range(job_count), namespace_count=1)),
        "two in each namespace": (JOB, build_instances(range(job_count), namespace_count=job_count // 2)),
        f"{job_count // 20:,} jobs with Workloads of 250 KB": (
            JobTemplate(size=250_000),
            instances[: job_count // 20],
        ),
    }.items():
        yield await measure_commands(fleet, description, group)

    worker = fleet.sandbox.workers[1]
    async with start_delaying_proxy(worker) as url:
        await fleet.kueue.register(worker.name, worker.build_kubeconfig(url=url))
        yield await measure_commands(fleet, "one worker with a round trip of 100 ms", (JOB, instances))
    await fleet.kueue.register(worker.name, worker.build_kubeconfig())

    await fleet.kueue.install([kind.build_crd() for kind in KINDS.values() if kind.kind not in BUILT_IN])
    await fleet.kueue.write_configmap(externalFrameworks=EXTERNAL_FRAMEWORKS)
    groups = [(JobTemplate(kind), instances[n :: len(KINDS)]) for n, kind in enumerate(KINDS.values())]
    yield await measure_commands(fleet, f"{len(KINDS)} job kinds", *groups)
    # The CRDs would affect the benchmarks that follow.
    await session.stop_fleet()
