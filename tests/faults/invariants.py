"""Invariants that hold under every fault, checked against the API servers' own audit logs."""

import json
from datetime import datetime

from tests.support.commands import select_records

LIVE = "live"
"""A job whose name contains this must never be deleted."""
OUTCOMES = {
    "intent": {"deleted", "absent", "terminating", "spared", "failed"},
    "quota_intent": {"quota_released", "quota_unchanged", "quota_failed"},
}


def read_records(directory):
    """The audit records of every mkgc process under `directory`, without an incomplete last line."""
    files = sorted(directory.glob("*/audit/*.jsonl"))
    return [record for path in files for record in select_records(path.read_text())]


def list_deletes(fleet):
    """The DELETE requests that the workers received, from any user that mkgc can run as."""
    return [w for worker in fleet.workers for w in fleet.list_writes(worker, user=None) if w.verb == "delete"]


def find_unrecorded_deletes(requests, records):
    """The DELETE requests that have no earlier intent."""
    intent_times = {}
    for record in sorted(records, key=lambda record: record["time"]):
        if record["event"] == "intent":
            for key in ("uid", "name"):
                intent_times.setdefault(record["object"][key], datetime.fromisoformat(record["time"]))
    # A server does not log the body of a request that it refuses before reading it.
    keyed = ((r.body["preconditions"]["uid"] if r.body or r.code < 400 else r.name, r) for r in requests)
    return [request for key, request in keyed if key not in intent_times or intent_times[key] > request.time]


def find_unrecorded_patches(patches, records):
    """The quota PATCH requests that have no earlier intent."""
    intent_times = {}
    for record in sorted(records, key=lambda record: record["time"]):
        if record["event"] == "quota_intent":
            intent_times.setdefault(record["workload"]["job"], datetime.fromisoformat(record["time"]))
    return [p for p in patches if p.name not in intent_times or intent_times[p.name] > p.time]


def find_open_intents(records):
    """The intents that no outcome follows, in streams that ended with a `stopped` record."""
    stopped_streams = {record["stream"] for record in records if record["event"] == "stopped"}
    open_intents = {}
    for record in sorted(records, key=lambda record: record["seq"]):
        if record["stream"] in stopped_streams and record["object"]:
            for intent_event, outcomes in OUTCOMES.items():
                key = (record["stream"], record["object"]["uid"], intent_event)
                if record["event"] == intent_event:
                    open_intents[key] = record
                elif record["event"] in outcomes:
                    open_intents.pop(key, None)
    return list(open_intents.values())


def find_false_outcomes(requests, patches, records):
    """The names of objects whose recorded outcome contradicts what the API servers did.

    A record with an `error` states that the response was lost, and a killed process records no outcome.
    """
    stopped_streams = {record["stream"] for record in records if record["event"] == "stopped"}
    killed_records = [record for record in records if record["stream"] not in stopped_streams]

    def compare(written, get_key, intent_event, success_event, other_events):
        claimed = {get_key(r) for r in records if r["event"] == success_event and not r["error"]}
        admitted = {get_key(r) for r in records if r["event"] in (success_event, *other_events)}
        interrupted = {get_key(r) for r in killed_records if r["event"] == intent_event}
        return (claimed - written) | (written - admitted - interrupted)

    deleted = {(r.name, r.body["preconditions"]["uid"]) for r in requests if r.code < 300}
    patched = {patch.name for patch in patches if patch.code < 300}
    return [
        *compare(deleted, _get_object_key, "intent", "deleted", ("terminating", "failed")),
        *compare(
            patched, lambda r: r["workload"]["job"], "quota_intent", "quota_released", ("quota_failed",)
        ),
    ]


async def find_secret_leaks(fleet, secrets):
    """The names of the logs, audit files and Events that contain one of `secrets`."""
    files = [p for pattern in ("*/stdout", "*/stderr", "*/audit/*") for p in fleet.directory.glob(pattern)]
    texts = {str(path): path.read_text() for path in files}
    texts["Events"] = json.dumps(await fleet.manager.list_objects("Event"))
    return [name for name, text in texts.items() if any(secret in text for secret in secrets)]


def _get_object_key(record):
    return record["object"]["name"], record["object"]["uid"]
