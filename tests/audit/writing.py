"""Runs the log writer during a test, with a simulated disk."""

import asyncio
import errno
import math
import os
from contextlib import asynccontextmanager, suppress

from mkgc.audit.files import Files
from mkgc.audit.record import Event
from mkgc.audit.writer import AuditLog, generate_stream_id
from tests.support.commands import select_records

DAY = 86400


@asynccontextmanager
async def run_writer(directory, *, keep=400 * DAY, max_size=900 * 2**20, apply_retention=True, **options):
    """Without `directory`, standard output is the log. `log.errors` lists each value of `log.error`."""
    stream_id = generate_stream_id()
    files = directory and Files(directory, stream_id, keep, max_size)
    log = AuditLog(stream_id, files, lambda: log.errors.append(log.error), **options)
    log.errors = []
    task = asyncio.create_task(log.run(apply_retention=apply_retention))
    try:
        yield log
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
        if files:
            files.close()


def write_holds(log, count=1):
    for _ in range(count):
        log.write(Event.HELD, evidence="x" * 400)


async def commit_holds(log, count=1):
    write_holds(log, count)
    assert await log.commit(30)


def read_records(directory, event=None):
    """Return the records on disk. Fail on a truncated line within a file."""
    return [
        record
        for path in sorted(directory.glob("*Z-*.jsonl"))
        for record in select_records(path.read_text(), event)
    ]


def get_seqs(records):
    return [record["seq"] for record in records]


def get_directory_size(directory):
    total = 0
    for path in directory.iterdir():
        with suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


class Disk:
    """Limits the files in a directory to `capacity` bytes. As on a real disk, a write can be partial."""

    def __init__(self, directory, monkeypatch):
        self.capacity = math.inf
        real_write = os.write

        def write(fd, data):
            for path in directory.glob("*"):
                with suppress(FileNotFoundError):
                    if os.path.samestat(path.stat(), os.fstat(fd)):
                        free_bytes = min(self.capacity - get_directory_size(directory), len(data))
                        if free_bytes <= 0:
                            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                        data = data[:free_bytes]
            return real_write(fd, data)

        monkeypatch.setattr(os, "write", write)
