"""Checks that each intent to delete a mirror or to release quota has an outcome."""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from mkgc.audit.query.describe import format_object
from mkgc.audit.query.findings import FindingType, LogFinding
from mkgc.audit.query.reader import Batch
from mkgc.audit.query.scanner import Scanner
from mkgc.audit.query.sorter import ExternalSorter, PackedRows, Shuffle
from mkgc.audit.record import Event, Record

_INTENTS = frozenset({Event.INTENT, Event.QUOTA_INTENT})
_DELETIONS = frozenset({Event.DELETED, Event.ABSENT})
_FINAL_OUTCOMES = frozenset({Event.SPARED, Event.QUOTA_RELEASED, Event.QUOTA_UNCHANGED})
_INTERIM_OUTCOMES = frozenset({Event.FAILED, Event.TERMINATING, Event.STUCK, Event.QUOTA_FAILED})
_STEP_EVENTS = _INTENTS | _FINAL_OUTCOMES | _INTERIM_OUTCOMES

type _OpenIntent = tuple[int, FindingType, str]


class WriteStep(Struct, array_like=True, gc=False):
    """A record about a write to one object. A deletion has only `uid` and `event`."""

    uid: str
    event: str
    time: float = 0
    seq: int = 0
    position: int = 0
    description: str = ""


class IntentChecker(Shuffle[WriteStep]):
    def __init__(self, scanner: Scanner) -> None:
        super().__init__(WriteStep)
        self._scanner = scanner

    def pack_batches(self, batches: Iterable[Batch]) -> PackedRows:
        steps = []
        for batch in batches:
            # A deleted UID never returns, so its other records do not matter, whatever the clocks say.
            deleted_uids = {
                item.object.uid for item in batch.records if item.event in _DELETIONS and item.object
            }
            steps += [WriteStep(uid, Event.DELETED) for uid in deleted_uids]
            steps += [
                WriteStep(target.uid, record.event, time.timestamp(), record.seq, position, _describe(record))
                for record, time, position in zip(batch.records, batch.times, batch.positions, strict=True)
                if record.event in _STEP_EVENTS
                and (target := record.object)
                and target.uid not in deleted_uids
            ]
        partition_count = self._scanner.partition_count
        return self.pack_rows([hash(step.uid) % partition_count for step in steps], steps)

    def check_intents(self) -> Iterator[LogFinding]:
        scanner = self._scanner
        with ExternalSorter[_OpenIntent]() as open_intents:
            for rows in scanner.map(self._find_open_intents, self.iterate_partitions()):
                open_intents.add_rows(rows)
            for position, finding_type, detail in open_intents:
                yield LogFinding(
                    finding_type, scanner.get_source(position).name, scanner.get_line_number(position), detail
                )

    def _find_open_intents(self, partition: PackedRows) -> list[_OpenIntent]:
        steps = self.unpack_rows(partition)
        deleted_uids = {step.uid for step in steps if step.event == Event.DELETED}
        steps = [step for step in steps if step.uid not in deleted_uids]
        intents: dict[str, tuple[WriteStep, str | None]] = {}
        for step in sorted(steps, key=lambda step: (step.time, step.seq, step.position)):
            if step.event in _INTENTS:
                intents[step.uid] = (step, None)
            elif step.event in _FINAL_OUTCOMES:
                intents.pop(step.uid, None)
            elif step.uid in intents:
                intents[step.uid] = (intents[step.uid][0], step.event)
        return [
            (
                intent.position,
                FindingType.UNFINISHED if outcome else FindingType.NO_OUTCOME,
                f"the intent to {intent.description} (UID {uid}) "
                + (f"was last recorded as {outcome}" if outcome else "has no outcome"),
            )
            for uid, (intent, outcome) in intents.items()
        ]


def _describe(record: Record) -> str:
    if not record.object or record.event not in _INTENTS:
        return ""
    if record.event == Event.QUOTA_INTENT:
        return f"release the quota of {format_object(record.object)}"
    return f"delete {format_object(record.object)} on {record.cluster}"
