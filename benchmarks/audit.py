"""`mkgc audit` beside DuckDB, on a generated log."""

import json
import math
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from benchmarks.table import Row
from mkgc.audit.record import ObjectRef, Record, WorkloadRef, compute_digest
from mkgc.audit.writer import format_record_time

MKGC = (sys.executable, "-m", "mkgc", "audit")
START_TIME = datetime(2027, 1, 4, tzinfo=UTC).timestamp()
DUCKDB_PROGRAM = """
import sys, duckdb
duckdb.execute("SET enable_progress_bar = false")
for row in duckdb.execute(sys.argv[1], {"log": sys.argv[2]}).fetchall():
    print(row[0])
"""
JOB_QUERY = "SELECT to_json(r) FROM read_json($log) r WHERE workload.job = 'train-1000' ORDER BY time, seq"
# The figures of --summary, without its handling of reruns and stuck jobs, which this log does not have.
SUMMARY_QUERY = """
WITH mirrors AS (
    SELECT DISTINCT ON (object.uid, event)
        cluster, event, object.kind = 'Workload' AS is_workload, workload.name AS workload,
        epoch_ms(time::TIMESTAMP) - epoch_ms(garbageSince::TIMESTAMP) AS latency,
        requests.cpu::DOUBLE AS cpus, requests."nvidia.com/gpu"::DOUBLE AS gpus
    FROM read_json($log) WHERE event IN ('deleted', 'failed')
), totals AS (
    SELECT cluster,
        count(DISTINCT workload) FILTER (event = 'deleted') AS workloads,
        count(*) FILTER (event = 'deleted') AS collected,
        count(*) FILTER (event = 'failed') AS failures,
        quantile_disc(latency, 0.5) FILTER (event = 'deleted') / 1000 AS medianSeconds,
        quantile_disc(latency, 0.99) FILTER (event = 'deleted') / 1000 AS p99Seconds,
        sum(cpus) FILTER (event = 'deleted' AND is_workload) AS cpusFreed,
        sum(gpus) FILTER (event = 'deleted' AND is_workload) AS gpusFreed,
        sum(gpus * latency) FILTER (event = 'deleted' AND NOT is_workload) / 3.6e6 AS gpuHours
    FROM mirrors GROUP BY ROLLUP (cluster)
)
SELECT to_json(totals) FROM totals ORDER BY cluster NULLS LAST
"""
# A separate small process, because a child's peak memory starts at its parent's.
METER_PROGRAM = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, file=sys.stderr)
"""


class Measurement(NamedTuple):
    seconds: float
    cpu_seconds: float
    mebibytes: float
    """The peak of the largest process."""
    output: bytes = b""
    """The first 64 KiB."""

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s ({self.cpu_seconds:.1f} s of CPU, {self.mebibytes:.0f} MiB)"


def generate_lines(interval: float = 2.0) -> Iterator[bytes]:
    """Yield an endless log of two alternating leaders, which collect a Workload every `interval` seconds."""
    rng = random.Random(1)
    streams = ["mkgc-0/01JGQ8Z3V5N2K7W4X9T6B1M0CD", "mkgc-1/01JGQ8Z4A1P8R3E5Y7H2F6S9QK"]
    chains: dict[str, tuple[int, str | None]] = dict.fromkeys(streams, (0, None))
    now = START_TIME
    for index in count():
        now += rng.expovariate(1 / interval)
        stream = streams[index // 5000 % 2]
        for delay, fields in _generate_job_records(index, format_record_time(now), rng):
            now += delay
            seq, prev = chains[stream]
            record = Record(
                audit=1, time=format_record_time(now), stream=stream, seq=seq + 1, prev=prev, **fields
            )
            line = msgspec.json.encode(record)
            chains[stream] = (seq + 1, compute_digest(line))
            yield line + b"\n"


def _generate_job_records(
    index: int, garbage_since: str, rng: random.Random
) -> Iterator[tuple[float, dict[str, Any]]]:
    """Yield the fields of each record of one job, with the seconds since the previous record."""

    def create_ref(api_version: str, kind: str, name: str) -> ObjectRef:
        return ObjectRef(api_version, kind, namespace, name, f"{rng.getrandbits(144):036x}")

    namespace, job = f"team-{rng.randrange(40)}", f"train-{index}"
    name = f"job-{job}-{rng.getrandbits(20):05x}"
    reason, evidence = rng.choices(
        [
            ("rejected", "check dispatch was Rejected: refused by policy"),
            ("orphaned", "the manager has no such Workload"),
            ("finished", "the manager Workload is Finished"),
        ],
        [6, 3, 1],
    )[0]
    owner = create_ref("kueue.x-k8s.io/v1beta2", "Workload", name)
    workload = WorkloadRef(name, None if reason == "orphaned" else owner.uid, "training", "main", job)
    common = {"reason": reason, "evidence": evidence, "workload": workload}
    if reason == "rejected":
        yield 0, {**common, "event": "rejection", "object": owner, "message": "refused by policy"}
    common |= {
        "cluster": rng.choice(["gpu-east", "gpu-east", "gpu-west", "gpu-north", "ci"]),
        "garbage_since": garbage_since,
        "admitted": True,
        "requests": {"cpu": "8", "memory": "64Gi", "nvidia.com/gpu": str(rng.choice([1, 2, 4, 8]))},
        "attempt": 1,
    }
    mirrors = [create_ref("kueue.x-k8s.io/v1beta2", "Workload", name), create_ref("batch/v1", "Job", job)]
    for mirror in mirrors:
        delay = 15 if reason != "rejected" and mirror is mirrors[0] else 0.001
        yield delay, {**common, "event": "intent", "object": mirror}
    if rng.random() < 0.01:
        yield (
            0.01,
            {**common, "event": "failed", "object": mirrors[0], "error": "HTTP 503 Service Unavailable"},
        )
    for mirror in mirrors:
        yield rng.uniform(0.005, 0.04), {**common, "event": "deleted", "object": mirror}


def write_log(path: Path, record_count: int) -> str:
    with path.open("wb") as file:
        file.writelines(islice(generate_lines(), record_count))
        file.flush()
        os.fsync(file.fileno())
    return str(path)


def start_metered(command: Sequence[str], stdin: Any, stdout: Any) -> subprocess.Popen[bytes]:
    arguments = [sys.executable, "-c", METER_PROGRAM, *command]
    return subprocess.Popen(arguments, stdin=stdin, stdout=stdout, stderr=subprocess.PIPE)


def wait_for_measurement(process: subprocess.Popen[bytes]) -> Measurement:
    _, stderr = process.communicate()
    if process.returncode:
        raise RuntimeError(stderr.decode())
    seconds, cpu_seconds, mebibytes = map(float, stderr.split()[-3:])
    return Measurement(seconds, cpu_seconds, mebibytes)


def measure_command(command: Sequence[str]) -> Measurement:
    with tempfile.TemporaryFile() as output:
        measurement = wait_for_measurement(start_metered(command, subprocess.DEVNULL, output))
        output.seek(0)
        return measurement._replace(output=output.read(1 << 16))


def measure_alternately(commands: Sequence[Sequence[str]], run_count: int) -> list[Measurement]:
    """Return the fastest run of each command: other load on the machine can only add time."""
    runs = [[measure_command(command) for command in commands] for _ in range(run_count)]
    return [min(measurements) for measurements in zip(*runs, strict=True)]


def compare_with_duckdb(log: str, record_count: int) -> Iterator[Row]:
    for flags, query, keys, limit in [
        ("--job train-1000", JOB_QUERY, ["seq"], 0.5),
        ("--summary --group-by cluster", SUMMARY_QUERY, None, 1.5),
    ]:
        commands = [
            [*MKGC, log, *flags.split(), "-o", "json"],
            [sys.executable, "-c", DUCKDB_PROGRAM, query, log],
        ]
        actual, baseline = measure_alternately(commands, 5)
        for row, expected in zip(
            *(map(json.loads, item.output.splitlines()) for item in (actual, baseline)), strict=True
        ):
            for key in keys or expected.keys() - {"cluster"}:
                if not math.isclose(row[key], expected[key], rel_tol=1e-4):
                    raise AssertionError(
                        f"audit {flags}: {key} is {row[key]}, but DuckDB returned {expected[key]}"
                    )
        ratio = actual.seconds / baseline.seconds
        result = f"{ratio:.2f} times DuckDB {version('duckdb')}: {actual} and {baseline}"
        yield Row(f"audit {flags}, {record_count:,} records", result, f"{limit} times", ratio <= limit)


def measure_outputs(log: str, record_count: int, baseline_program: Path | None) -> Iterator[Row]:
    programs = [MKGC, *([(str(baseline_program), "audit")] if baseline_program else [])]
    for flags in ("-o csv", "-o html", "--verify", "-o table", "--event deleted -o json"):
        actual, *baselines = measure_alternately([[*program, log, *flags.split()] for program in programs], 1)
        comparison = "".join(
            f"; baseline {item}: {item.seconds / actual.seconds:.1f} times as fast" for item in baselines
        )
        yield Row(f"audit {flags}, {record_count:,} records", f"{actual}{comparison}")


def measure_memory(record_count: int) -> Iterator[Row]:
    """Pipe one log to all commands at once, because ten million records would take 7 GB of disk."""
    with ExitStack() as stack:
        processes = {
            flags: stack.enter_context(
                start_metered([*MKGC, "-", *flags.split()], subprocess.PIPE, subprocess.DEVNULL)
            )
            for flags in ("--event deleted -o json", "--summary", "--verify")
        }
        lines = islice(generate_lines(), record_count)
        while block := b"".join(islice(lines, 64)):
            for process in processes.values():
                process.stdin.write(block)
        for flags, process in processes.items():
            mebibytes = wait_for_measurement(process).mebibytes
            yield Row(
                f"audit {flags}, {record_count:,} piped records",
                f"{mebibytes:.0f} MiB",
                "200 MiB",
                mebibytes < 200,
            )


def measure(quick: bool, baseline: Path | None = None) -> list[Row]:
    """`baseline` is another version's mkgc program, to compare with. A full run needs 8 GB in TMPDIR."""
    record_count, piped_record_count = (200_000, 400_000) if quick else (1_000_000, 10_000_000)
    with tempfile.TemporaryDirectory() as directory:
        log = write_log(Path(directory, "audit.jsonl"), record_count)
        rows = [*compare_with_duckdb(log, record_count), *measure_outputs(log, record_count, baseline)]
    return [*rows, *measure_memory(piped_record_count)]
