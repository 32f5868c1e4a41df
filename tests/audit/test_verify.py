import random

import pytest

from mkgc.audit.query import sorter
from tests.audit.logs import Stream, create_mirror, run_audit, write_lines


def create_chain(length=9):
    stream = Stream()
    for at in range(length):
        stream.add(at, "held", create_mirror())
    return stream


def run_verify(*paths):
    result = run_audit(*paths, "--verify", "-o", "json")
    return result.code, [
        (f["finding"], f["line"]) for f in result.list_records() if f["finding"] != "stream_end"
    ]


def edit_line(line):
    return line.replace(b"worker1", b"worker2")


CHAIN_LINES = create_chain().lines
CASES = {
    "intact": (CHAIN_LINES, 0, []),
    "a line missing": (CHAIN_LINES[:3] + CHAIN_LINES[4:], 1, [("missing", 4)]),
    "lines missing": (CHAIN_LINES[:1] + CHAIN_LINES[5:], 1, [("missing", 2)]),
    "two swapped": (
        [*CHAIN_LINES[:3], CHAIN_LINES[4], CHAIN_LINES[3], *CHAIN_LINES[5:]],
        1,
        [("reordered", 4)],
    ),
    "one moved to the top": ([CHAIN_LINES[6], *CHAIN_LINES[:6], *CHAIN_LINES[7:]], 1, [("reordered", 1)]),
    "a line edited": ([*CHAIN_LINES[:3], edit_line(CHAIN_LINES[3]), *CHAIN_LINES[4:]], 1, [("edited", 4)]),
    "a space added": (
        [*CHAIN_LINES[:3], CHAIN_LINES[3].replace(b",", b", ", 1), *CHAIN_LINES[4:]],
        1,
        [("edited", 4)],
    ),
    "an edited copy added": ([*CHAIN_LINES, edit_line(CHAIN_LINES[8])], 1, [("edited", 10)]),
    "the last line damaged": ([*CHAIN_LINES[:8], CHAIN_LINES[8].replace(b":", b";", 3)], 1, [("damaged", 9)]),
    "a torn last line": ([*CHAIN_LINES[:8], CHAIN_LINES[8][:70]], 0, [("torn", 9)]),
    "a torn line within": (
        [*CHAIN_LINES[:3], CHAIN_LINES[3][:70] + b"\n", *CHAIN_LINES[4:]],
        1,
        [("torn", 4), ("missing", 5)],
    ),
    "a quote removed from the last line": (
        [*CHAIN_LINES[:8], CHAIN_LINES[8].replace(b'"held', b"held")],
        1,
        [("damaged", 9)],
    ),
    "a field added": (
        [*CHAIN_LINES[:3], CHAIN_LINES[3].replace(b"}\n", b',"x":1}\n'), *CHAIN_LINES[4:]],
        1,
        [("edited", 4)],
    ),
    "newest first": (CHAIN_LINES[::-1], 0, [("unverified", 8)]),
    "newest first, a line missing": (
        (CHAIN_LINES[:3] + CHAIN_LINES[4:])[::-1],
        1,
        [("missing", 5), ("unverified", 7)],
    ),
    "only the tail": (CHAIN_LINES[5:], 0, [("not_given", 1)]),
    "overlapping tails": (CHAIN_LINES[:6] + CHAIN_LINES[3:], 0, []),
}


@pytest.mark.parametrize("case", CASES)
def test_a_fault_is_named_with_its_line(case, tmp_path):
    lines, code, findings = CASES[case]
    assert run_verify(write_lines(tmp_path / "log", lines)) == (code, findings)


@pytest.mark.parametrize("seed", range(40))
def test_any_one_change_before_the_last_line_is_a_break(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(sorter, "MEMORY_LIMIT", 3000)
    rng, stream = random.Random(seed), create_chain(30)
    lines, at = stream.lines, rng.randrange(29)
    if seed % 4 == 0:
        del lines[at]
    elif seed % 4 == 1:
        lines.insert(rng.randint(at + 1, 29), lines.pop(at))
    else:
        byte = rng.randrange(len(lines[at]) - 1)
        lines[at] = lines[at][:byte] + bytes([lines[at][byte] ^ 1]) + lines[at][byte + 1 :]
    assert run_verify(stream.save(tmp_path))[0] == 1


def test_the_chain_continues_across_files_in_any_order(tmp_path):
    files = [create_chain().save(tmp_path, first, first + 2) for first in (7, 1, 4)]
    assert run_verify(*files) == (0, [])
    assert run_verify(*files[:2]) == (1, [("missing", 1)])
    assert run_verify(files[0], files[2]) == (0, [("not_given", 1)])


def test_a_files_name_shows_the_loss_of_its_first_lines(tmp_path):
    result = run_audit(write_lines(tmp_path / create_chain().get_file_name(4), CHAIN_LINES[5:]), "--verify")
    assert result.code == 1
    assert ":1: missing: stream mkgc-0/A: seq 4 to 5 should come before this line" in result.stdout


def test_a_file_that_retention_removed_is_no_break_beside_an_older_archive(tmp_path):
    stream = create_chain()
    Stream("mkgc-0/B").add(20, "log_removed", {"file": {"name": stream.get_file_name(4), "size": 1}}).save(
        tmp_path
    )
    stream.save(tmp_path / "archive", 1, 3)
    stream.save(tmp_path, 7)
    result = run_audit(tmp_path, "--verify")
    assert result.code == 0
    assert "retention removed seq 4 to 6" in result.stdout


@pytest.mark.parametrize(
    ("events", "findings"),
    [
        ("intent", ["no_outcome"]),
        ("intent deleted", []),
        ("intent absent", []),
        ("intent spared", []),
        ("intent spared intent", ["no_outcome"]),
        ("intent failed", ["unfinished"]),
        ("intent terminating stuck", ["unfinished"]),
        ("intent failed intent", ["no_outcome"]),
        ("intent intent failed deleted", []),
        ("deleted intent", []),
        ("quota_intent", ["no_outcome"]),
        ("quota_intent quota_released", []),
        ("quota_intent quota_unchanged", []),
        ("quota_intent quota_failed", ["unfinished"]),
        ("quota_intent quota_failed quota_released", []),
        ("quota_intent quota_released quota_intent", ["no_outcome"]),
        ("quota_intent quota_stranded", ["no_outcome"]),
        ("quota_released", []),
    ],
)
def test_an_intent_is_closed_by_an_outcome_in_any_stream(events, findings, tmp_path):
    for at, event in enumerate(events.split()):
        Stream(f"mkgc-0/S{at}").add(at, event, create_mirror()).save(tmp_path)
    Stream().add(9, "deleted", create_mirror(run=2)).save(tmp_path)
    assert run_verify(tmp_path) == (0, [(finding, 1) for finding in findings])


def test_many_breaks_are_counted_in_the_table_and_listed_in_csv(tmp_path):
    log = write_lines(tmp_path / "log", map(edit_line, create_chain(131).lines))
    table = run_audit(log, "--verify").stdout
    assert table.count(": edited: ") == 100
    assert "edited: 30 more" in table
    assert "130 breaks" in table
    assert run_audit(log, "--verify", "-o", "csv").stdout.count('"edited"') == 130
