"""Decodes the bytes of a source into batches of records, and accounts for every other line."""

import io
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import compress
from operator import attrgetter
from typing import Annotated, NamedTuple
lazy import gzip

import msgspec
from msgspec import Meta, Struct

from mkgc.audit.query.extractor import RECORD_START, Candidate, RecordExtractor, is_record_fragment
from mkgc.audit.record import MAX_LINE_BYTES, MAX_SEQ, Record
from mkgc.errors import MkgcError
from mkgc.text import escape_control_characters, pluralize

MAX_LISTED = 100
"""The number of corrupt records, or of findings of one type, that are listed individually."""

_Time = Annotated[datetime, Meta(tz=True)]
_Times = list[_Time]
_MIN_TIME, _MAX_TIME = datetime(1971, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)
_DECODE_ERRORS = (ValueError, RecursionError)
_get_time = attrgetter("time")
decode_record = msgspec.json.Decoder(Record).decode


class RecordHeader(Struct, gc=False):
    """The required fields of a Record. Decoding it checks the JSON syntax of all other fields."""

    audit: int
    time: _Time
    stream: str
    seq: Annotated[int, Meta(ge=0, le=MAX_SEQ)]
    event: str


HEADER_DECODER = msgspec.json.Decoder(RecordHeader)


class Batch(Struct):
    """Parallel sequences, with one item for each record."""

    records: list[Record]
    times: list[datetime]
    lines: list[bytes]
    """The JSON text, possibly with surrounding whitespace."""
    positions: Sequence[int]
    """Line numbers, added to the reader's `start_position`."""
    nested_count: int = 0
    """The number of records that were nested in other text, before any filter."""

    def select(self, mask: Sequence[object]) -> Batch:
        return Batch(
            list(compress(self.records, mask)),
            list(compress(self.times, mask)),
            list(compress(self.lines, mask)),
            list(compress(self.positions, mask)),
        )


class CorruptRecord(NamedTuple):
    source_name: str
    line_number: int
    cause: str
    is_truncated: bool

    def print_warning(self) -> None:
        print_warning(f"{self.source_name}:{self.line_number}: damaged record: {self.cause}")


class ReadStatistics(Struct):
    line_count: int = 0
    record_count: int = 0
    skipped_line_count: int = 0
    corrupt_count: int = 0
    truncated_count: int = 0
    """The part of `corrupt_count` that is truncated."""
    corrupt_records: list[CorruptRecord] = []
    """The first MAX_LISTED."""

    def add_corrupt_record(self, corrupt_record: CorruptRecord) -> None:
        self.corrupt_count += 1
        self.truncated_count += corrupt_record.is_truncated
        if len(self.corrupt_records) < MAX_LISTED:
            self.corrupt_records.append(corrupt_record)

    def merge(self, other: ReadStatistics, line_offset: int = 0) -> list[CorruptRecord]:
        """Add `other`, whose line numbers start after `line_offset`. Return the newly listed records."""
        self.line_count += other.line_count
        self.record_count += other.record_count
        self.skipped_line_count += other.skipped_line_count
        self.corrupt_count += other.corrupt_count
        self.truncated_count += other.truncated_count
        listed = other.corrupt_records[: MAX_LISTED - len(self.corrupt_records)]
        listed = [item._replace(line_number=item.line_number + line_offset) for item in listed]
        self.corrupt_records += listed
        return listed

    def describe_omissions(self) -> list[str]:
        notes = []
        if self.corrupt_count:
            suffix = f" The first {MAX_LISTED} are listed." if self.corrupt_count > MAX_LISTED else ""
            notes.append(f"{pluralize(self.corrupt_count, 'damaged record')} could not be read.{suffix}")
        if self.skipped_line_count:
            notes.append(f"Skipped {pluralize(self.skipped_line_count, 'line')} of other text.")
        return notes


def print_warning(message: str) -> None:
    print("mkgc:", escape_control_characters(message), file=sys.stderr)


def parse_record_time(text: str) -> datetime:
    with suppress(ValueError):
        time: datetime = msgspec.convert(text, _Time)
        if _are_in_range([time]):
            return time
    raise ValueError(f'"{text}" is not an RFC 3339 time from 1971 to 9998')


def _are_in_range(times: list[datetime]) -> bool:
    return min(times) >= _MIN_TIME and max(times) < _MAX_TIME


def decode_projections[T: RecordHeader](lines: bytes, decoder: msgspec.json.Decoder[T]) -> list[T]:
    """Decode only some fields of each record. Return nothing if `lines` has anything but valid records."""
    try:
        # The decoder does not validate the UTF-8 of the fields that it skips.
        if not lines.isascii():
            lines.decode()
        projections = decoder.decode_lines(lines)
        return projections if _are_in_range(list(map(_get_time, projections))) else []
    except _DECODE_ERRORS:
        return []


