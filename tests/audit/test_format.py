"""format1.jsonl is never edited: every later release must open it."""

import json
from pathlib import Path

import jsonschema

from mkgc.audit.record import Event
from mkgc.audit.schema import generate_schema
from tests.audit.logs import FIXTURE, RECORDS, Stream, run_audit


def test_a_format_1_log_is_reproduced_byte_for_byte_and_verifies():
    assert run_audit(FIXTURE, "-o", "json").stdout.encode() == FIXTURE.read_bytes()
    result = run_audit(FIXTURE, "--verify")
    assert result.code == 0
    assert result.stdout.endswith("29 records in 3 streams: no break, 0 intents with no outcome.\n")


def test_the_format_1_log_has_every_event_of_version_0_1():
    added_events = {"quota_intent", "quota_unchanged", "quota_failed", "anomaly"}
    assert {record["event"] for record in RECORDS} == set(Event) - added_events


def test_the_published_schema_is_current():
    published = Path(__file__).parents[2] / "docs/audit.schema.json"
    assert published.read_text() == generate_schema() + "\n", (
        "run python -m mkgc.audit.schema > docs/audit.schema.json"
    )


def test_the_schema_accepts_every_record_and_refuses_a_wrong_one():
    validator = jsonschema.Draft202012Validator(json.loads(generate_schema()))
    assert all(map(validator.is_valid, RECORDS))
    assert not validator.is_valid(RECORDS[0] | {"seq": "1"})


def test_a_later_format_opens_with_its_new_fields_and_events(tmp_path):
    log = Stream().add(0, "moved", {"audit": 2, "region": {"name": "east"}}).save(tmp_path)
    assert run_audit(log, "-o", "json").json()["region"] == {"name": "east"}
    assert "moved" in run_audit(log).stdout
    for flags in (["--verify"], ["--summary"], ["-o", "csv"], ["-o", "html"]):
        assert run_audit(log, *flags).code == 0
