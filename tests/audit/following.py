"""Runs `mkgc audit --follow` during a test."""

import signal
import subprocess
from contextlib import contextmanager

from tests.support.commands import MKGC, build_environment, select_records


@contextmanager
def run_follower(directory, *args):
    """Yield the process and a function that lists its output, with "A1" for stream A, seq 1."""
    output = directory / "followed"
    command = [*MKGC, "audit", "--follow", "-o", "json", *map(str, args)]
    with (
        output.open("wb") as stdout,
        subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=stdout,
            stderr=subprocess.PIPE,
            env=build_environment(),
            bufsize=0,
            # A suite that runs in the background inherits an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process,
    ):
        try:
            yield (
                process,
                lambda: [f"{r['stream'][-1]}{r['seq']}" for r in select_records(output.read_text())],
            )
            if process.poll() is None:
                process.send_signal(signal.SIGINT)
                assert process.wait(15) == 130
            assert process.stderr.read() == b""
        finally:
            process.kill()
