"""Recognises a rejection in a Workload's status, in each form that a Kueue release leaves it in."""

import re
from contextlib import suppress
from datetime import datetime
from typing import Any

import msgspec
from msgspec import Raw, Struct

from mkgc.kube.errors import InvalidResponseError
from mkgc.kube.meta import to_epoch_seconds
from mkgc.kube.response import decode
from mkgc.kueue.wire import CheckState, Condition, WorkloadStatus
from mkgc.model import Rejection
from mkgc.text import truncate

MESSAGE_LIMIT = 1000
RESET_MESSAGE = "Reset to Pending after eviction. Previously: Rejected"

_EVICTION_REASONS = ("DeactivatedDueToAdmissionCheck", "InactiveWorkloadAdmissionCheck")

# The Evicted message up to Kueue 0.17, and from 0.18. The second may end in a tenant's text.
_PREFIX = "The workload is deactivated due to "
_EVICTED_WITH_NAMES = re.compile(_PREFIX + r"Admission check\(s\): \[?([^\]]*)\]?, were rejected")
_EVICTED_WITH_MESSAGE = re.compile(
    _PREFIX + r'AdmissionCheck in Rejected state: "([^"]*)"(?: \((.*?)\)?)?', re.DOTALL
)


class _ManagedFields(Struct):
    manager: str = ""
    time: datetime | None = None
    fields: dict[str, Any] = msgspec.field(default={}, name="fieldsV1")


class _ManagedMetadata(Struct, rename="camel"):
    managed_fields: list[_ManagedFields] = []


class _ManagedObject(Struct):
    metadata: _ManagedMetadata


def list_rejections(status: WorkloadStatus, active: bool, raw: Raw | bytes) -> tuple[Rejection, ...]:
    rejections = []
    eviction = None if active else _find_eviction_by_check(status)
    messages = _parse_eviction_message(eviction.message) if eviction else None
    for check in status.admission_checks:
        time, field_manager = check.last_transition_time, ""
        if check.state == "Rejected":
            message, field_manager = check.message, _find_field_manager(raw, check.name)
        elif eviction and messages and check.name in messages:
            # Kueue 0.10 overwrites the check's message and time as it dispatches the Workload again.
            message = messages[check.name]
            time = time if check.message.startswith(RESET_MESSAGE) else eviction.last_transition_time
        elif active or not check.message.startswith(RESET_MESSAGE):
            continue
        elif messages == {} or _is_latest_reset(check, status):
            message = ""
        else:
            continue
        message, is_current = truncate(message, MESSAGE_LIMIT), check.state == "Rejected"
        rejections.append(Rejection(check.name, is_current, message, to_epoch_seconds(time), field_manager))
    return tuple(rejections)


def _find_eviction_by_check(status: WorkloadStatus) -> Condition | None:
    for condition in status.conditions:
        if (
            condition.type == "Evicted"
            and condition.status == "True"
            and condition.reason in _EVICTION_REASONS
        ):
            return condition
    return None


def _parse_eviction_message(message: str) -> dict[str, str]:
    """Return the checks that the message names, each with its own message."""
    if match := _EVICTED_WITH_NAMES.fullmatch(message):
        return dict.fromkeys(re.split(r"[, ]+", match[1]), "")
    match = _EVICTED_WITH_MESSAGE.fullmatch(message)
    return {match[1]: match[2] or ""} if match else {}


def _is_latest_reset(check: CheckState, status: WorkloadStatus) -> bool:
    """The reset message survives a reactivation, which shows as a newer reservation or eviction."""
    reset_at = to_epoch_seconds(check.last_transition_time)
    for condition in status.conditions if reset_at else ():
        delay = to_epoch_seconds(condition.last_transition_time) - reset_at
        # The timestamps of an eviction and its reset can be on either side of a full second.
        if (condition.type == "Evicted" and delay > 1) or (
            condition.type == "QuotaReserved" and condition.status == "True" and delay > 0
        ):
            return False
    return True


def _find_field_manager(raw: Raw | bytes, check_name: str) -> str:
    """Return the field manager that last wrote the check's state, or an empty string."""
    owners = []
    with suppress(InvalidResponseError, AttributeError):
        for entry in decode(raw, _ManagedObject).metadata.managed_fields:
            checks = entry.fields.get("f:status", {}).get("f:admissionChecks")
            # An empty set owns an atomic list, as in a CRD with no list type.
            if checks == {} or "f:state" in (checks or {}).get(f'k:{{"name":"{check_name}"}}', {}):
                owners.append((to_epoch_seconds(entry.time), entry.manager))
    return max(owners, default=(0, ""))[1]
