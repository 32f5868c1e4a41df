"""The writer: rotation, retention, stream links, disk failures, and failures of standard output."""

import asyncio
import errno
import math
import os
import random
import shutil
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest
from structlog.testing import capture_logs

from mkgc.audit import writer
from mkgc.audit.files import Files
from mkgc.audit.query.reader import parse_record_time
from mkgc.audit.record import Event
from mkgc.errors import SettingsError
from mkgc.runtime import background_writer
from tests.audit.logs import run_audit, write_lines
from tests.audit.writing import (
    DAY,
    Disk,
    commit_holds,
    get_directory_size,
    get_seqs,
    read_records,
    run_writer,
    write_holds,
)
from tests.support.commands import select_records
from tests.support.waiting import assert_remains, wait_until

SMALL_LOG_BYTES = 64 * 2**10
DISK_FULL_ERROR = "No space left on device"


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "audit"


@pytest.fixture(autouse=True)
def messages(monkeypatch):
    monkeypatch.setattr(writer, "RETRY_INTERVAL", 0.05)
    with capture_logs() as entries:
        yield lambda: [entry["event"] for entry in entries]


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(
        now=parse_record_time("2027-01-04T23:59:59.999Z").timestamp(), time=lambda: clock.now
    )
    monkeypatch.setattr(writer, "time", clock)
    return clock


@pytest.fixture(autouse=True)
def to_stdout(monkeypatch):
    """Return a function that redirects the writer's standard output to a file or a descriptor."""

    def redirect(target):
        fd = target if isinstance(target, int) else target.fileno()
        monkeypatch.setattr(writer, "sys", SimpleNamespace(stdout=SimpleNamespace(fileno=lambda: fd)))

    with open(os.devnull, "wb") as null_device:  # noqa: PTH123
        redirect(null_device)
        yield redirect


@pytest.fixture
def pipe(to_stdout):
    """The read end of standard output. Only the test reads it."""
    reading, written = os.pipe()
    to_stdout(written)
    with os.fdopen(reading, "rb") as reader:
        yield reader
    os.close(written)


async def read_pipe_records(pipe, count):
    lines = await asyncio.to_thread(lambda: [pipe.readline() for _ in range(count)])
    return select_records(b"".join(lines).decode())


def assert_verifies(*paths):
    result = run_audit(*paths, "--verify")
    assert result.code == 0, result.stdout
    return result.stdout


def set_file_age(path, days):
    os.utime(path, (time.time() - days * DAY,) * 2)


async def test_a_committed_record_is_on_disk_and_its_copy_is_the_same_bytes(directory, pipe):
    async with run_writer(directory) as log:
        log.write(Event.REJECTION, message="Budget überschritten\nnext")
        assert await log.commit(30)
        [path] = directory.iterdir()
        assert read_records(directory)[0]["message"] == "Budget überschritten\nnext"
        assert await asyncio.to_thread(pipe.readline) == path.read_bytes()


async def test_a_storm_is_synced_in_groups_and_before_the_commit_returns(directory, monkeypatch):
    synced, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (fsync(fd), synced.append(len(read_records(directory)))))
    async with run_writer(directory) as log:
        await asyncio.gather(*(commit_holds(log) for _ in range(500)))
        assert synced[-1] == 500
        assert len(synced) < 10


async def test_a_new_day_starts_a_new_file_and_the_chain_continues(directory, clock):
    async with run_writer(directory) as log:
        write_holds(log, 2)
        clock.now += 0.002
        await commit_holds(log, 3)
        clock.now += DAY
        await commit_holds(log)
    stream_id = log.stream.partition("/")[2]
    assert sorted(path.name for path in directory.iterdir()) == [
        f"mkgc-20270104T235959Z-{stream_id}-0000000001.jsonl",
        f"mkgc-20270105T000000Z-{stream_id}-0000000003.jsonl",
        f"mkgc-20270106T000000Z-{stream_id}-0000000006.jsonl",
    ]
    assert "6 records in 1 stream: no break" in assert_verifies(directory)


async def test_a_clock_that_is_set_back_does_not_reorder_the_records(directory, clock):
    async with run_writer(directory) as log:
        write_holds(log)
        clock.now -= DAY
        await commit_holds(log)
    assert get_seqs(run_audit(directory, "-o", "json").list_records()) == [1, 2]


