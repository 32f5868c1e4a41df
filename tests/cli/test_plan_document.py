"""Reading a saved plan."""

import json

import pytest
import yaml

from mkgc.diagnostics.plan_document import FORMAT, parse_plan
from mkgc.errors import SettingsError

ITEM = {"cluster": "no", "apiVersion": "batch/v1", "kind": "Job", "namespace": "1e3", "name": "sweep"}
ITEM |= {"uid": "0123", "action": "delete", "reason": "rejected", "evidence": "budget \N{ROCKET}"}
DOCUMENT = {
    "manager": {"server": "https://manager.example", "origin": "multikueue", "clusterUids": []},
    "options": {"namespaces": [], "grace": 15, "maxOrphans": 0, "overrides": [], "duplicateCluster": None},
    "items": [ITEM],
    "strandedQuota": [],
    "format": FORMAT,
}
TEXTS = {"json": json.dumps(DOCUMENT, indent=2), "yaml": yaml.safe_dump(DOCUMENT, sort_keys=False)}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("output", TEXTS)
def test_plan_is_read_as_shells_and_editors_save_it(output, encoding):
    [item] = parse_plan(TEXTS[output].replace("\n", "\r\n").encode(encoding), "plan").items
    assert (item.cluster, item.namespace, item.uid, item.action) == ("no", "1e3", "0123", "delete")


@pytest.mark.parametrize("output", TEXTS)
def test_every_truncation_is_refused(output):
    data = TEXTS[output].rstrip().encode()
    for length in range(len(data)):
        with pytest.raises(SettingsError, match="truncated"):
            parse_plan(data[:length], "plan")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (json.dumps({"clusters": [], "items": [ITEM]}), "not a plan"),
        (json.dumps(DOCUMENT | {"items": [ITEM | {"uid": ""}]}), r"items\[0\].uid"),
        (json.dumps(DOCUMENT | {"items": [ITEM | {"action": "Delete"}]}), r"items\[0\].action"),
        ("[]", "not a plan"),
        ("[" * 1_000_000, "malformed"),
    ],
    ids=["older version", "empty UID", "unknown action", "list", "deep nesting"],
)
def test_malformed_plan_is_refused_with_its_cause(text, expected):
    with pytest.raises(SettingsError, match=expected):
        parse_plan(text.encode(), "plan")
