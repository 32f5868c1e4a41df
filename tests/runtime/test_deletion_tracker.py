"""The deletion state machine: each row has the steps and the expected records."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mkgc.controllers.deletion_tracker import DeletionTracker, Delivery, Trigger
from mkgc.kinds import JOB
from mkgc.model import Action, Finding, Mirror, Reason, Verdict

KEY = ("ml", "job-train")


def build_finding(reason=Reason.REJECTED):
    return Finding(
        key=KEY,
        mirror=Mirror(worker="worker1", resource=JOB, namespace="ml", name="train", uid="uid"),
        verdict=Verdict(Action.DELETE, reason, ""),
        garbage_since=0,
        owner=None,
        workload_name=KEY[1],
        job_name="train",
        local_queue="",
        admitted=True,
        requests=(),
    )


FINDING = build_finding()
STEPS = {
    "confirm": lambda tracker: tracker.confirm(KEY, FINDING, "server", 1),
    "confirm_orphan": lambda tracker: tracker.confirm(KEY, build_finding(Reason.ORPHANED), "server", 2),
    "accept": lambda tracker: tracker.update(KEY, FINDING, delivery=Delivery.ACCEPTED),
    "lose_response": lambda tracker: tracker.update(KEY, FINDING, delivery=Delivery.UNKNOWN),
    "403": lambda tracker: tracker.record_failure(KEY, FINDING, "403", "forbidden"),
    "500": lambda tracker: tracker.record_failure(KEY, FINDING, "500", "internal error"),
    "terminate": lambda tracker: tracker.mark_terminating(KEY, FINDING, ("example.com/slow",), 0),
    "abandon": lambda tracker: tracker.abandon("the worker was removed"),
    "close": DeletionTracker.close,
}
STEPS |= {t.name.lower(): lambda tracker, t=t: tracker.apply(KEY, FINDING, t) for t in Trigger}


def run_steps(steps):
    events = []
    tracker = DeletionTracker(lambda event, finding, **fields: events.append(event))
    for step in steps:
        STEPS[step](tracker)
    return events, tracker


@pytest.mark.parametrize(
    ("steps", "expected_events", "is_tracked"),
    [
        ("confirm accept found_gone", "intent deleted", False),
        ("confirm found_gone", "intent absent", False),
        ("confirm lose_response found_gone", "intent deleted", False),
        ("confirm 403 confirm 403 500 confirm accept found_gone", "intent failed failed deleted", False),
        ("confirm confirm_orphan", "intent intent", True),
        (
            "confirm accept terminate terminate timed_out timed_out found_gone",
            "intent terminating stuck deleted",
            False,
        ),
        ("confirm terminate found_gone", "intent terminating absent", False),
        ("confirm accept terminate found_in_use", "intent terminating", True),
        ("confirm accept terminate found_restored confirm", "intent terminating intent", True),
        ("confirm found_in_use found_in_use confirm", "intent spared intent", True),
        ("found_in_use discarded", "spared", False),
        ("confirm marked_finished confirm accept found_gone", "intent deleted", False),
        ("simulated simulated discarded", "would_delete", False),
        ("simulated confirm", "would_delete intent", True),
        ("403 discarded", "failed", False),
        ("found_gone timed_out", "", False),
        ("confirm abandon", "intent failed", False),
        ("confirm close", "intent spared", True),
        ("confirm lose_response close", "intent failed", False),
        ("confirm 403 lose_response close", "intent failed failed", False),
        ("confirm 403 close", "intent failed", True),
        ("confirm accept terminate close", "intent terminating", True),
    ],
)
def test_steps_give_the_expected_records(steps, expected_events, is_tracked):
    events, tracker = run_steps(steps.split())
    assert (events, bool(tracker.deletions)) == (expected_events.split(), is_tracked)


@settings(derandomize=True, database=None, deadline=None, max_examples=500)
@given(st.lists(st.sampled_from(list(STEPS)), max_size=12))
def test_each_result_follows_an_intent_and_each_intent_gets_an_outcome(steps):
    events, _ = run_steps([*steps, "abandon"])
    has_intent = False
    for event in events:
        assert has_intent or event not in ("deleted", "absent", "terminating", "stuck")
        has_intent = event == "intent" or (has_intent and event not in ("deleted", "absent", "spared"))
    assert events[-1:] != ["intent"]