async def test_a_file_is_a_sixteenth_of_the_limit_unless_one_record_is_larger(directory):
    async with run_writer(directory, max_size=SMALL_LOG_BYTES) as log:
        await commit_holds(log, 20)
        log.write(Event.REJECTION, message="x" * 5000)
        await commit_holds(log, 20)
    [large] = [path for path in directory.iterdir() if path.stat().st_size > SMALL_LOG_BYTES / 16]
    assert get_seqs(select_records(large.read_text())) == [21]
    assert get_seqs(read_records(directory)) == list(range(1, 42))
    assert "41 records in 1 stream: no break" in assert_verifies(directory)


async def test_a_record_that_cannot_be_encoded_leaves_no_gap(directory):
    async with run_writer(directory) as log:
        write_holds(log)
        with pytest.raises(TypeError):
            log.write(Event.STARTED, settings={"directory": directory})
        await commit_holds(log)
    assert "2 records in 1 stream: no break" in assert_verifies(directory)


async def test_old_files_are_removed_and_recorded_and_foreign_files_are_kept(directory, clock):
    async with run_writer(directory) as log:
        for _ in range(3):
            clock.now += DAY
            await commit_holds(log, 2)
    first, second, third = sorted(directory.iterdir())
    others = [
        write_lines(directory / name, []) for name in ("notes.txt", "mkgc-mine.jsonl", f"{first.name}.gz")
    ]
    for path, days in [(first, 402), (second, 401), (third, 399), *((other, 500) for other in others)]:
        set_file_age(path, days)
    expected = [
        {"name": path.name, "size": path.stat().st_size, "lastSeq": last["seq"], "lastTime": last["time"]}
        for path in (first, second)
        for last in select_records(path.read_text())[-1:]
    ]
    async with run_writer(directory):
        await wait_until(lambda: first.exists() or second.exists(), False)
    assert [record["file"] for record in read_records(directory, "log_removed")] == expected
    assert all(path.exists() for path in (third, *others))
    assert "retention removed seq 1 to 4" in assert_verifies(directory)


async def test_retention_runs_on_an_idle_log(directory, monkeypatch):
    monkeypatch.setattr(writer, "RETENTION_INTERVAL", 0.05)
    async with run_writer(directory) as log:
        await commit_holds(log)
    [old] = directory.iterdir()
    async with run_writer(directory) as log:
        await commit_holds(log)
        set_file_age(old, 401)
        await wait_until(old.exists, False)


@pytest.mark.parametrize("seed", range(3))
async def test_the_oldest_files_are_removed_at_the_size_limit_and_each_is_recorded(
    seed, directory, tmp_path, to_stdout
):
    rng, copy, names = random.Random(seed), tmp_path / "stdout", set()
    with copy.open("wb") as file:
        to_stdout(file)
        async with run_writer(directory, max_size=SMALL_LOG_BYTES) as log:
            for _ in range(40):
                await commit_holds(log, rng.randint(1, 12))
                names |= {path.name for path in directory.iterdir()}
                await wait_until(lambda: get_directory_size(directory) <= SMALL_LOG_BYTES, step=0.005)
            await commit_holds(log)
            last = read_records(directory)[-1]["seq"]
            await wait_until(lambda: len(select_records(copy.read_text())) >= last)
    removed = sorted(names - {path.name for path in directory.iterdir()})
    recorded = [record["file"]["name"] for record in select_records(copy.read_text(), "log_removed")]
    assert len(removed) > 20
    assert set(removed) <= set(recorded)
    assert len(recorded) == len(set(recorded))
    assert get_directory_size(directory) > SMALL_LOG_BYTES / 2
    assert ": no break" in assert_verifies(directory)


async def test_the_open_file_of_another_process_is_never_removed(directory):
    async with run_writer(directory) as removed:
        await commit_holds(removed)
    [closed] = directory.iterdir()
    async with run_writer(directory, keep=math.inf) as quiet:
        await commit_holds(quiet)
        for path in directory.iterdir():
            set_file_age(path, 500)
        async with run_writer(directory):
            await wait_until(closed.exists, False)
        assert [record["stream"] for record in read_records(directory, "held")] == [quiet.stream]
    assert len(read_records(directory, "log_removed")) == 1


async def test_a_file_that_cannot_be_removed_is_not_recorded_again_and_blocks_no_other(
    directory, monkeypatch, messages
):
    monkeypatch.setattr(writer, "RETENTION_INTERVAL", 0.05)
    # Even root cannot unlink a directory.
    undeletable, plain = (directory / f"mkgc-20200101T000000Z-{name}-0000000001.jsonl" for name in "AB")
    undeletable.mkdir(parents=True)
    set_file_age(undeletable, 600)
    set_file_age(write_lines(plain, []), 500)
    async with run_writer(directory):
        await wait_until(lambda: messages().count("cannot remove an old audit file") >= 3)
    assert not plain.exists()
    undeletable.rmdir()
    assert [record["file"]["name"] for record in read_records(directory)] == [undeletable.name, plain.name]


