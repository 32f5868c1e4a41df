"""Generated logs, and an in-process runner for `mkgc audit`."""

import contextlib
import io
import json
import os
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest.mock import patch

from mkgc.audit.record import compute_digest
from mkgc.cli.main import app
from mkgc.errors import MkgcError
from tests.support.commands import Result

FIXTURE = Path(__file__).with_name("format1.jsonl")
LINES = FIXTURE.read_bytes().splitlines(keepends=True)
RECORDS = [json.loads(line) for line in LINES]
MALICIOUS_TEXT = (
    '=cmd|"/c calc"!A1 \x1b[2J\x9b31m [red]x[/red] \u202e </td><script>document.title="run"</script>\nnext'
)


def format_time(seconds):
    time = datetime(2027, 1, 4, 10, tzinfo=UTC) + timedelta(seconds=seconds)
    return time.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def create_mirror(kind="Job", job="train", *, cluster="worker1", run=1, since=0, owner="uid", **fields):
    """Return the fields of a record about a mirror. Each `run` of the job has different UIDs."""
    name = f"job-{job}" if kind == "Workload" else job
    uid = f"{cluster}-{kind}-{job}-{run}"
    return {
        "reason": "rejected",
        "cluster": cluster,
        "object": {"apiVersion": "v1", "kind": kind, "namespace": "ml", "name": name, "uid": uid},
        "workload": {"name": f"job-{job}", "uid": owner and f"{owner}-{job}", "localQueue": "team"},
        "garbageSince": format_time(since),
        "admitted": True,
        "requests": {"cpu": "500m", "nvidia.com/gpu": "4"},
    } | fields


class Stream:
    def __init__(self, name="mkgc-0/A"):
        self.name, self.lines = name, []

    def add(self, at, event, fields=None):
        prev = compute_digest(self.lines[-1][:-1]) if self.lines else None
        head = {
            "audit": 1,
            "time": format_time(at),
            "stream": self.name,
            "seq": len(self.lines) + 1,
            "prev": prev,
        }
        text = json.dumps(head | {"event": event} | (fields or {}), separators=(",", ":"), ensure_ascii=False)
        self.lines.append(text.encode() + b"\n")
        return self

    def get_reference(self, seq=None):
        """Return the `previous` that links to record `seq`, by default the last."""
        seq = seq or len(self.lines)
        return {"stream": self.name, "seq": seq, "hash": compute_digest(self.lines[seq - 1][:-1])}

    def get_file_name(self, first=1):
        return f"mkgc-20270104T100000Z-{self.name.split('/')[1]}-{first:010}.jsonl"

    def save(self, directory, first=1, last=None):
        return write_lines(directory / self.get_file_name(first), self.lines[first - 1 : last])


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(lines))
    return path


def run_audit(*args, terminal=False):
    """Run `mkgc audit` in this process."""
    stdout, stderr = io.TextIOWrapper(io.BytesIO(), newline=""), io.StringIO()
    stdout.isatty = lambda: terminal
    with (
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
        patch.dict(os.environ, NO_COLOR="1"),
    ):
        try:
            code = app(["audit", *map(str, args)], exit_on_error=False)
        except MkgcError as error:
            code = error.exit_code
            stderr.write(str(error))
    stdout.flush()
    return Result(code, stdout.buffer.getvalue().decode(), stderr.getvalue())
