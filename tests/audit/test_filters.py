import json

import pytest

from mkgc.audit.query import sources
from mkgc.audit.query.filters import parse_time
from mkgc.audit.query.reader import parse_record_time
from tests.audit.logs import FIXTURE, RECORDS, Stream, create_mirror, run_audit, write_lines


@pytest.mark.parametrize(
    ("flags", "lines"),
    [
        ("--job train", range(4, 12)),
        ("--job ci/lint", [12, 13, 16, 17, 22]),
        ("--job ml/lint", []),
        ("--job tra", []),
        ("--workload job-tune-c41d8", [18, 19]),
        ("--workload ml/job-tune-c41d8", [18, 19]),
        ("-n ci", [12, 13, 16, 17, 22]),
        ("-n ci -A --event held", [23]),
        ("--cluster worker1", [5, 6, 7, 8, 18, 19]),
        ("--reason withdrawn", [18]),
        ("--event held --event stuck", [17, 23]),
        ("--event held,stuck", [17, 23]),
        ("--event deleted --cluster worker2", [22]),
        ("--since 2027-01-05", range(23, 30)),
        ("--until 2027-01-04", range(1, 23)),
        ("--since 2027-01-04T12:00:17+01:00 --until 2027-01-04T11:01:00Z", [14, 15]),
    ],
)
def test_a_filter_keeps_only_its_records(flags, lines):
    result = run_audit(FIXTURE, "-o", "json", *flags.split())
    assert (result.code, result.list_records()) == (0, [RECORDS[line - 1] for line in lines])
    assert ("No record matches" in result.stderr) == (not lines)


@pytest.mark.parametrize("chunk", [7, 300, 1000, sources.CHUNK_BYTES])
@pytest.mark.parametrize(
    "layout",
    [
        b"".join,
        lambda lines: b"".join(b"[pod/mkgc-0/mkgc] " + line[:-1] + b"\r\n" for line in lines),
        lambda lines: b"[" + b",".join(line[:-1] for line in lines) + b"]",
        lambda lines: json.dumps(list(map(json.loads, lines)), indent=2).encode(),
    ],
    ids=["plain", "prefixed", "array", "pretty-printed"],
)
def test_a_job_has_the_earlier_records_of_its_workload_that_do_not_name_it(
    layout, chunk, tmp_path, monkeypatch
):
    monkeypatch.setattr(sources, "CHUNK_BYTES", chunk)
    other_namespace = create_mirror("Workload")
    other_namespace["object"]["namespace"] = "ci"
    stream = (
        Stream()
        .add(0, "rejection", create_mirror("Workload", cluster=None))
        .add(1, "deleted", create_mirror("Workload"))
    )
    stream.add(2, "deleted", other_namespace).add(3, "deleted", create_mirror(job="other")).add(
        4, "deleted", create_mirror()
    )
    records = run_audit(
        write_lines(tmp_path / "log", [layout(stream.lines)]), "--job", "train", "-o", "json"
    ).list_records()
    assert [record["seq"] for record in records] == [1, 2, 5]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2h", "2027-01-10T10:00:00Z"),
        ("7d", "2027-01-03T12:00:00Z"),
        ("1h30m", "2027-01-10T10:30:00Z"),
        ("2027-01-04", "2027-01-04T00:00:00Z"),
        ("2027-01-04 10:15", "2027-01-04T10:15:00Z"),
        ("2027-01-04t10:15:02.5z", "2027-01-04T10:15:02.500Z"),
        ("2027-01-04T10:15:02-05:00", "2027-01-04T15:15:02Z"),
    ],
)
def test_a_time_is_an_age_a_date_or_rfc_3339(text, expected):
    assert (
        parse_time("--since", text, now=parse_record_time("2027-01-10T12:00:00Z").timestamp())
        == parse_record_time(expected).timestamp()
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--since yesterday", '--since: "yesterday" is not a time'),
        ("--until 01/02/2027", '--until: "01/02/2027" is not a time'),
        ("--since 1h --until 2h", "later than --until"),
        ("--event delted", 'Did you mean "deleted"?'),
        ("--reason orphan", 'Did you mean "orphaned"?'),
        ("--verify --job train", "--verify cannot be combined with a filter"),
        ("--follow --summary", "--follow cannot be combined with --summary"),
        ("--as admin", "require --from-cluster"),
        ("--context manager", "require --from-cluster"),
    ],
)
def test_bad_flags_are_refused_with_the_cause(flags, message):
    result = run_audit(FIXTURE, *flags.split())
    assert (result.code, result.stdout) == (2, "")
    assert message in result.stderr
