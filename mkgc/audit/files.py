"""The audit log's files: rotation, retention and the link between streams. All calls block."""

import errno
import fcntl
import os
import re
import stat
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from mkgc.audit.record import MAX_LINE_BYTES, Record, RecordRef, RemovedFile, compute_digest
from mkgc.errors import SettingsError

FILE_NAME = re.compile(r"mkgc-(?P<day>\d{8})T\d{6}Z-(?P<stream>\w+)-(?P<seq>\d{10,})\.jsonl", re.ASCII)
"""A file holds one stream's records of one UTC day, starting at `seq`."""
FILES_PER_FULL_LOG = 16
DIRECTORY_LOCK_TIMEOUT = 1.0
LINK_CANDIDATE_COUNT = 16
"""The number of most recently created streams that `find_previous_stream` examines."""


def get_default_log_directory() -> Path:
    """Return the directory that `mkgc apply` writes to and `mkgc audit` reads when none is given."""
    state_home = Path(os.environ.get("XDG_STATE_HOME", ""))
    # The XDG specification says to ignore an empty or relative value.
    return (state_home if state_home.is_absolute() else Path.home() / ".local/state") / "mkgc"


class EncodedRecord(NamedTuple):
    seq: int
    time: str
    data: bytes
    """Includes the line terminator."""


