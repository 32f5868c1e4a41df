"""Sorting and grouping of more rows than fit in memory."""

import heapq
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import ExitStack
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from typing import IO, Any
lazy import pickle
lazy import tempfile

import msgspec

from mkgc.audit.query.scratch import translate_scratch_errors

MEMORY_LIMIT = 24 << 20
_ROW_OVERHEAD_BYTES = 500
_BLOCKS_PER_RUN = 512

type PackedRows = list[tuple[Any, bytes]]
"""Encoded lists of rows, each with its partition key."""


class ExternalSorter[Row: tuple[Any, ...]](ExitStack):
    """Spills sorted runs to a temporary file, and merges them. Rows that arrive in order form one run."""

    def __init__(self) -> None:
        super().__init__()
        self._rows: list[Row] = []
        self._size = 0
        self._runs: list[tuple[int, int]] = []
        self._last_row: Row | None = None

    def add_rows(self, rows: list[Row], payload_bytes: int = 0) -> None:
        """`payload_bytes` is the total size of the long values in `rows`."""
        self._rows += rows
        self._size += payload_bytes + len(rows) * _ROW_OVERHEAD_BYTES
        if self._size > MEMORY_LIMIT:
            self._spill_run()

    def __iter__(self) -> Iterator[Row]:
        self._rows.sort()
        if self._runs and self._rows:
            self._spill_run()
        return heapq.merge(*(self._read_run(*run) for run in self._runs)) if self._runs else iter(self._rows)

    @cached_property
    def _file(self) -> IO[bytes]:
        return self.enter_context(tempfile.TemporaryFile(buffering=0))

    def _spill_run(self) -> None:
        rows, self._rows, self._size = self._rows, [], 0
        rows.sort()
        block_size = len(rows) // _BLOCKS_PER_RUN + 1
        with translate_scratch_errors():
            start = self._file.tell()
            if self._last_row is not None and self._last_row <= rows[0]:
                start, _ = self._runs.pop()
            with open(self._file.fileno(), "wb", closefd=False) as file:
                for index in range(0, len(rows), block_size):
                    pickle.dump(rows[index : index + block_size], file)
        self._runs.append((start, self._file.tell()))
        self._last_row = rows[-1]

    def _read_run(self, offset: int, end: int) -> Iterator[Row]:
        while offset < end:
            self._file.seek(offset)
            block = pickle.load(self._file)
            offset = self._file.tell()
            yield from block


class Shuffle[Row](ExternalSorter[tuple[Any, bytes]]):
    """Groups rows by partition key. Rows stay encoded, so child processes do all per-row work."""

    def __init__(self, row_type: type[Row]) -> None:
        super().__init__()
        self._decode_rows = msgspec.msgpack.Decoder(list[row_type]).decode  # type: ignore[valid-type]

    def pack_rows(self, keys: Iterable[Hashable], rows: Iterable[Row]) -> PackedRows:
        rows_by_key = defaultdict(list)
        for key, row in zip(keys, rows, strict=True):
            rows_by_key[key].append(row)
        return [(key, msgspec.msgpack.encode(group)) for key, group in rows_by_key.items()]

    def add_packed_rows(self, packed_rows: PackedRows) -> None:
        self.add_rows(packed_rows, sum(len(data) for _, data in packed_rows))

    def iterate_partitions(self) -> Iterator[PackedRows]:
        """Yield the partitions in key order."""
        return (list(partition) for _, partition in groupby(self, itemgetter(0)))

    def unpack_rows(self, partition: PackedRows) -> list[Row]:
        rows: list[Row] = []
        for _, data in partition:
            rows += self._decode_rows(data)
        return rows
