"""A record as text, for the table, the CSV and the report."""

from mkgc.audit.record import ObjectRef, Record
from mkgc.text import pluralize


def format_object(target: ObjectRef) -> str:
    return f"{target.kind} {target.namespace}/{target.name}"


def format_detail(record: Record, *, include_command: bool = True) -> str:
    parts = [record.error] if record.error else []
    if record.anomaly:
        parts.append(record.anomaly)
    if record.guard:
        parts.append(f"guard: {record.guard}")
    if record.evidence:
        parts.append(record.evidence)
    if record.message and record.message not in (record.evidence or ""):
        parts.append(record.message)
    if record.rejected_by:
        parts.append(f"rejected by {record.rejected_by}")
    if record.override:
        parts.append(f"--override {record.override}")
    if record.finalizers:
        parts.append(f"finalizers: {', '.join(record.finalizers)}")
    if record.mirrors:
        parts.append(f"{pluralize(len(record.mirrors), 'mirror')} remaining")
    if record.file:
        parts.append(record.file.name)
    if record.version:
        parts.append(f"mkgc {record.version}")
    if record.user:
        parts.append(f"user {record.user}")
    if not record.object and not record.cluster:
        parts.append(f"stream {record.stream}")
    if record.command and include_command and record.command not in (record.evidence or ""):
        parts.append(f"to resolve: {record.command}")
    return "; ".join(parts)