class Files:
    """The files of one stream. No other process appends to them, so only a last line can be truncated."""

    def __init__(self, directory: Path, stream_id: str, keep: float, max_size: int) -> None:
        """Retention removes files older than `keep` seconds, and keeps `directory` under `max_size` bytes."""
        self._directory = directory
        self._stream_id = stream_id
        self._max_age = keep
        self._max_size = max_size
        self._max_file_size = max_size // FILES_PER_FULL_LOG
        self._fd: int | None = None
        self._lock_fd: int | None = None
        self._path = Path()
        self._day = ""
        self._size = 0
        self._durable_seq = 0
        self.has_rotated = False
        try:
            directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=directory).close()
        except OSError as error:
            # A full disk is transient: retention may free it.
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                cause = _describe_directory_error(directory, error)
                raise SettingsError(f"--audit-log: cannot write to {directory}: {cause}") from None

    def find_previous_stream(self) -> RecordRef | None:
        """Return the last record of the newest stream that no other stream links to yet.

        The directory stays locked until the next `write` returns, so that replicas that start
        concurrently link to each other instead of to the same stream.
        """
        self._lock_directory()
        paths_by_stream: defaultdict[str, list[Path]] = defaultdict(list)
        for path, match in sorted(self._list_files(), key=lambda item: int(item[1]["seq"])):
            if match["stream"] != self._stream_id:
                paths_by_stream[match["stream"]].append(path)
        candidates = sorted(paths_by_stream.items(), reverse=True)[:LINK_CANDIDATE_COUNT]
        first_records = (_decode_record(_read_line(paths[0], last=False)) for _, paths in candidates)
        linked_streams = {record.previous.stream for record in first_records if record and record.previous}
        for _, paths in candidates:
            for path in reversed(paths):
                line = _read_line(path, last=True)
                if (record := _decode_record(line)) and record.stream not in linked_streams:
                    return RecordRef(record.stream, record.seq, compute_digest(line))
        return None

    def write(self, lines: Sequence[EncodedRecord]) -> None:
        """Append `lines` and sync them to disk. After an error, retry with the same `lines`."""
        lines = [line for line in lines if line.seq > self._durable_seq]
        start = 0
        try:
            while start < len(lines):
                fd = self._open_file_for(lines[start])
                end, free_bytes = start + 1, self._max_file_size - self._size - len(lines[start].data)
                while (
                    end < len(lines)
                    and lines[end].time[:10] == self._day
                    and (free_bytes := free_bytes - len(lines[end].data)) >= 0
                ):
                    end += 1
                self._append(fd, b"".join(line.data for line in lines[start:end]))
                self._durable_seq, start = lines[end - 1].seq, end
        finally:
            self._unlock_directory()

    def list_expired(self) -> list[RemovedFile]:
        """Return the files that exceed the age limit or the size limit, oldest first."""
        self.has_rotated = False
        other_files = []
        for path, _ in self._list_files():
            if path != self._path:
                with suppress(FileNotFoundError):
                    other_files.append((path, path.stat()))
        other_files.sort(key=lambda item: (item[1].st_mtime, item[0].name))
        # Reserve two files: the next one may be opened before this result is applied.
        reserved_bytes = 2 * self._max_file_size
        excess_bytes = sum(status.st_size for _, status in other_files) + reserved_bytes - self._max_size
        expired = []
        for path, status in other_files:
            if (excess_bytes > 0 or status.st_mtime < time.time() - self._max_age) and not _is_locked(path):
                last_record = _decode_record(_read_line(path, last=True))
                end = (last_record.seq, last_record.time) if last_record else ()
                expired.append(RemovedFile(path.name, status.st_size, *end))
                excess_bytes -= status.st_size
        return expired

    def remove_file(self, file: RemovedFile) -> None:
        (self._directory / file.name).unlink(missing_ok=True)

    def close(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            os.close(fd)

    def _list_files(self) -> list[tuple[Path, re.Match[str]]]:
        paths = self._directory.glob("mkgc-*.jsonl")
        return [(path, match) for path in paths if (match := FILE_NAME.fullmatch(path.name))]

    def _lock_directory(self) -> None:
        """Best effort: a hung replica or a file system without locks must not prevent startup."""
        deadline = time.monotonic() + DIRECTORY_LOCK_TIMEOUT
        with suppress(OSError):
            self._lock_fd = os.open(self._directory, os.O_RDONLY)
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    fcntl.flock(self._lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    return
                time.sleep(0.005)

    def _unlock_directory(self) -> None:
        fd, self._lock_fd = self._lock_fd, None
        if fd is not None:
            os.close(fd)

    def _open_file_for(self, line: EncodedRecord) -> int:
        """Return the descriptor to append `line` to, rotating the file if necessary."""
        if self._fd is not None:
            fits = line.time[:10] == self._day and self._size + len(line.data) <= self._max_file_size
            # Data appended to an unlinked file would be lost.
            if fits and os.fstat(self._fd).st_nlink:
                return self._fd
            self.close()
        timestamp = re.sub("[-:]", "", line.time[:19])
        self._path = self._directory / f"mkgc-{timestamp}Z-{self._stream_id}-{line.seq:010}.jsonl"
        self._directory.mkdir(parents=True, exist_ok=True)
        self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o640)
        self._day, self._size, self.has_rotated = line.time[:10], 0, True
        with suppress(OSError):
            fcntl.flock(self._fd, fcntl.LOCK_SH)
        return self._fd

    def _append(self, fd: int, data: bytes) -> None:
        try:
            unwritten = memoryview(data)
            while unwritten:
                unwritten = unwritten[os.write(fd, unwritten) :]
            os.fsync(fd)
            if not self._size:
                _sync_directory(self._directory)
        except OSError:
            # After a failed fsync the file's state is undefined, so the retry opens a new file.
            with suppress(OSError):
                os.ftruncate(fd, self._size) if self._size else self._path.unlink()
            self.close()
            raise
        self._size += len(data)


def _describe_directory_error(directory: Path, error: OSError) -> str:
    if isinstance(error, FileExistsError):
        return "it is not a directory. Pass a writable directory."
    if isinstance(error, PermissionError):
        for path in (directory, *directory.parents):
            with suppress(OSError):
                status = path.stat()
                groups = ",".join(map(str, dict.fromkeys([os.getegid(), *os.getgroups()])))
                return (
                    f"{error.strerror}. {path} is owned by {status.st_uid}:{status.st_gid} with mode "
                    f"{stat.S_IMODE(status.st_mode):04o}, and mkgc runs as {os.geteuid()}:{groups}. "
                    "Change its ownership, or use a volume that supports fsGroup."
                )
    return f"{error.strerror}. Pass a writable directory."


def _read_line(path: Path, *, last: bool) -> bytes:
    """Return the first or last terminated line of `path`, or b"" if the file is empty or unreadable."""
    with suppress(OSError), path.open("rb") as file:
        if not last:
            return file.readline(MAX_LINE_BYTES).removesuffix(b"\n")
        size = file.seek(0, os.SEEK_END)
        for tail_size in (1 << 14, MAX_LINE_BYTES):
            start = file.seek(max(size - tail_size, 0))
            _, separator, line = file.read(tail_size).rpartition(b"\n")[0].rpartition(b"\n")
            if separator or not start:
                return line
    return b""


def _decode_record(line: bytes) -> Record | None:
    try:
        return msgspec.json.decode(line, type=Record)
    except ValueError, RecursionError:
        return None


def _sync_directory(directory: Path) -> None:
    fd = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def _is_locked(path: Path) -> bool:
    """Return whether another mkgc process that shares the directory has `path` open."""
    try:
        with path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