async def test_a_directory_that_someone_removes_is_recreated(directory):
    async with run_writer(directory) as log:
        await commit_holds(log)
        shutil.rmtree(directory)
        await commit_holds(log)
    assert get_seqs(read_records(directory)) == [2]


def test_a_path_that_is_not_a_directory_is_refused_at_the_start(directory):
    with pytest.raises(SettingsError, match="it is not a directory"):
        Files(write_lines(directory, []), "A", DAY, SMALL_LOG_BYTES)


@pytest.mark.parametrize("free_bytes", [0, 100, 1000, 9000])
async def test_a_full_disk_loses_no_record_and_truncates_no_line(free_bytes, directory, monkeypatch):
    disk = Disk(directory, monkeypatch)
    async with run_writer(directory, max_size=SMALL_LOG_BYTES) as log:
        await commit_holds(log, 2)
        disk.capacity = get_directory_size(directory) + free_bytes
        write_holds(log, 20)
        await wait_until(lambda: log.error, DISK_FULL_ERROR)
        write_holds(log, 3)
        assert not await log.commit(0.2)
        disk.capacity = math.inf
        assert await log.commit(30)
        assert log.errors == [DISK_FULL_ERROR, None]
    assert get_seqs(read_records(directory)) == list(range(1, 26))
    assert all(path.read_bytes().endswith(b"\n") for path in directory.iterdir())
    assert "25 records in 1 stream: no break" in assert_verifies(directory)


async def test_standard_output_gets_each_record_once_while_the_disk_is_full(directory, pipe, monkeypatch):
    disk = Disk(directory, monkeypatch)
    disk.capacity = 0
    async with run_writer(directory) as log:
        write_holds(log, 2)
        assert get_seqs(await read_pipe_records(pipe, 2)) == [1, 2]
        disk.capacity = math.inf
        await commit_holds(log)
        assert get_seqs(await read_pipe_records(pipe, 1)) == [3]


async def test_retention_frees_a_full_disk_and_then_records_it(directory, monkeypatch):
    async with run_writer(directory) as log:
        await commit_holds(log, 200)
    [large] = directory.iterdir()
    Disk(directory, monkeypatch).capacity = get_directory_size(directory)
    async with run_writer(directory, max_size=SMALL_LOG_BYTES) as log:
        await commit_holds(log)
        assert await log.commit(30)
    assert [record["file"]["name"] for record in read_records(directory, "log_removed")] == [large.name]


async def test_what_failed_to_sync_is_written_again_in_another_file(directory, monkeypatch):
    fsync = os.fsync

    def fail_once(_):
        monkeypatch.setattr(os, "fsync", fsync)
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    async with run_writer(directory) as log:
        await commit_holds(log)
        monkeypatch.setattr(os, "fsync", fail_once)
        await commit_holds(log, 2)
        assert log.errors == ["Input/output error", None]
    assert [get_seqs(select_records(path.read_text())) for path in sorted(directory.iterdir())] == [
        [1],
        [2, 3],
    ]


async def test_a_disk_that_hangs_is_an_error_until_the_write_returns(directory, pipe, monkeypatch):
    disk_recovered = threading.Event()
    monkeypatch.setattr(writer, "STALL", 0.05)
    monkeypatch.setattr(os, "fsync", lambda _: disk_recovered.wait(30))
    async with run_writer(directory) as log:
        write_holds(log)
        assert "has hung" in await wait_until(lambda: log.error)
        assert not await log.commit(0)
        assert get_seqs(await read_pipe_records(pipe, 1)) == [1]
        disk_recovered.set()
        assert await log.commit(30)
        assert log.error is None


async def test_a_torn_last_line_is_not_modified_and_is_no_break(directory):
    async with run_writer(directory) as log:
        await commit_holds(log, 3)
    [crashed] = directory.iterdir()
    torn = crashed.read_bytes()[:-100]
    crashed.write_bytes(torn)
    async with run_writer(directory) as log:
        await commit_holds(log, 2)
    assert crashed.read_bytes() == torn
    findings = assert_verifies(directory)
    assert f"{crashed}:3: torn" in findings
    assert "4 records in 2 streams: no break" in findings


