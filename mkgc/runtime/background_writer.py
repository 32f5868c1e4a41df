"""Non-blocking writes to standard output and standard error, whose readers can stall or exit."""

import os
import select
import threading
from collections import deque

BACKLOG = 16 * 2**20


def write_next_lines(fd: int, lines: bytes, start: int) -> int:
    """Write the next lines from offset `start`, and return the number of bytes written."""
    # Writes of up to PIPE_BUF bytes are atomic, so under 2>&1 no log line is interleaved with a record.
    end = lines.rfind(b"\n", start, start + select.PIPE_BUF) + 1 or lines.find(b"\n", start) + 1 or len(lines)
    while True:
        try:
            return os.write(fd, lines[start:end])
        except BlockingIOError:
            select.select([], [fd], [])


class BackgroundWriter:
    """Writes to `fd` from a dedicated thread. Drops data while more than BACKLOG bytes are queued."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._queue: deque[bytes] = deque()
        self._queued_bytes = 0
        self._condition = threading.Condition()
        self._failing = False
        threading.Thread(target=self._write_queued_data, name=f"writer {fd}", daemon=True).start()

    def offer(self, data: bytes) -> bool:
        """Enqueue `data`. Returns False if it was dropped, or if the last write failed."""
        with self._condition:
            if self._queued_bytes > BACKLOG:
                return False
            self._queue.append(data)
            self._queued_bytes += len(data)
            self._condition.notify_all()
            return not self._failing

    def drain(self, timeout: float) -> None:
        """Wait until the queue is empty, or until no byte was written for `timeout` seconds."""
        with self._condition:
            while self._queued_bytes and self._condition.wait(timeout):
                pass

    def _write_queued_data(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._queue)
                data = self._queue.popleft()
            offset = 0
            while offset < len(data):
                try:
                    byte_count, failing = write_next_lines(self._fd, data, offset), False
                except OSError:
                    # Later data is still attempted, because an error such as ENOSPC can be temporary.
                    byte_count, failing = len(data) - offset, True
                offset += byte_count
                with self._condition:
                    self._queued_bytes -= byte_count
                    self._failing = failing
                    self._condition.notify_all()
