"""The audit log writer. It commits records in groups, off the event loop."""

import asyncio
import os
import socket
import sys
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any

import anyio
import msgspec
import structlog

from mkgc.audit.files import EncodedRecord, Files
from mkgc.audit.record import FORMAT, Event, Record, compute_digest
from mkgc.runtime.background_writer import BackgroundWriter, write_next_lines
from mkgc.runtime.tasks import Notifier, run_until_first_completes

log = structlog.get_logger()

RETRY_INTERVAL = 1.0
STALL = 5.0
"""Write timeout in seconds: a slower write counts as failed until it returns."""
RETENTION_INTERVAL = 3600
CROCKFORD_BASE32 = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"

_encode = msgspec.json.Encoder().encode


def generate_stream_id() -> str:
    """Return a ULID, so that stream IDs sort by start time."""
    value = int(time.time() * 1000) << 80 | int.from_bytes(os.urandom(10))
    return "".join(CROCKFORD_BASE32[value >> shift & 31] for shift in range(125, -1, -5))


def format_record_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


class _StandardOutput:
    """The record sink when there is no log directory."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._written_bytes = 0

    def write(self, lines: Sequence[EncodedRecord]) -> None:
        """Write `lines`. A retry with the same `lines` resumes at the first unwritten byte."""
        data = b"".join(line.data for line in lines)
        while self._written_bytes < len(data):
            self._written_bytes += write_next_lines(self._fd, data, self._written_bytes)
        self._written_bytes = 0


class AuditLog:
    """Writes to `files`, with a best-effort copy on standard output, or else to standard output only."""

    def __init__(
        self,
        stream_id: str,
        files: Files | None,
        on_change: Callable[[], None],
        *,
        copy_to_stdout: bool = True,
    ) -> None:
        """`on_change` is called whenever `error` changes. `copy_to_stdout` applies only with `files`."""
        self.stream = f"{socket.gethostname()}/{stream_id}"
        self.error: str | None = None
        """The cause of the current write failure, or None."""
        self._files = files
        stdout = sys.stdout.fileno()
        self._sink = files or _StandardOutput(stdout)
        self._stdout_writer = BackgroundWriter(stdout) if files and copy_to_stdout else None
        self._is_copying = True
        self._on_change = on_change
        self._pending: list[EncodedRecord] = []
        self._seq = self._durable_seq = self._copied_seq = 0
        self._prev: str | None = None
        self._last_time = 0.0
        self._added, self._committed, self._rotated = Notifier(), Notifier(), Notifier()

    def write(self, event: Event, **fields: Any) -> None:
        """Queue a record. A `started` record is linked to the preceding stream in the log directory."""
        if event is Event.STARTED and self._files:
            fields["previous"] = self._files.find_previous_stream()
        self._last_time = max(self._last_time, time.time())
        seq, now = self._seq + 1, format_record_time(self._last_time)
        line = _encode(
            Record(
                audit=FORMAT, time=now, stream=self.stream, seq=seq, prev=self._prev, event=event, **fields
            )
        )
        self._seq, self._prev = seq, compute_digest(line)
        self._pending.append(EncodedRecord(seq, now, line + b"\n"))
        self._added.notify_all()

    async def commit(self, timeout: float | None = None) -> bool:
        """Wait until every record written so far is durable. Return False after `timeout` seconds."""
        seq = self._seq
        await self._committed.wait_until(lambda: self._durable_seq >= seq, timeout)
        return self._durable_seq >= seq

    async def run(self, *, apply_retention: bool = True) -> None:
        try:
            await run_until_first_completes(
                self._commit_groups, self._apply_retention if apply_retention else anyio.sleep_forever
            )
        finally:
            self._copy_to_stdout(self._pending)
            if self._stdout_writer:
                self._stdout_writer.drain(RETRY_INTERVAL)

    async def _commit_groups(self) -> None:
        while True:
            await self._added.wait_until(lambda: self._pending)
            group = self._pending[:]
            timeout_error = f"a write has hung for {STALL:g} s"
            stall_timer = asyncio.get_running_loop().call_later(STALL, self._handle_failure, timeout_error)
            try:
                await anyio.to_thread.run_sync(self._sink.write, group, abandon_on_cancel=True)
            except OSError as error:
                self._handle_failure(error.strerror or str(error))
                stall_timer.cancel()
                await anyio.sleep(RETRY_INTERVAL)
                continue
            finally:
                stall_timer.cancel()
            del self._pending[: len(group)]
            self._durable_seq = group[-1].seq
            self._committed.notify_all()
            self._set_error(None)
            self._copy_to_stdout(group)
            if self._files and self._files.has_rotated:
                self._rotated.notify_all()

    def _handle_failure(self, error: str) -> None:
        self._set_error(error)
        # If mkgc is killed before the disk recovers, this copy is the only one.
        self._copy_to_stdout(self._pending)

    def _copy_to_stdout(self, lines: Sequence[EncodedRecord]) -> None:
        new_lines = [line for line in lines if line.seq > self._copied_seq]
        if not self._stdout_writer or not new_lines:
            return
        self._copied_seq = new_lines[-1].seq
        accepted = self._stdout_writer.offer(b"".join(line.data for line in new_lines))
        if self._is_copying and not accepted:
            log.warning("standard output is blocked or closed, so records are written to --audit-log only")
        self._is_copying = accepted

    def _set_error(self, error: str | None) -> None:
        if error != self.error:
            if error:
                log.error("the audit log cannot be written, so nothing is deleted", error=error)
            else:
                log.info("the audit log can be written again")
            self.error = error
            self._on_change()

    async def _apply_retention(self) -> None:
        recorded_names: set[str] = set()
        while files := self._files:
            expired = await _run_file_operation("list the audit files", files.list_expired) or []
            for file in expired:
                if file.name not in recorded_names:
                    self.write(Event.LOG_REMOVED, file=file)
            recorded_names = {file.name for file in expired}
            if expired:
                # With a timeout: on a full disk, the record needs the space that the removal frees.
                await self.commit(2 * RETRY_INTERVAL)
            for file in expired:
                await _run_file_operation("remove an old audit file", partial(files.remove_file, file))
            await self._rotated.wait_until(lambda: files.has_rotated, RETENTION_INTERVAL)
        await anyio.sleep_forever()


async def _run_file_operation[T](description: str, operation: Callable[[], T]) -> T | None:
    try:
        return await anyio.to_thread.run_sync(operation, abandon_on_cancel=True)
    except OSError as error:
        log.warning(f"cannot {description}", error=str(error))
        return None
