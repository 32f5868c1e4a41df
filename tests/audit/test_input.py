import gzip
import json
import os
import random
import subprocess
import tempfile

import pytest

from mkgc.audit.query import reader, sorter, sources
from tests.audit.logs import FIXTURE, LINES, RECORDS, Stream, create_mirror, run_audit, write_lines
from tests.support.commands import MKGC, run_mkgc

NOBODY_UID = 65534
LOG_BYTES = b"".join(LINES)
DAEMON_LOG_LINE = (
    b'{"time":"2027-01-04T10:00:00Z","level":"info","message":"the audit log can be written again"}\n'
)
NOISE = (
    DAEMON_LOG_LINE
    + b'{"event":"synced","level":"info","seq":3}\nplain text {with braces}\n\xff\xfe\n[1, 2]\n'
)


def transform_lines(change):
    return b"".join(map(change, LINES))


def encode_records(change):
    return "".join(change(record) + "\n" for record in RECORDS).encode()


SAME_BYTES = {
    "gzip": gzip.compress(LOG_BYTES),
    "gzip files joined": gzip.compress(b"".join(LINES[:9])) + gzip.compress(b"".join(LINES[9:])),
    "kubectl prefix": transform_lines(lambda line: b"[pod/mkgc-0/mkgc] " + line),
    "kubectl timestamps": transform_lines(
        lambda line: b"[pod/mkgc-0/mkgc] 2027-01-04T10:00:00.123456789Z " + line
    ),
    "other lines": transform_lines(lambda line: NOISE + line),
    "CRLF and a BOM": b"\xef\xbb\xbf" + LOG_BYTES.replace(b"\n", b"\r\n"),
    "blank lines": transform_lines(lambda line: b"\n \n" + line),
    "no final newline": LOG_BYTES.rstrip(),
    "twice": LOG_BYTES + LOG_BYTES,
    "jq .": encode_records(lambda record: json.dumps(record, indent=2, ensure_ascii=False)),
    "jq -s --tab .": json.dumps(RECORDS, indent="\t", ensure_ascii=False).encode(),
    "jq -sc .": b"[" + b",".join(line.rstrip() for line in LINES) + b"]",
}
SAME_RECORDS = SAME_BYTES | {
    "reversed": b"".join(reversed(LINES)),
    "other spacing": encode_records(json.dumps),
    "sorted keys, beside the original": encode_records(lambda record: json.dumps(record, sort_keys=True))
    + LOG_BYTES,
}


@pytest.mark.parametrize("form", SAME_RECORDS)
@pytest.mark.parametrize("chunk", [7, sources.CHUNK_BYTES])
def test_every_form_of_a_log_gives_the_same_records(form, chunk, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "CHUNK_BYTES", chunk)
    log = write_lines(tmp_path / "log", [SAME_RECORDS[form]])
    result = run_audit(log, "-o", "json")
    assert (result.code, result.list_records()) == (0, RECORDS)
    assert "damaged" not in result.stderr
    assert run_audit(log, "--job", "train", "-o", "json").list_records() == RECORDS[3:11]


@pytest.mark.parametrize("form", SAME_BYTES)
def test_surrounding_text_is_no_break(form, tmp_path):
    assert run_audit(write_lines(tmp_path / "log", [SAME_BYTES[form]]), "--verify").code == 0


@pytest.mark.parametrize("args", [["-"], [], ["/dev/stdin"]])
def test_a_gzipped_pipe_is_read_even_for_a_filter_of_two_passes(args):
    command = [*MKGC, "audit", *args, "--job", "train", "-o", "json"]
    result = subprocess.run(command, input=gzip.compress(LOG_BYTES), capture_output=True, check=True)
    assert result.stdout == b"".join(LINES[3:11])


def test_a_directory_gives_its_rotated_logs_at_any_depth_and_nothing_else(tmp_path):
    write_lines(tmp_path / "mkgc-0/a.jsonl.1", LINES[20:])
    write_lines(tmp_path / "mkgc-1/b.jsonl.2.gz", [gzip.compress(b"".join(LINES[:12]))])
    write_lines(tmp_path / "c.log", LINES[10:20])
    write_lines(tmp_path / "notes.md", [b"not a log\n"])
    result = run_audit(tmp_path, "-o", "json")
    assert (result.list_records(), result.stderr) == (RECORDS, "")


