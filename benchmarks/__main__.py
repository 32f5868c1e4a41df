"""Runs the benchmarks and prints a table. The exit code is 1 if a result exceeds its limit."""

import argparse
import asyncio
import compileall
import os
import resource
import sys
import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from pathlib import Path

import uvloop

import mkgc
from benchmarks import audit, commands, idle, memory, rejections, shapes, startup, storm, watch
from benchmarks.session import Session
from benchmarks.table import Row, format_markdown
from mkgc.errors import MkgcError
from tests.support.commands import build_environment

type Benchmark = Callable[[Session], AsyncIterator[Row]]


async def measure_audit(session: Session) -> AsyncIterator[Row]:
    for row in await asyncio.to_thread(audit.measure, session.quick, session.baseline):
        yield row


WITHOUT_API_SERVERS: dict[str, Benchmark] = {
    "help": startup.measure_help,
    "start": startup.measure_time_to_ready,
    "watch": watch.measure_watch_events,
    "rejections-cpu": rejections.measure_cpu_per_rejection,
    "memory": memory.measure_small_fleet,
    "scale": memory.measure_large_fleet,
    "idle": idle.measure_idle,
    "audit": measure_audit,
}
WITH_API_SERVERS: dict[str, Benchmark] = {
    "latency": rejections.measure_latency,
    "rejections": partial(rejections.measure_bursts, 2),
    "apply": commands.measure_apply,
    "plan": commands.measure_plan,
    "doctor": commands.measure_doctor,
    "shapes": shapes.measure_shapes,
    "rejections-10": partial(rejections.measure_bursts, 10),
}
WITH_KUEUE: dict[str, Benchmark] = {
    "storm": storm.measure_rejected_jobs,
    "jobsets": storm.measure_deactivated_jobsets,
}
BENCHMARKS = WITHOUT_API_SERVERS | WITH_API_SERVERS | WITH_KUEUE


def parse_arguments() -> tuple[list[str], Session]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        choices=BENCHMARKS,
        metavar="NAME",
        help="%(choices)s (default: all that the options allow)",
    )
    parser.add_argument("--quick", action="store_true", help="use smaller inputs and fewer repetitions")
    for flag, metavar, description in (
        ("--baseline", "FILE", "the mkgc program of another version, to measure beside this one"),
        ("--kueue-binary", "FILE", "a Kueue release's program, for storm and jobsets"),
        ("--kueue-config", "DIR", "that release's config directory"),
        ("--jobset-binary", "FILE", "a JobSet release's program, for jobsets"),
        ("--jobset-config", "DIR", "that release's config directory"),
    ):
        parser.add_argument(flag, type=_parse_existing_path, metavar=metavar, help=description)
    options = vars(parser.parse_args())
    selected, session = options.pop("names"), Session(**options)
    unavailable = {}
    if not (session.jobset_binary and session.jobset_config):
        unavailable["jobsets"] = "--jobset-binary and --jobset-config"
    if not (session.kueue_binary and session.kueue_config):
        unavailable |= dict.fromkeys(WITH_KUEUE, "--kueue-binary and --kueue-config")
    for name in unavailable.keys() & selected:
        parser.error(f"{name} requires {unavailable[name]}")
    if sys.platform != "linux":
        parser.error("the benchmarks read /proc, so they require Linux")
    return selected or [name for name in BENCHMARKS if name not in unavailable], session


def _parse_existing_path(value: str) -> Path:
    if not Path(value).exists():
        raise argparse.ArgumentTypeError(f"{value} does not exist")
    return Path(value).absolute()


async def run_benchmarks(names: list[str], session: Session, rows: list[Row]) -> None:
    """Append each result to `rows` at once, so that an interrupted run still prints it."""
    try:
        for name in names:
            if name not in WITH_API_SERVERS:
                await session.stop_fleet()
            started_at = time.monotonic()
            async for row in BENCHMARKS[name](session):
                rows.append(row)
                print(f"{row.description}: {row.result}", file=sys.stderr)
            duration = time.monotonic() - started_at
            print(f"{name} took {duration:.0f} s; load average {os.getloadavg()[0]:.1f}", file=sys.stderr)
    finally:
        await session.stop_fleet()


def main() -> int:
    names, session = parse_arguments()
    # No command under test may reach the user's own clusters.
    isolated_environment = build_environment()
    os.environ.clear()
    os.environ.update(isolated_environment)
    # The stand-in server holds a connection for each kind of each worker.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    # An installation by pip has bytecode too.
    compileall.compile_dir(Path(mkgc.__file__).parent, quiet=1)
    rows: list[Row] = []
    try:
        uvloop.run(run_benchmarks(names, session, rows))
    finally:
        print(format_markdown(rows))
    return 0 if all(row.is_within_limit for row in rows) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except MkgcError as error:
        sys.exit(f"benchmarks: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
