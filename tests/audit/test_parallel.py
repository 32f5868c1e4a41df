"""Splitting the input among child processes changes no result."""

import gzip
import os
import random
import signal
import subprocess
import sys

import pytest

from mkgc.audit.query import scanner
from tests.audit.logs import Stream, create_mirror, run_audit, write_lines
from tests.support.waiting import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
EVENTS = ["intent", "deleted", "deleted", "failed", "stuck", "held", "would_delete", "quota_intent", "spared"]


def write_random_log(directory, seed):
    rng, streams = random.Random(seed), [Stream(f"mkgc-{index}/S{index}") for index in range(3)]
    for second in range(600):
        job = f"job{rng.randrange(60)}x"
        fields = create_mirror(
            rng.choice(["Job", "Workload"]), job, cluster=f"worker{rng.randrange(3)}", since=second - 9
        )
        if job == "job7x":
            fields["workload"]["name"] = "prebuilt"
        rng.choice(streams).add(second, rng.choice(EVENTS), fields)
    for stream in streams:
        index = rng.randrange(len(stream.lines))
        stream.lines[index] = stream.lines[index][:90] + b"\nother text\n"
    write_lines(directory / "a.jsonl", streams[0].lines + streams[1].lines[:80])
    write_lines(directory / "b.jsonl", [b"[pod/mkgc-1] " + line for line in streams[1].lines[50:]])
    write_lines(directory / "c.jsonl.gz", [gzip.compress(b"".join(streams[2].lines))])


@pytest.mark.parametrize(
    "flags",
    ["", "-o csv", "-o json --job job7x", "-o json --job job8x", "--group-by cluster", "--verify", "-o html"],
)
@pytest.mark.parametrize("seed", range(2))
def test_parallel_and_sequential_results_are_equal(flags, seed, tmp_path, monkeypatch):
    write_random_log(tmp_path, seed)
    expected = run_audit(tmp_path, *flags.split())
    assert expected.stdout
    assert "3 damaged records" in expected.stderr or "4 damaged records" in expected.stderr
    monkeypatch.setattr(os, "process_cpu_count", lambda: 3)
    for name, value in {"SEGMENT_BYTES": 5000, "CHUNK_BYTES": 2000, "MIN_PARALLEL_BYTES": 0}.items():
        monkeypatch.setattr(scanner, name, value)
    assert run_audit(tmp_path, *flags.split()) == expected


def test_a_job_has_the_records_of_its_prebuilt_workload_in_other_files(tmp_path):
    workload = {"workload": {"name": "prebuilt"}}
    Stream().add(0, "deleted", create_mirror("Workload", "other", **workload)).save(tmp_path)
    Stream("mkgc-0/B").add(1, "deleted", create_mirror(**workload)).save(tmp_path)
    assert len(run_audit(tmp_path, "--job", "train", "-o", "json").list_records()) == 2


PROGRAM = """
import os, time
from mkgc.audit.query.parallel import map_in_processes
os.process_cpu_count = lambda: 2
list(map_in_processes(lambda _: (print(flush=True), time.sleep(600)), range(2)))
"""


async def test_child_processes_exit_when_the_parent_is_killed():
    with subprocess.Popen([sys.executable, "-c", PROGRAM], stdout=subprocess.PIPE, bufsize=0) as process:
        assert process.stdout.readline() + process.stdout.readline() == b"\n\n"
        process.send_signal(signal.SIGKILL)
        os.set_blocking(process.stdout.fileno(), False)
        # The pipe reaches its end once every child has exited.
        await wait_until(process.stdout.read, b"")
