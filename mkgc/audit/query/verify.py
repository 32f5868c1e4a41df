"""--verify: combines the checks of the chain and of the intents."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain

from mkgc.audit.query.chain import ChainChecker, ChainInput
from mkgc.audit.query.findings import BREAKS, FindingType, LogFinding
from mkgc.audit.query.intents import IntentChecker
from mkgc.audit.query.reader import Batch
from mkgc.audit.query.scanner import Scanner
from mkgc.audit.query.sorter import PackedRows
from mkgc.text import pluralize


class Verifier(ExitStack):
    def __init__(self, scanner: Scanner) -> None:
        super().__init__()
        self.finding_counts: Counter[FindingType] = Counter()
        self._scanner = scanner
        self._chain_checker = self.enter_context(ChainChecker(scanner))
        self._intent_checker = self.enter_context(IntentChecker(scanner))

    @property
    def break_count(self) -> int:
        return sum(self.finding_counts[finding_type] for finding_type in BREAKS)

    def pack_batches(self, batches: Iterable[Batch]) -> tuple[ChainInput, PackedRows]:
        batches = list(batches)
        return self._chain_checker.pack_batches(batches), self._intent_checker.pack_batches(batches)

    def add_input(self, packed: tuple[ChainInput, PackedRows]) -> None:
        self._chain_checker.add_input(packed[0])
        self._intent_checker.add_packed_rows(packed[1])

    def verify(self) -> Iterator[LogFinding]:
        """Yield the findings, once the scan has ended."""
        statistics = self._scanner.statistics
        self.finding_counts[FindingType.TORN] = statistics.truncated_count
        self.finding_counts[FindingType.DAMAGED] = statistics.corrupt_count - statistics.truncated_count
        for source_name, line_number, cause, is_truncated in statistics.corrupt_records:
            yield LogFinding(
                FindingType.TORN if is_truncated else FindingType.DAMAGED, source_name, line_number, cause
            )
        for finding in chain(self._chain_checker.check_streams(), self._intent_checker.check_intents()):
            self.finding_counts[finding.finding] += 1
            yield finding

    def format_result(self) -> str:
        counts, record_count = self.finding_counts, self._chain_checker.record_count
        repeat_count = self._scanner.statistics.record_count - record_count
        repeats = f", and {pluralize(repeat_count, 'repeat')}" if repeat_count else ""
        return (
            f"{pluralize(record_count, 'record')} in {pluralize(counts[FindingType.STREAM_END], 'stream')}"
            f"{repeats}: "
            f"{pluralize(self.break_count, 'break') if self.break_count else 'no break'}, "
            f"{pluralize(counts[FindingType.NO_OUTCOME], 'intent')} with no outcome."
        )
