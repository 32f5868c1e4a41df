"""--verify on records that the input lacks: removed by retention, removed by hand, or not passed."""

import msgspec
import pytest

from mkgc.audit.record import Record
from tests.audit.logs import Stream, create_mirror, format_time, run_audit, write_lines


def create_stream(name="mkgc-0/A", length=40, start_time=0, previous=None):
    stream = Stream(name).add(start_time, "started", {"previous": previous})
    for index in range(1, length):
        stream.add(start_time + index, "held", create_mirror())
    return stream


def describe_removal(stream, first, last, *, has_last_seq=True):
    lines = [
        msgspec.json.encode(msgspec.json.decode(line, type=Record)) for line in stream.lines[first - 1 : last]
    ]
    end = {"lastSeq": last, "lastTime": format_time(last - 1)} if has_last_seq else {}
    return {"file": {"name": stream.get_file_name(first), "size": len(b"\n".join(lines)) + 1} | end}


def list_gaps(*paths):
    result = run_audit(*paths, "--verify", "-o", "json")
    gaps = [
        (item["finding"], item["detail"].split(": ")[1])
        for item in result.list_records()
        if item["finding"] != "stream_end"
    ]
    assert result.code == any(finding in ("missing", "edited") for finding, _ in gaps)
    return gaps


def expect_missing(seqs):
    return ("missing", f"seq {seqs} should come before this line")


@pytest.mark.parametrize(
    ("removed_ranges", "expected"),
    [
        ([(1, 10), (11, 20), (21, 30)], [("not_given", "retention removed seq 1 to 30")]),
        ([(1, 10)], [("not_given", "retention removed seq 1 to 10"), expect_missing("11 to 30")]),
        (
            [(1, 10), (21, 30)],
            [
                ("not_given", "retention removed seq 1 to 10"),
                expect_missing("11 to 20"),
                ("not_given", "retention removed seq 21 to 30"),
            ],
        ),
        (
            [(21, 30)],
            [("not_given", "the input lacks seq 1 to 20"), ("not_given", "retention removed seq 21 to 30")],
        ),
        ([], [expect_missing("1 to 30")]),
    ],
)
def test_only_what_retention_recorded_is_attributed_to_it(removed_ranges, expected, tmp_path):
    stream, later_stream = create_stream(), create_stream("mkgc-0/B", 1, 100)
    for first, last in removed_ranges:
        later_stream.add(101, "log_removed", describe_removal(stream, first, last))
    stream.save(tmp_path, 31)
    later_stream.save(tmp_path)
    assert list_gaps(tmp_path) == expected


@pytest.mark.parametrize(
    ("first_remaining", "expected"), [(11, ["not_given"]), (31, ["not_given", "missing"])]
)
def test_without_last_seq_the_file_size_limits_what_retention_removed(first_remaining, expected, tmp_path):
    stream = create_stream()
    stream.save(tmp_path, first_remaining)
    Stream("mkgc-0/B").add(100, "log_removed", describe_removal(stream, 1, 10, has_last_seq=False)).save(
        tmp_path
    )
    assert [finding for finding, _ in list_gaps(tmp_path)] == expected


def test_a_removal_whose_record_retention_may_have_removed_is_no_break(tmp_path):
    # Replica B recorded the removal of seq 11 to 30, in a file that has expired since.
    stream, standby = create_stream(), create_stream("mkgc-1/C", 1, 50)
    standby.add(60, "log_removed", describe_removal(stream, 1, 10))
    expired_file = {
        "name": Stream("mkgc-0/B").get_file_name(),
        "size": 9,
        "lastSeq": 2,
        "lastTime": format_time(70),
    }
    standby.add(80, "log_removed", {"file": expired_file}).save(tmp_path)
    stream.save(tmp_path, 31)
    assert [finding for finding, _ in list_gaps(tmp_path)] == ["not_given", "not_given"]


@pytest.fixture
def streams():
    first = create_stream("mkgc-0/A", 5)
    second = create_stream("mkgc-0/B", 5, 10, first.get_reference())
    return first, second, create_stream("mkgc-0/C", 5, 20, second.get_reference())


def test_one_file_or_one_runs_output_may_lack_its_previous_stream(streams, tmp_path):
    paths = [stream.save(tmp_path / "logs") for stream in streams]
    assert list_gaps(*paths) == []
    for path in (paths[2], write_lines(tmp_path / "stdout", streams[2].lines)):
        assert list_gaps(path) == [("not_given", "the input lacks seq 1 to 5")]


def test_an_export_that_skips_a_run_has_a_break(streams, tmp_path):
    assert list_gaps(write_lines(tmp_path / "export", streams[0].lines + streams[2].lines)) == [
        expect_missing("1 to 5")
    ]


def test_the_link_protects_the_last_lines_of_the_previous_stream(streams, tmp_path):
    first, second, _ = streams
    second.save(tmp_path)
    first.save(tmp_path, 1, 3)
    assert list_gaps(tmp_path) == [expect_missing("4 to 5")]
    first.lines[-1] = first.lines[-1].replace(b"worker1", b"worker2")
    first.save(tmp_path)
    assert [finding for finding, _ in list_gaps(tmp_path)] == ["edited"]
