"""Temporary files, for data that does not fit in memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
lazy from tempfile import TemporaryDirectory

from mkgc.errors import MkgcError


@contextmanager
def translate_scratch_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MkgcError(
            f"cannot write a temporary file: {error.strerror}. "
            "Set TMPDIR to a directory with enough free space for the log."
        ) from None


@contextmanager
def create_scratch_directory() -> Iterator[Path]:
    with translate_scratch_errors():
        directory = TemporaryDirectory(prefix="mkgc-audit-")
    with directory as name:
        yield Path(name)
