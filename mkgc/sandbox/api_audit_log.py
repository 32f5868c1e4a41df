"""Reads an API server's audit log, which records the requests of each user."""

import json
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

_WRITE_VERBS = ["create", "update", "patch", "delete", "deletecollection"]
# These queries use the verb create, but store nothing.
_REVIEW_RESOURCES = ("selfsubjectreviews", "selfsubjectaccessreviews")

POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [
        {"level": "None", "users": ["admin", "controllers", "kueue", "system:apiserver"]},
        {"level": "Request", "verbs": _WRITE_VERBS},
        {"level": "Metadata"},
    ],
}


@dataclass(frozen=True)
class AuditedRequest:
    time: datetime
    user: str
    verb: str  # as in RBAC: get, list, watch, create, patch, delete...
    resource: str  # "jobs" or "jobs/status"; empty for discovery
    namespace: str
    name: str
    uri: str
    code: int
    body: Any  # None unless the request has a write verb


class ApiAuditLog:
    """Covers every user except admin, the controllers and Kueue. An entry is written after its response."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offset = 0

    def discard_entries(self) -> None:
        """Exclude the requests logged so far from later results."""
        self._offset = self.path.read_bytes().rfind(b"\n") + 1

    def list_requests(self, user: str | None = None) -> list[AuditedRequest]:
        """List the requests of `user`, by default of all users, in order of arrival."""
        with self.path.open("rb") as log:
            log.seek(self._offset)
            entries = [json.loads(line) for line in log if line.endswith(b"\n")]
        # A watch is logged when it starts and again when it ends.
        requests = [
            _parse_entry(e) for e in entries if (e["verb"] == "watch") == (e["stage"] == "ResponseStarted")
        ]
        return sorted((r for r in requests if user in (None, r.user)), key=lambda r: r.time)

    def list_writes(self, user: str | None = None) -> list[AuditedRequest]:
        """List the requests that modify an object."""
        requests = self.list_requests(user)
        return [r for r in requests if r.verb in _WRITE_VERBS and r.resource not in _REVIEW_RESOURCES]


def _parse_entry(entry: dict[str, Any]) -> AuditedRequest:
    target = entry.get("objectRef", {})
    return AuditedRequest(
        time=datetime.fromisoformat(entry["requestReceivedTimestamp"]),
        user=entry["user"].get("username", ""),
        verb=entry["verb"],
        resource="/".join(target[key] for key in ("resource", "subresource") if key in target),
        namespace=target.get("namespace", ""),
        name=target.get("name", ""),
        uri=entry["requestURI"],
        code=entry.get("responseStatus", {}).get("code", 0),
        body=entry.get("requestObject"),
    )
