"""Start-up time, which is mostly imports: `--help` beside kubectl's, and `run` until /readyz succeeds."""

import time
from collections import defaultdict
from collections.abc import AsyncIterator

from benchmarks.audit import measure_alternately
from benchmarks.daemon import start_daemon
from benchmarks.session import Session
from benchmarks.stand_in import start_stand_in
from benchmarks.table import Row
from mkgc.sandbox import programs
from tests.support.waiting import wait_until


async def measure_help(session: Session) -> AsyncIterator[Row]:
    commands = [(str(programs.find_program("kubectl")),), *(program.command for program in session.programs)]
    kubectl, *results = measure_alternately([[*c, "--help"] for c in commands], 5 if session.quick else 21)
    for program, actual in zip(session.programs, results, strict=True):
        ratio = actual.seconds / kubectl.seconds
        result = f"{ratio:.1f} times: {1000 * actual.seconds:.0f} ms; kubectl {1000 * kubectl.seconds:.0f} ms"
        yield program.build_row("mkgc --help", result, "5 times", ratio <= 5)


async def measure_time_to_ready(session: Session) -> AsyncIterator[Row]:
    """Outside a pod, and so without a CPU limit. `make e2e` measures it in a pod."""
    runs = defaultdict(list)
    async with start_stand_in(2) as stand_in:
        for program in session.programs * (3 if session.quick else 11):
            started_at = time.perf_counter()
            async with start_daemon(program.command, stand_in.kubeconfig, worker_count=None) as daemon:
                await wait_until(daemon.is_ready, timeout=60, step=0.01)
                runs[program].append((time.perf_counter() - started_at, daemon.get_cpu_seconds()))
    for program in session.programs:
        seconds, cpu_seconds = min(runs[program])
        yield program.build_row("process start to /readyz", f"{seconds:.2f} s ({cpu_seconds:.2f} s of CPU)")