class RecordReader:
    """An incremental decoder for one source, or for one segment of it."""

    def __init__(self, source_name: str, start_position: int = 0) -> None:
        self.statistics = ReadStatistics()
        self._source_name = source_name
        self._start_position = self._position = start_position
        self._partial_line = bytearray()
        self._extractor = RecordExtractor()

    def read_batches(self, chunks: Iterable[bytes]) -> Iterator[Batch]:
        """Decode `chunks`, which extend to the end of the source or segment."""
        try:
            yield from map(self.feed, chunks)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            cause = f"the gzip data is truncated or corrupt, and the rest is lost ({error})"
            self._add_corrupt_record(self._position + 1, cause, is_truncated=False)
        else:
            if self._partial_line:
                yield self.feed(b"\n")
        yield self._decode_mixed_lines([], at_end=True)

    def feed(self, chunk: bytes) -> Batch:
        """Decode the lines that `chunk` terminates."""
        if len(self._partial_line) > MAX_LINE_BYTES:
            raise MkgcError(
                f"{self._source_name}:{self._position - self._start_position + 1}: the line is over "
                f"{MAX_LINE_BYTES >> 20} MiB. Omit the file, or reformat it with one record per line."
            )
        # Several times faster than bytes.split.
        lines = io.BytesIO(chunk).readlines()
        partial_line = lines.pop() if lines and not chunk.endswith(b"\n") else b""
        if not lines:
            self._partial_line += partial_line
            return Batch([], [], [], [])
        lines[0] = b"".join((self._partial_line, lines[0]))
        self._partial_line = bytearray(partial_line)
        try:
            batch = self._decode_record_lines(lines)
        except _DECODE_ERRORS:
            batch = self._decode_mixed_lines(lines)
        self._position += len(lines)
        self.statistics.line_count += len(lines)
        return batch

    def _decode_record_lines(self, lines: list[bytes]) -> Batch:
        """The fast path. Raise ValueError unless every line is one valid record."""
        if self._extractor.is_inside_document:
            raise ValueError
        records = list(map(decode_record, lines))
        times = msgspec.convert(list(map(_get_time, records)), _Times)
        if not _are_in_range(times):
            raise ValueError
        self.statistics.record_count += len(lines)
        return Batch(records, times, lines, range(self._position + 1, self._position + 1 + len(lines)))

    def _decode_mixed_lines(self, lines: list[bytes], *, at_end: bool = False) -> Batch:
        positions: list[int] = []
        batch, extractor = Batch([], [], [], positions), self._extractor

        def add_record(text: bytes, position: int) -> None:
            record = decode_record(text)
            batch.times.append(parse_record_time(record.time))
            batch.records.append(record)
            batch.lines.append(text)
            positions.append(position)

        def add_candidates(candidates: list[Candidate]) -> None:
            for text, position, is_truncated in candidates:
                try:
                    add_record(text, position)
                    batch.nested_count += 1
                except RecursionError:
                    self._add_corrupt_record(position, "it is nested too deeply", is_truncated=False)
                except ValueError as error:
                    cause = "it is truncated" if is_truncated else str(error)
                    self._add_corrupt_record(position, cause, is_truncated=is_truncated)

        for position, line in enumerate(lines, self._position + 1):
            # After a power failure, data that had not reached the disk can read as zeros.
            line = line.rstrip().rstrip(b"\0")
            try:
                # The text before the brace is a byte order mark, or kubectl's prefix and timestamp.
                add_record(line[max(line.find(RECORD_START), 0) :], position)
            except _DECODE_ERRORS:
                add_candidates(extractor.feed_line(line.removeprefix(b"\xef\xbb\xbf"), position))
            else:
                if is_record_fragment(prefix := line[: -len(batch.lines[-1])]):
                    add_candidates(extractor.feed_line(prefix, position))
                if extractor.is_inside_document:
                    add_candidates(extractor.end_document())
        if at_end:
            add_candidates(extractor.end_document())
        self.statistics.record_count += len(positions)
        self.statistics.skipped_line_count += extractor.skipped_line_count
        extractor.skipped_line_count = 0
        return batch

    def _add_corrupt_record(self, position: int, cause: str, *, is_truncated: bool) -> None:
        line_number = position - self._start_position
        self.statistics.add_corrupt_record(CorruptRecord(self._source_name, line_number, cause, is_truncated))