async def test_a_blocked_reader_delays_no_commit_and_gets_new_records_once_it_reads(
    directory, pipe, monkeypatch, messages
):
    monkeypatch.setattr(background_writer, "BACKLOG", 2**20)
    async with run_writer(directory) as log:
        for _ in range(3):
            await commit_holds(log, 3000)
        assert (len(read_records(directory)), log.errors) == (9000, [])
        assert messages() == [
            "standard output is blocked or closed, so records are written to --audit-log only"
        ]
        assert get_seqs(await read_pipe_records(pipe, 3000)) == list(range(1, 3001))
        await commit_holds(log)
        assert get_seqs(await read_pipe_records(pipe, 1)) == [9001]


async def test_a_reader_that_closes_stops_nothing(directory, pipe, messages):
    pipe.close()

    async def commit_and_get_messages():
        await commit_holds(log)
        return messages()

    async with run_writer(directory) as log:
        assert "blocked or closed" in (await wait_until(commit_and_get_messages))[0]
        assert log.errors == []


@pytest.mark.parametrize("blocking", [True, False])
async def test_with_no_directory_a_blocked_reader_is_an_error_until_it_reads(blocking, pipe, monkeypatch):
    monkeypatch.setattr(writer, "STALL", 0.05)
    os.set_blocking(writer.sys.stdout.fileno(), blocking)
    async with run_writer(None) as log:
        write_holds(log, 3000)
        assert "has hung" in await wait_until(lambda: log.error)
        assert not await log.commit(0)
        assert get_seqs(await read_pipe_records(pipe, 3000)) == list(range(1, 3001))
        assert await log.commit(30)
        assert log.error is None


async def test_with_no_directory_a_closed_reader_is_an_error(pipe):
    pipe.close()
    async with run_writer(None) as log:
        write_holds(log)
        await wait_until(lambda: log.error, "Broken pipe")
        assert not await log.commit(0)


async def test_with_no_directory_a_full_disk_repeats_and_truncates_nothing(tmp_path, to_stdout, monkeypatch):
    disk, path = Disk(tmp_path, monkeypatch), tmp_path / "stdout"
    disk.capacity = 1000
    with path.open("wb") as file:
        to_stdout(file)
        async with run_writer(None) as log:
            write_holds(log, 3)
            await wait_until(lambda: log.error, DISK_FULL_ERROR)
            disk.capacity = math.inf
            await commit_holds(log)
    assert get_seqs(select_records(path.read_text())) == [1, 2, 3, 4]


PROGRAM = """
import asyncio, sys, structlog
from pathlib import Path
from mkgc.runtime import tasks
from mkgc.telemetry.logs import configure
from tests.audit.writing import write_holds, run_writer

async def main():
    configure("info", "json")
    async with run_writer(Path(sys.argv[1]) if sys.argv[1] else None) as log:
        for _ in range(10):
            write_holds(log, 300)
            for _ in range(100):
                structlog.get_logger().info("the audit log is busy", seq=1)
                await asyncio.sleep(0)
            await log.commit(float(sys.argv[2]))

tasks.run(main)
"""


def start_writer_process(directory, timeout, pytestconfig, **streams):
    command = [sys.executable, "-c", PROGRAM, directory or "", str(timeout)]
    return subprocess.Popen(command, cwd=pytestconfig.rootpath, **streams)


@pytest.mark.parametrize("with_files", [True, False])
def test_a_blocked_reader_does_not_block_process_exit(with_files, directory, pytestconfig):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with start_writer_process(with_files and directory, 0.05, pytestconfig, **streams) as process:
        try:
            assert process.wait(30) == 0
        finally:
            process.kill()
        assert process.stdout.read().endswith(b"}\n")


def test_records_and_log_lines_that_share_a_pipe_are_not_interleaved(tmp_path, pytestconfig):
    with start_writer_process(
        None, 30, pytestconfig, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, bufsize=0
    ) as process:
        mixed = write_lines(tmp_path / "mixed", iter(lambda: process.stdout.read(16), b""))
    result = run_audit(mixed, "--verify")
    assert "3,000 records in 1 stream: no break" in result.stdout
    assert "damaged" not in result.stderr
    assert "lines of other text" in result.stderr


def test_a_permission_error_names_the_owner_and_the_mode(directory, monkeypatch):
    def deny(**_):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    directory.mkdir(0o700)
    monkeypatch.setattr("tempfile.TemporaryFile", deny)
    with pytest.raises(SettingsError, match=rf"owned by {os.geteuid()}:\d+ with mode 0700, and mkgc runs as"):
        Files(directory, "A", DAY, SMALL_LOG_BYTES)