@pytest.mark.parametrize("seed", range(20))
def test_any_mix_of_inputs_gives_each_record_once_in_time_order_when_spilled_to_disk(
    seed, tmp_path, monkeypatch
):
    rng = random.Random(seed)
    monkeypatch.setattr(sorter, "MEMORY_LIMIT", rng.choice([1, 5000, 50_000]))
    streams, expected = [Stream(f"mkgc-{n}/S{n}") for n in range(3)], []
    for at in range(60):
        stream = rng.choice(streams)
        for _ in range(rng.randint(1, 12)):
            expected.append(stream.add(at, "deleted", create_mirror()).lines[-1])
    pieces = [expected[at : at + rng.randint(40, 90)] for at in range(0, len(expected), 40)]
    pieces.append(rng.sample(expected, 50))
    rng.shuffle(pieces)
    for number, piece in enumerate(pieces):
        write_lines(tmp_path / f"{number}.jsonl", piece)
    assert run_audit(tmp_path, "-o", "json").stdout.encode() == b"".join(expected)


def test_an_edited_copy_is_shown_beside_the_original(tmp_path):
    copy = write_lines(tmp_path / "copy", [LINES[7].replace(b"worker1", b"worker9")])
    assert len(run_audit(FIXTURE, copy, "-o", "json").list_records()) == len(RECORDS) + 1


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (LINES[7][:200], "truncated"),
        (LINES[7][:4], "truncated"),
        (LINES[7][150:-1], "missing required field"),
        (LINES[7][:-1].replace(b'"seq":7', b'"seq":"7"'), "$.seq"),
        (LINES[7][:-1].replace(b'"audit":1,', b""), "audit"),
        (LINES[7][:-1].replace(b"2027-01-04T10:15:02.114Z", b"noon"), "noon"),
        (LINES[7][:-1].replace(b"02.114Z", b"02.114"), "RFC 3339"),
        (LINES[7][:-1].replace(b'"time":"2027', b'"time":"0001'), "RFC 3339"),
        (LINES[7][:-1].replace(b'"time":"2027', b'"time":"9999'), "RFC 3339"),
        (LINES[7][:-1].replace(b"refused", b"\xff"), "UTF-8"),
        (LINES[7][:-2] + b',"x":' + b"[" * 1_000_000, "nested too deeply"),
    ],
    ids=range(11),
)
@pytest.mark.parametrize("is_job_in_same_file", [True, False])
def test_a_damaged_record_is_named_even_if_a_filter_would_drop_it(line, cause, is_job_in_same_file, tmp_path):
    split_index = len(LINES) if is_job_in_same_file else 11
    log = write_lines(tmp_path / "log", [*LINES[:7], line + b"\n", *LINES[8:split_index]])
    other_log = write_lines(tmp_path / "other", [LINES[0], *LINES[split_index:]])
    result = run_audit(log, other_log, "--job", "lint", "-o", "json")
    assert (result.code, len(result.list_records())) == (0, 5)
    assert f"{log}:8: damaged record" in result.stderr
    assert "1 damaged record could not be read" in result.stderr
    assert cause in result.stderr
    assert f"{log}:8: damaged record" in run_audit(log, "--summary").stderr


@pytest.mark.parametrize("tail", [b"", b"\0" * 50])
def test_a_line_that_is_truncated_at_any_byte_is_torn(tail):
    line = next(line for line in LINES if not line.isascii()).rstrip()
    for end in range(1, len(line)):
        record_reader = reader.RecordReader("log")
        assert not any(batch.records for batch in record_reader.read_batches([line[:end] + tail]))
        statistics = record_reader.statistics
        assert (statistics.corrupt_count, statistics.truncated_count) == (1, 1), line[:end]


def test_a_record_that_cat_joined_to_a_torn_line_is_kept(tmp_path):
    result = run_audit(write_lines(tmp_path / "log", [*LINES[:5], LINES[5][:90], *LINES[5:]]), "-o", "json")
    assert result.list_records() == RECORDS
    assert "log:6: damaged record: it is truncated" in result.stderr


def test_a_truncated_gzip_file_is_read_partially_and_reported(tmp_path):
    log = write_lines(tmp_path / "log.gz", [gzip.compress(LOG_BYTES)[:-300]])
    result = run_audit(log, "-o", "json")
    assert result.list_records() == RECORDS[: len(result.list_records())] != []
    assert "the gzip data is truncated" in result.stderr
    assert run_audit(log, "--verify").code == 1


def test_all_corrupt_records_are_counted_but_not_all_listed(tmp_path):
    result = run_audit(write_lines(tmp_path / "log", [LINES[0], *[LINES[1][:50] + b"\n"] * 250]))
    assert result.stderr.count("it is truncated") == reader.MAX_LISTED
    assert "250 damaged records" in result.stderr


