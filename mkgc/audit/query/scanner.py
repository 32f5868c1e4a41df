"""Splits the sources into segments, and applies a function to the records of each, in parallel."""

import copy
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, pairwise
from typing import NamedTuple

from mkgc.audit.query.extractor import CONTINUATION_BYTES
from mkgc.audit.query.parallel import map_in_processes
from mkgc.audit.query.reader import MAX_LISTED, Batch, ReadStatistics, RecordReader
from mkgc.audit.query.sources import CHUNK_BYTES, Source, is_gzip, read_chunks, read_range

SEGMENT_BYTES = 4 << 20
MIN_PARALLEL_BYTES = 16 << 20
"""Smaller inputs are decoded faster than child processes start."""
_PARTITION_BYTES = 16 << 20
_TYPICAL_RECORD_BYTES = 700
_LINE_BITS = 40
_DOCUMENT_START = re.compile(rb"\n[^%b]" % re.escape(CONTINUATION_BYTES))


class Segment(NamedTuple):
    source: Source
    byte_range: tuple[int, int] | None
    """None for a source that must be read sequentially: a pipe, gzip data, or one large JSON document."""

    def read_chunks(self) -> Iterator[bytes]:
        with self.source.open() as file:
            yield from read_range(file, *self.byte_range) if self.byte_range else read_chunks(file)


class Scanner:
    """A position is a segment index and a line number in one integer. Positions sort in input order."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources = sources
        self.segments = [segment for source in sources for segment in _split_source(source)]
        self.statistics = ReadStatistics()
        """Of the last scan, as is `sources_without_records`."""
        self.sources_without_records: list[Source] = []
        self._line_counts: dict[int, int] = {}
        self._line_offsets: dict[int, int] = {}
        ranges = [segment.byte_range for segment in self.segments]
        self._size = sum(end - start for start, end in filter(None, ranges))
        self.partition_count = max(self._size // _PARTITION_BYTES, 1 if all(ranges) else 128)
        """The number of partitions into which a Shuffle must split this input for each to fit in memory."""

    def get_source(self, position: int) -> Source:
        return self.segments[get_segment_index(position)].source

    def get_line_number(self, position: int) -> int:
        index, line_number = divmod(position, 1 << _LINE_BITS)
        return self._get_line_offset(index) + line_number

    def map[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Call `function` in child processes if the input is large, so it must have no side effects."""
        return map_in_processes(function, items) if self._is_large else map(function, items)

    def scan[R](
        self, function: Callable[[Iterator[Batch]], R], skipped_record_counts: Mapping[int, int] = {}
    ) -> Iterator[R]:
        """Yield `function` of each group of about SEGMENT_BYTES of batches, which it must consume.

        `skipped_record_counts` has, by index, the segments that an earlier pass has handled and found valid.
        """

        def create_reader(index: int) -> RecordReader:
            return RecordReader(self.segments[index].source.name, index << _LINE_BITS)

        def scan_range(index: int) -> tuple[R, ReadStatistics]:
            reader = create_reader(index)
            return function(reader.read_batches(self.segments[index].read_chunks())), reader.statistics

        def add_statistics(index: int, statistics: ReadStatistics) -> None:
            self._line_counts[index] = statistics.line_count
            is_listed = statistics.corrupt_count and self.statistics.corrupt_count < MAX_LISTED
            self.statistics.merge(statistics, self._get_line_offset(index) if is_listed else 0)
            if statistics.record_count:
                sources_with_records.add(self.segments[index].source)

        self.statistics = ReadStatistics(record_count=sum(skipped_record_counts.values()))
        sources_with_records = {self.segments[index].source for index in skipped_record_counts}
        indexes = [index for index in range(len(self.segments)) if index not in skipped_record_counts]
        ranges = [index for index in indexes if self.segments[index].byte_range]
        results = self.map(scan_range, ranges) if len(ranges) > 2 else map(scan_range, ranges)
        for index, (result, statistics) in zip(ranges, results, strict=True):
            add_statistics(index, statistics)
            yield result
        for index in indexes:
            if not self.segments[index].byte_range:
                reader = create_reader(index)
                batches = reader.read_batches(self.segments[index].read_chunks())
                for first_batch in batches:
                    yield function(chain([first_batch], islice(batches, SEGMENT_BYTES // CHUNK_BYTES)))
                add_statistics(index, reader.statistics)
        self.sources_without_records = [
            source for source in self.sources if source not in sources_with_records
        ]

    def rescan[R](self, function: Callable[[Iterator[Batch]], R], indexes: set[int]) -> Iterator[R]:
        """Like `scan`, but only for the segments at `indexes`, and without changing `statistics`."""
        return copy.copy(self).scan(
            function, {index: 0 for index in range(len(self.segments)) if index not in indexes}
        )

    @property
    def _is_large(self) -> bool:
        return max(self._size, self.statistics.record_count * _TYPICAL_RECORD_BYTES) >= MIN_PARALLEL_BYTES

    def _get_line_offset(self, index: int) -> int:
        """Return the number of lines that precede segment `index` in its source."""
        if index not in self._line_offsets:
            first_index = index
            while first_index and self.segments[first_index - 1].source == self.segments[index].source:
                first_index -= 1
            self._line_offsets[index] = sum(map(self._count_lines, range(first_index, index)))
        return self._line_offsets[index]

    def _count_lines(self, index: int) -> int:
        if index not in self._line_counts:
            self._line_counts[index] = sum(
                len(io.BytesIO(chunk).readlines()) for chunk in self.segments[index].read_chunks()
            )
        return self._line_counts[index]


def get_segment_index(position: int) -> int:
    return position >> _LINE_BITS


def _split_source(source: Source) -> list[Segment]:
    if not source.is_file:
        return [Segment(source, None)]
    with source.open() as file:
        if is_gzip(file):
            return [Segment(source, None)]
        size = os.fstat(file.fileno()).st_size
        offsets = [0]
        while offsets[-1] + SEGMENT_BYTES + CHUNK_BYTES < size:
            start = file.seek(offsets[-1] + SEGMENT_BYTES)
            if not (match := _DOCUMENT_START.search(file.read(CHUNK_BYTES))):
                return [Segment(source, None)]
            offsets.append(start + match.start() + 1)
    return [Segment(source, byte_range) for byte_range in pairwise([*offsets, size])]