async def test_a_single_pass_removes_no_file(directory):
    async with run_writer(directory) as log:
        await commit_holds(log)
    [old_file] = directory.iterdir()
    set_file_age(old_file, 1000)
    async with run_writer(directory, max_size=1, apply_retention=False) as log:
        await commit_holds(log, 3)
        await assert_remains(old_file.exists, True, seconds=0.2)
    assert not read_records(directory, "log_removed")


async def test_the_copy_on_standard_output_can_be_disabled(directory, tmp_path, to_stdout):
    with (tmp_path / "stdout").open("wb") as file:
        to_stdout(file)
        async with run_writer(directory, copy_to_stdout=False) as log:
            await commit_holds(log)
    assert (len(read_records(directory)), (tmp_path / "stdout").read_bytes()) == (1, b"")


async def write_stream(directory, **options):
    async with run_writer(directory, **options) as log:
        log.write(Event.STARTED)
        await commit_holds(log, 2)
    await asyncio.sleep(0.002)  # Stream IDs have millisecond resolution.
    return log.stream


def get_links(directory):
    return {record["stream"]: record["previous"] for record in read_records(directory, "started")}


@pytest.mark.parametrize("removed_index", [0, 1])
async def test_removing_a_streams_only_file_is_a_break(removed_index, directory):
    streams = [await write_stream(directory) for _ in range(3)]
    links = get_links(directory)
    assert links[streams[0]] is None
    assert [(links[stream]["stream"], links[stream]["seq"]) for stream in streams[1:]] == [
        (streams[0], 3),
        (streams[1], 3),
    ]
    assert "9 records in 3 streams: no break" in assert_verifies(directory)
    next(directory.glob(f"*{streams[removed_index][-26:]}*")).unlink()
    result = run_audit(directory, "--verify")
    assert result.code == 1
    assert f"missing: previous stream {streams[removed_index]}: seq 1 to 3" in result.stdout


async def test_a_previous_stream_that_retention_removed_is_no_break(directory):
    await write_stream(directory)
    [old_file] = directory.iterdir()
    set_file_age(old_file, 401)
    async with run_writer(directory) as log:
        log.write(Event.STARTED)
        await wait_until(old_file.exists, False)
    assert "retention removed seq 1 to 3" in assert_verifies(directory)


async def test_the_link_skips_empty_files_and_a_torn_line(directory):
    first_stream = await write_stream(directory)
    [path] = directory.iterdir()
    path.write_bytes(path.read_bytes()[:-50])
    write_lines(directory / "mkgc-20990101T000000Z-ZZZ-0000000001.jsonl", [])
    second_stream = await write_stream(directory)
    (directory / "mkgc-20990101T000000Z-ZZZ-0000000001.jsonl").unlink()
    [started] = select_records(next(directory.glob(f"*{second_stream[-26:]}*")).read_text(), "started")
    assert (started["previous"]["stream"], started["previous"]["seq"]) == (first_stream, 2)
    assert_verifies(directory)


async def test_replicas_that_start_together_form_one_chain_and_keep_writing(directory):
    barrier = threading.Barrier(4)

    async def run_replica():
        async with run_writer(directory) as log:
            barrier.wait(30)
            log.write(Event.STARTED)
            await commit_holds(log)
            barrier.wait(30)
            await commit_holds(log)

    await asyncio.gather(*(asyncio.to_thread(asyncio.run, run_replica()) for _ in range(4)))
    await asyncio.sleep(0.002)
    last_stream = await write_stream(directory)
    links = get_links(directory)
    assert sorted(link["stream"] for link in links.values() if link) == sorted(links.keys() - {last_stream})
    assert "15 records in 5 streams: no break" in assert_verifies(directory)


async def test_files_removed_by_hand_after_retention_are_missing(directory, clock):
    async with run_writer(directory) as log:
        for _ in range(4):
            clock.now += DAY
            await commit_holds(log, 10)
    first, second, third, _ = sorted(directory.iterdir())
    set_file_age(first, 401)
    async with run_writer(directory):
        await wait_until(first.exists, False)
    second.unlink()
    third.unlink()
    result = run_audit(directory, "--verify")
    assert result.code == 1
    assert "retention removed seq 1 to 10\n" in result.stdout
    assert f"missing: stream {log.stream}: seq 11 to 30" in result.stdout