@pytest.mark.parametrize("flags", [[], ["--verify"], ["--summary"], ["-o", "html"], ["-o", "csv"]])
@pytest.mark.parametrize(
    "content", [b"", NOISE, LOG_BYTES.decode().encode("utf-16")], ids=["empty", "noise", "utf16"]
)
def test_input_with_no_records_is_an_error(content, flags, tmp_path):
    result = run_audit(write_lines(tmp_path / "log", [content]), *flags)
    assert (result.code, result.stdout) == (1, "")
    assert "no audit records" in result.stderr


@pytest.mark.parametrize("number", [b"1.0", b'"1"'])
def test_a_log_whose_numbers_another_tool_rewrote_is_refused_with_the_cause(number, tmp_path):
    line = Stream().add(0, "leading").lines[0].replace(b":1,", b":%s," % number)
    result = run_audit(write_lines(tmp_path / "log", [line]))
    assert (result.code, result.stdout) == (1, "")
    assert "log:1: damaged record: Expected `int`" in result.stderr
    assert "Pass the log as mkgc wrote it" in result.stderr


async def test_an_endless_line_is_refused_at_the_limit():
    result = await run_mkgc("audit", "/dev/zero")
    assert result.code == 1
    assert "/dev/zero:1: the line is over 16 MiB" in result.stderr


def test_a_path_that_does_not_exist_is_named(tmp_path):
    result = run_audit(FIXTURE, tmp_path / "nope")
    assert (result.code, result.stdout) == (2, "")
    assert "nope does not exist" in result.stderr


@pytest.mark.parametrize("given", [".", "denied/b.jsonl"])
def test_a_log_that_is_not_readable_is_neither_skipped_nor_called_missing(given, tmp_path, monkeypatch):
    write_lines(tmp_path / "a.jsonl", LINES[:10])
    write_lines(tmp_path / "denied/b.jsonl", LINES[10:])
    monkeypatch.chdir(tmp_path)
    assert run_audit(given).code == 0
    tmp_path.chmod(0o755)
    (tmp_path / "denied").chmod(0o644)
    user = os.geteuid()
    os.seteuid(user or NOBODY_UID)
    try:
        result = run_audit(given)
    finally:
        os.seteuid(user)
        (tmp_path / "denied").chmod(0o755)
    assert (result.code, result.stdout) == (1, "")
    assert "cannot read denied/b.jsonl: Permission denied" in result.stderr


def test_a_temporary_file_error_names_tmpdir(tmp_path, monkeypatch):
    monkeypatch.setattr(sorter, "MEMORY_LIMIT", 1)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "removed"))
    result = run_audit(FIXTURE)
    assert result.code == 1
    assert "Set TMPDIR" in result.stderr


def test_reading_files_loads_no_cluster_client():
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    result = subprocess.run([*MKGC, "audit", FIXTURE], env=environment, capture_output=True, text=True)
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "msgspec" in loaded
    assert not loaded & {"kubernetes_asyncio", "pydantic", "aiohttp"}


def test_a_file_without_records_is_named_beside_files_with_records(tmp_path):
    write_lines(tmp_path / "a.jsonl", LINES)
    write_lines(tmp_path / "b.log", [NOISE])
    write_lines(tmp_path / "c.json", [])
    result = run_audit(tmp_path, "-o", "json")
    assert (result.code, result.list_records()) == (0, RECORDS)
    named_files = [line.split()[1] for line in result.stderr.splitlines() if "has no audit records" in line]
    assert named_files == [str(tmp_path / "b.log"), str(tmp_path / "c.json")]


@pytest.mark.parametrize(("state_home", "directory"), [("{}/state", "state/mkgc"), ("", ".local/state/mkgc")])
async def test_without_input_the_state_directory_is_read(state_home, directory, tmp_path):
    env = {"HOME": tmp_path, "XDG_STATE_HOME": state_home.format(tmp_path)}
    assert "no audit records" in (await run_mkgc("audit", env=env)).stderr
    write_lines(tmp_path / directory / "a.jsonl", LINES)
    result = await run_mkgc("audit", "-o", "json", env=env)
    assert result.list_records() == RECORDS
    assert f"Reading {tmp_path / directory}" in result.stderr
    assert (
        await run_mkgc("audit", "-o", "json", env=env, stdin=LINES[0].decode())
    ).list_records() == RECORDS[:1]


def test_on_a_terminal_a_missing_state_directory_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    result = run_audit()
    assert result.code == 2
    assert f"{tmp_path}/mkgc does not exist" in result.stderr
    write_lines(tmp_path / "mkgc/a.jsonl", LINES)
    assert run_audit("-o", "json").list_records() == RECORDS
