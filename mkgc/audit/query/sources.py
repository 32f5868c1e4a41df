"""Files, directories and standard input, as chunks of bytes."""

import io
import os
import re
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple
lazy import gzip

from mkgc.audit.query.scratch import translate_scratch_errors
from mkgc.audit.record import MAX_LINE_BYTES
from mkgc.errors import MkgcError, SettingsError

CHUNK_BYTES = 1 << 16
"""Larger chunks are slower to allocate, and do not fit the CPU cache."""
_LOG_NAME = re.compile(r"[^.].*\.(jsonl|ndjson|json|log|txt|csv|gz)([.-].*)?", re.IGNORECASE)


class Source(NamedTuple):
    name: str
    path: Path | None
    """None for standard input."""

    @property
    def is_file(self) -> bool:
        """False for a pipe, which can be read only once."""
        return self.path is not None and self.path.is_file()

    @contextmanager
    def open(self) -> Iterator[io.BufferedReader]:
        try:
            if self.path is None:
                yield open_standard_input()
            else:
                with self.path.open("rb") as file:
                    yield file
        except OSError as error:
            raise _create_read_error(self.name, error) from None

    def copy_to(self, directory: Path) -> Source:
        path = directory / "copy"
        with self.open() as file, translate_scratch_errors(), path.open("wb") as copy:
            shutil.copyfileobj(file, copy)
        return Source(self.name, path)


@cache
def open_standard_input() -> io.BufferedReader:
    # Not sys.stdin.buffer: the interpreter aborts at exit if a --follow thread holds that buffer's lock.
    return open(sys.stdin.fileno(), "rb", closefd=False)


def is_gzip(file: io.BufferedReader) -> bool:
    # Only the first magic byte: a pipe may not have delivered the second yet, and no text starts with it.
    return file.peek(1).startswith(b"\x1f")


def read_chunks(file: io.BufferedReader) -> Iterator[bytes]:
    """Read `file` to its end, decompressing it if necessary."""
    return iter(partial((gzip.GzipFile(fileobj=file) if is_gzip(file) else file).read1, CHUNK_BYTES), b"")


def read_range(file: io.BufferedReader, start: int, end: int) -> Iterator[bytes]:
    """Read from offset `start` to `end`, in chunks that end at line boundaries."""
    file.seek(start)
    while chunk := file.read(min(CHUNK_BYTES, end - file.tell())):
        yield chunk + file.readline(end - file.tell())


def align_to_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Move the chunk boundaries to line boundaries, except within a line of over MAX_LINE_BYTES."""
    partial_line = bytearray()
    for chunk in chunks:
        end = len(chunk) if len(partial_line) > MAX_LINE_BYTES else chunk.rfind(b"\n") + 1
        if end:
            yield b"".join((partial_line, memoryview(chunk)[:end]))
            partial_line.clear()
        partial_line += chunk[end:]
    yield bytes(partial_line)


def find_sources(paths: Iterable[Path]) -> list[Source]:
    sources = []
    for path in paths:
        if str(path) == "-":
            sources.append(Source("standard input", None))
        elif stat.S_ISDIR(mode := _get_mode(path)):
            sources += [Source(str(file), file) for file in sorted(_find_logs(path))]
        elif mode:
            sources.append(Source(str(path), path))
        else:
            raise SettingsError(
                f"{path} does not exist. Pass a file, a directory, - for standard input, or --from-cluster."
            )
    return list(dict.fromkeys(sources))


def _find_logs(directory: Path) -> Iterator[Path]:
    def raise_list_error(error: OSError) -> None:
        # Only root may read the lost+found directory of a volume.
        if Path(error.filename).name != "lost+found":
            raise MkgcError(
                f"cannot list {error.filename}: {error.strerror}. Check its permissions, or pass the files."
            )

    for parent, _, names in os.walk(directory, onerror=raise_list_error):
        paths = (Path(parent, name) for name in names if _LOG_NAME.fullmatch(name))
        yield from (path for path in paths if stat.S_ISREG(_get_mode(path)))


def _get_mode(path: Path) -> int:
    """Return 0 if `path` does not exist. Unlike Path.is_file, raise if access is denied."""
    try:
        return path.stat().st_mode
    except FileNotFoundError:
        return 0
    except OSError as error:
        raise _create_read_error(str(path), error) from None


def _create_read_error(name: str, error: OSError) -> MkgcError:
    return MkgcError(f"cannot read {name}: {error.strerror}. Check its permissions, or omit the path.")
