"""Checks each stream's hash chain, and the links between streams."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from operator import attrgetter
from typing import NamedTuple

import msgspec

from mkgc.audit.query.findings import FindingType, LogFinding
from mkgc.audit.query.gaps import Gap, GapCause, GapClassifier, get_stream_id, match_file_name
from mkgc.audit.query.reader import Batch, parse_record_time
from mkgc.audit.query.scanner import Scanner
from mkgc.audit.query.sorter import PackedRows, Shuffle
from mkgc.audit.query.sources import Source
from mkgc.audit.record import Record, RecordRef, compute_digest

_SEQS_PER_PARTITION = 4096
_FIELD_INDEXES = {field.encode_name: index for index, field in enumerate(msgspec.structs.fields(Record))}


class ChainLink(msgspec.Struct, array_like=True, gc=False):
    """One copy of a record."""

    seq: int
    position: int
    hash: str
    prev: str | None
    time: str
    is_stop: bool
    is_reformatted: bool
    """Whether the line differs in form from what the writer emits, so that `hash` may be wrong."""


class ChainInput(NamedTuple):
    links: PackedRows
    layout_counts: Counter[tuple[Source, str]]
    stream_records: list[tuple[int, Record]]
    """The records that refer to other streams, with their positions."""


class ChainChecker(Shuffle[ChainLink]):
    def __init__(self, scanner: Scanner) -> None:
        super().__init__(ChainLink)
        self.record_count = 0
        """The number of distinct records that `check_streams` has seen."""
        self._scanner = scanner
        self._gaps = GapClassifier(scanner.sources)
        self._layout_counts: Counter[tuple[Source, str]] = Counter()
        self._successors: defaultdict[str, dict[RecordRef, tuple[int, Record]]] = defaultdict(dict)
        """The `started` records, by the stream that they link to."""
        self._streams: set[str] = set()
        self._unverified: dict[str, int] = {}
        """The first position at which each kind of check was impossible."""

    def pack_batches(self, batches: list[Batch]) -> ChainInput:
        """`batches` are from one source."""
        records = [record for batch in batches for record in batch.records]
        if not records:
            return ChainInput([], Counter(), [])
        positions = [position for batch in batches for position in batch.positions]
        lines = [line.strip() for batch in batches for line in batch.lines]
        confirmed_hashes = {record.prev for record in records}
        links = [
            ChainLink(
                record.seq,
                position,
                line_hash := compute_digest(line),
                record.prev,
                record.time,
                record.event == "stopped",
                line_hash not in confirmed_hashes and _is_reformatted(line),
            )
            for record, line, position in zip(records, lines, positions, strict=True)
        ]
        keys = ((record.stream, record.seq // _SEQS_PER_PARTITION) for record in records)
        steps = [
            second.seq - first.seq for first, second in pairwise(records) if first.stream == second.stream
        ]
        source = self._scanner.get_source(positions[0])
        layout_counts = {
            (source, "records"): len(records),
            (source, "nested"): sum(batch.nested_count for batch in batches),
            (source, "reformatted"): sum(map(attrgetter("is_reformatted"), links)),
            (source, "ascending"): steps.count(1) - steps.count(-1),
        }
        stream_records = [
            (position, record)
            for position, record in zip(positions, records, strict=True)
            if record.previous or record.file
        ]
        return ChainInput(self.pack_rows(keys, links), Counter(layout_counts), stream_records)

    def add_input(self, chain_input: ChainInput) -> None:
        self.add_packed_rows(chain_input.links)
        self._layout_counts.update(chain_input.layout_counts)
        for position, record in chain_input.stream_records:
            self._gaps.add_removal(record)
            if record.previous:
                self._successors[record.previous.stream].setdefault(record.previous, (position, record))

    def check_streams(self) -> Iterator[LogFinding]:
        for stream, partitions in groupby(self.iterate_partitions(), lambda partition: partition[0][0][0]):
            self._streams.add(stream)
            links = (
                link
                for partition in partitions
                for link in sorted(self.unpack_rows(partition), key=attrgetter("seq", "position"))
            )
            yield from self._check_stream(stream, links)
        for stream in sorted(self._successors.keys() - self._streams):
            yield from self._check_stream_end(stream, 1, is_expected=self._has_earlier_stream(stream))
        if self._unverified:
            checks = " and the ".join(sorted(self._unverified))
            detail = (
                f"another tool rewrote the records, so the {checks} could not be checked; seq was checked"
            )
            yield self._create_finding(FindingType.UNVERIFIED, min(self._unverified.values()), detail)

    def _check_stream(self, stream: str, links: Iterable[ChainLink]) -> Iterator[LogFinding]:
        def report(finding_type: FindingType, link: ChainLink, detail: str) -> LogFinding:
            return self._create_finding(finding_type, link.position, f"stream {stream}: {detail}")

        get_source = self._scanner.get_source
        successors = {ref.seq: (ref, position) for ref, (position, _) in self._successors[stream].items()}
        latest_links: dict[Source, ChainLink] = {}
        copies: list[ChainLink] = []  # Of the preceding seq.
        for link in links:
            source = get_source(link.position)
            neighbor = latest_links.get(source)
            # Only a record's first copy in a source must be in order: `cat log log` is no break.
            if neighbor is None or neighbor.seq != link.seq:
                latest_links[source] = link
                if neighbor and link.position < neighbor.position and not self._excuse("line order", link):
                    line_number = self._scanner.get_line_number(neighbor.position)
                    detail = f"seq {link.seq} precedes seq {neighbor.seq}, which is on line {line_number}"
                    yield report(FindingType.REORDERED, link, detail)
            if copies and link.seq == copies[0].seq:
                if all(link.hash != copy.hash for copy in copies):
                    if link.prev != copies[0].prev or not self._excuse_hash(link, copies[0]):
                        location = self._format_position(copies[0].position)
                        yield report(
                            FindingType.EDITED, link, f"seq {link.seq} differs from its copy at {location}"
                        )
                    copies.append(link)
                continue
            expected_seq = copies[0].seq + 1 if copies else 1
            if link.seq > expected_seq:
                for gap in self._classify_gap(stream, expected_seq, link):
                    yield report(_get_finding_type(gap), link, str(gap))
            elif not copies:
                if link.prev or link.seq < 1:
                    yield report(FindingType.EDITED, link, "a stream must start with seq 1 and no prev")
            elif link.prev != copies[0].hash and not self._matches_hash(link.prev, copies):
                location = self._format_position(link.position)
                detail = f"seq {copies[0].seq} does not match the prev of seq {link.seq} at {location}"
                yield report(FindingType.EDITED, copies[0], detail)
            if link.seq in successors and not self._matches_hash(successors[link.seq][0].hash, [link]):
                location = self._format_position(successors[link.seq][1])
                yield report(
                    FindingType.EDITED, link, f"seq {link.seq} does not match `previous` at {location}"
                )
            copies = [link]
            self.record_count += 1
        last = min(copies, key=lambda copy: copy.is_reformatted)
        yield from self._check_stream_end(stream, last.seq + 1, is_expected=True)
        line_hash = "unknown" if self._excuse_hash(last) else last.hash
        state = "stopped" if last.is_stop else "not stopped"
        yield report(FindingType.STREAM_END, last, f"seq {last.seq}, {state}, SHA-256 {line_hash}")

    def _check_stream_end(self, stream: str, start: int, *, is_expected: bool) -> Iterator[LogFinding]:
        """Report the records from seq `start` on that a later stream's `previous` proves to have existed."""
        if not self._successors[stream]:
            return
        ref, (position, record) = max(self._successors[stream].items(), key=lambda item: item[0].seq)
        if ref.seq >= start:
            time = parse_record_time(record.time).timestamp()
            is_expected |= self._gaps.is_directory_complete(self._scanner.get_source(position))
            is_expected &= start > 1 or time >= self._gaps.horizon
            for gap in self._gaps.classify_gap(stream, start, ref.seq + 1, is_expected=is_expected):
                yield self._create_finding(
                    _get_finding_type(gap), position, f"previous stream {stream}: {gap}"
                )

    def _has_earlier_stream(self, absent_stream: str) -> bool:
        """Return whether the input has a stream of the same host that started before `absent_stream`."""
        host = absent_stream.rpartition("/")[0]
        return any(stream < absent_stream and stream.rpartition("/")[0] == host for stream in self._streams)

    def _classify_gap(self, stream: str, start: int, link: ChainLink) -> Iterator[Gap]:
        source = self._scanner.get_source(link.position)
        # A file's name gives its first seq, which reveals the removal of its first lines.
        match = match_file_name(source.name)
        if match and match["stream"] == get_stream_id(stream) and start <= int(match["seq"]) < link.seq:
            return iter([Gap(GapCause.UNEXPLAINED, int(match["seq"]), link.seq)])
        time = parse_record_time(link.time).timestamp()
        is_expected = start > 1 or (self._gaps.is_directory_complete(source) and time >= self._gaps.horizon)
        return self._gaps.classify_gap(stream, start, link.seq, is_expected=is_expected)

    def _matches_hash(self, expected_hash: str | None, copies: list[ChainLink]) -> bool:
        return any(copy.hash == expected_hash for copy in copies) or all(map(self._excuse_hash, copies))

    def _excuse_hash(self, *links: ChainLink) -> bool:
        return any(link.is_reformatted and self._excuse("hashes", link) for link in links)

    def _excuse(self, check: str, link: ChainLink) -> bool:
        """Return whether `link` is in a log store's export, and if so, note that `check` was impossible.

        An export is a file, not named by the writer, that is mostly nested, reformatted or newest-first.
        """
        source, counts = self._scanner.get_source(link.position), self._layout_counts
        is_export = not match_file_name(source.name) and (
            2 * max(counts[source, "nested"], counts[source, "reformatted"]) > counts[source, "records"]
            or (check == "line order" and counts[source, "ascending"] < 0)
        )
        if is_export:
            self._unverified.setdefault(check, link.position)
        return is_export

    def _format_position(self, position: int) -> str:
        return f"{self._scanner.get_source(position).name}:{self._scanner.get_line_number(position)}"

    def _create_finding(self, finding_type: FindingType, position: int, detail: str) -> LogFinding:
        scanner = self._scanner
        return LogFinding(
            finding_type, scanner.get_source(position).name, scanner.get_line_number(position), detail
        )


def _get_finding_type(gap: Gap) -> FindingType:
    return FindingType.MISSING if gap.cause is GapCause.UNEXPLAINED else FindingType.NOT_GIVEN


def _is_reformatted(line: bytes) -> bool:
    """Return whether `line` has spacing, escapes, fields or a field order that the writer does not emit."""
    try:
        fields = msgspec.json.decode(line)
    except ValueError, RecursionError:
        return False
    indexes = [_FIELD_INDEXES.get(name, -1) for name in fields]
    return -1 in indexes or indexes != sorted(indexes) or msgspec.json.encode(fields) != line
