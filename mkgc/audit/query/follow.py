"""--follow: the existing records of the sources, then each new one."""

import os
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from queue import Queue
from threading import Thread
from typing import NamedTuple

from mkgc.audit.query.reader import Batch, ReadStatistics, RecordReader
from mkgc.audit.query.sources import CHUNK_BYTES, Source, is_gzip, read_chunks
from mkgc.errors import MkgcError

_POLL_INTERVAL = 0.25


class IntegerSet:
    """A set of integers, stored as sorted half-open ranges."""

    def __init__(self) -> None:
        self._bounds: list[int] = []  # start, end, start, end...

    def add(self, number: int) -> bool:
        """Return whether `number` is new."""
        bounds = self._bounds
        index = bisect_right(bounds, number)
        if index % 2:
            return False
        joins_left = index > 0 and bounds[index - 1] == number
        joins_right = index < len(bounds) and bounds[index] == number + 1
        bounds[index - joins_left : index + joins_right] = [number, number + 1][joins_left : 2 - joins_right]
        return True


class _FileCursor(NamedTuple):
    inode: int
    offset: int
    reader: RecordReader


class Follower:
    def __init__(self, list_sources: Callable[[], list[Source]]) -> None:
        self.statistics = ReadStatistics()
        self._list_sources = list_sources
        self._cursors: dict[Source, _FileCursor] = {}
        self._pipe_threads: dict[Source, Thread] = {}
        self._pipe_queue: Queue[tuple[Batch, ReadStatistics] | MkgcError] = Queue(maxsize=16)
        self._seen_seqs: defaultdict[str, IntegerSet] = defaultdict(IntegerSet)

    def poll_sources(self) -> Iterator[Iterator[Batch]]:
        """Yield the new records of each poll. Return only when every source is a closed pipe."""
        while True:
            sources = self._list_sources()
            yield (self._select_new_records(*item) for item in self._read_sources(sources))
            self._cursors = {source: self._cursors[source] for source in sources if source in self._cursors}
            all_closed = all(
                source in self._pipe_threads and not self._pipe_threads[source].is_alive()
                for source in sources
            )
            if self._pipe_queue.empty():
                if sources and all_closed:
                    return
                time.sleep(_POLL_INTERVAL)

    def _select_new_records(self, batch: Batch, statistics: ReadStatistics) -> Batch:
        for corrupt_record in self.statistics.merge(statistics):
            corrupt_record.print_warning()
        return batch.select([self._seen_seqs[record.stream].add(record.seq) for record in batch.records])

    def _read_sources(self, sources: Iterable[Source]) -> Iterator[tuple[Batch, ReadStatistics]]:
        for source in sources:
            if source.is_file:
                try:
                    yield from self._read_appended_data(source)
                except MkgcError:
                    if source.is_file:  # Otherwise retention has just removed it.
                        raise
            elif source not in self._pipe_threads and (source.path is None or source.path.exists()):
                self._pipe_threads[source] = Thread(target=self._read_pipe, args=[source], daemon=True)
                self._pipe_threads[source].start()
        for _ in range(self._pipe_queue.qsize()):
            item = self._pipe_queue.get()
            if isinstance(item, MkgcError):
                raise item
            yield item

    def _read_appended_data(self, source: Source) -> Iterator[tuple[Batch, ReadStatistics]]:
        with source.open() as file:
            status, cursor = os.fstat(file.fileno()), self._cursors.get(source)
            if cursor and (cursor.inode, cursor.offset) == (status.st_ino, status.st_size):
                return
            if not cursor or cursor.inode != status.st_ino or cursor.offset > status.st_size or is_gzip(file):
                cursor = _FileCursor(status.st_ino, 0, RecordReader(source.name))
            if is_gzip(file):
                batches = cursor.reader.read_batches(read_chunks(file))
            else:
                # An unterminated line stays in the reader until the writer completes it.
                file.seek(cursor.offset)
                batches = map(cursor.reader.feed, iter(partial(file.read, CHUNK_BYTES), b""))
            yield from _attach_statistics(batches, cursor.reader)
            self._cursors[source] = cursor._replace(offset=file.tell())

    def _read_pipe(self, source: Source) -> None:
        try:
            with source.open() as file:
                reader = RecordReader(source.name)
                for item in _attach_statistics(reader.read_batches(read_chunks(file)), reader):
                    self._pipe_queue.put(item)
        except MkgcError as error:
            self._pipe_queue.put(error)


def _attach_statistics(
    batches: Iterable[Batch], reader: RecordReader
) -> Iterator[tuple[Batch, ReadStatistics]]:
    for batch in batches:
        statistics, reader.statistics = reader.statistics, ReadStatistics()
        yield batch, statistics
