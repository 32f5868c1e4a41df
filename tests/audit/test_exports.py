"""Records that a log store has nested, reordered or extended."""

import csv
import io
import json

import pytest

from mkgc.audit.query import extractor, sources
from tests.audit.logs import LINES, RECORDS, Stream, create_mirror, run_audit, write_lines

TEXTS = [line.decode().rstrip() for line in LINES]


def format_json_lines(items, **options):
    return "".join(json.dumps(item, **options) + "\n" for item in items)


def format_csv(cells, **options):
    output = io.StringIO()
    csv.writer(output, **options).writerows([("time", "message"), *(("12:00", cell) for cell in cells)])
    return output.getvalue()


def wrap_strings(texts):
    return [{"time": "12:00", "stream": "stdout", "log": text + "\n"} for text in texts]


# Each export, and the checks that --verify must report as impossible.
EXPORTS = {
    "a string in each line": (lambda texts: format_json_lines(wrap_strings(texts)), ""),
    "strings in one document": (lambda texts: json.dumps({"events": wrap_strings(texts)}, indent=4), ""),
    "strings in arrays": (
        lambda texts: json.dumps({"result": [{"values": [["1", text] for text in texts]}]}),
        "",
    ),
    "one string with all lines": (lambda texts: json.dumps({"body": "\n".join(texts)}), ""),
    "a string in a string": (
        lambda texts: format_json_lines(wrap_strings(map(json.dumps, wrap_strings(texts)))),
        "",
    ),
    "logfmt": (lambda texts: "".join(f"ts=12:00 msg={json.dumps(text)} pod=mkgc-0\n" for text in texts), ""),
    "CSV": (format_csv, ""),
    "CSV with semicolons": (lambda texts: format_csv(texts, delimiter=";"), ""),
    "CSV of envelopes": (lambda texts: format_csv(map(json.dumps, wrap_strings(texts))), ""),
    "an object in each line": (
        lambda texts: "".join(f'{{"a":{{"b":1}},"body":{text},"c":"}}"}}\n' for text in texts),
        "",
    ),
    "labels as a prefix": (lambda texts: "".join(f'12:00 {{pod="mkgc-0"}} {text}\n' for text in texts), ""),
    "newest first": (
        lambda texts: "".join(f'{{pod="mkgc-0"}} {text}\n' for text in reversed(texts)),
        "line order",
    ),
    "objects with sorted keys": (
        lambda texts: json.dumps([{"payload": json.loads(text)} for text in texts], indent=2, sort_keys=True),
        "hashes",
    ),
    "sorted keys, newest first": (
        lambda texts: format_json_lines(map(json.loads, reversed(texts)), sort_keys=True),
        "hashes and the line order",
    ),
}


def save_export(directory, name, texts=TEXTS):
    return write_lines(directory / "export", [EXPORTS[name][0](texts).encode()])


def list_findings(*paths):
    result = run_audit(*paths, "--verify", "-o", "json")
    return result.code, [item for item in result.list_records() if item["finding"] != "stream_end"]


@pytest.mark.parametrize("chunk_bytes", [50, sources.CHUNK_BYTES])
@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_gives_the_original_records(name, chunk_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "CHUNK_BYTES", chunk_bytes)
    export = save_export(tmp_path, name)
    result = run_audit(export, "-o", "json")
    assert (result.code, result.list_records()) == (0, RECORDS)
    assert "damaged" not in result.stderr
    assert run_audit(export, "--job", "train", "-o", "json").list_records() == RECORDS[3:11]


@pytest.mark.parametrize("with_original", [False, True])
@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_has_no_break_and_impossible_checks_are_reported_once(name, with_original, tmp_path):
    original = [write_lines(tmp_path / "original", LINES)] if with_original else []
    code, findings = list_findings(save_export(tmp_path, name), *original)
    details = [item["detail"] for item in findings if item["finding"] == "unverified"]
    assert (code, len(details)) == (0, bool(EXPORTS[name][1]))
    assert all(f"so the {EXPORTS[name][1]} could not" in detail for detail in details)


@pytest.mark.parametrize("name", EXPORTS)
def test_a_record_missing_from_an_export_is_a_break(name, tmp_path):
    code, findings = list_findings(save_export(tmp_path, name, TEXTS[:6] + TEXTS[7:]))
    assert (code, findings[0]["finding"]) == (1, "missing")


@pytest.mark.parametrize("name", [name for name, (_, checks) in EXPORTS.items() if "hashes" not in checks])
def test_an_edit_is_a_break_in_an_export_that_keeps_the_bytes(name, tmp_path):
    texts = [*TEXTS[:6], TEXTS[6].replace("worker1", "worker9"), *TEXTS[7:]]
    code, findings = list_findings(save_export(tmp_path, name, texts))
    assert (code, findings[0]["finding"]) == (1, "edited")


def test_fields_added_by_a_shipper_are_no_break(tmp_path):
    export = write_lines(tmp_path / "export", [line[:-2] + b',"pod":"mkgc-0"}\n' for line in LINES])
    code, findings = list_findings(export)
    assert (code, [item["finding"] for item in findings].count("unverified")) == (0, 1)


def test_reformatting_a_file_of_the_writer_is_a_break(tmp_path):
    stream = Stream().add(0, "leading").add(1, "stopped")
    stream.lines = [line.replace(b",", b", ") for line in stream.lines]
    assert list_findings(stream.save(tmp_path))[0] == 1


@pytest.mark.parametrize("name", ["a string in each line", "CSV", "logfmt"])
def test_a_truncated_nested_record_is_reported(name, tmp_path):
    result = run_audit(save_export(tmp_path, name, [TEXTS[0], TEXTS[1][:100], *TEXTS[2:]]), "-o", "json")
    assert result.list_records() == RECORDS[:1] + RECORDS[2:]
    assert "damaged record: it is truncated" in result.stderr


@pytest.mark.parametrize("name", EXPORTS)
def test_a_record_quoted_in_a_tenants_message_is_not_a_record(name, tmp_path):
    stream = Stream().add(0, "rejection", create_mirror(message=TEXTS[7], admissionNote=TEXTS[6]))
    export = save_export(tmp_path, name, [stream.lines[0].decode().rstrip()])
    assert [record["event"] for record in run_audit(export, "-o", "json").list_records()] == ["rejection"]


def test_a_document_larger_than_the_line_limit_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(extractor, "MAX_LINE_BYTES", 3000)
    for name in ("strings in one document", "objects with sorted keys"):
        assert run_audit(save_export(tmp_path, name), "-o", "json").list_records() == RECORDS


def test_a_saved_plan_is_not_a_damaged_record(tmp_path):
    plan = {"items": [{"uid": "1", "garbageSince": None, "admitted": True, "requests": {"cpu": "1"}}]}
    write_lines(tmp_path / "plan.json", [json.dumps(plan, indent=2).encode()])
    write_lines(tmp_path / "log.jsonl", LINES)
    assert run_audit(tmp_path, "--verify").code == 0
