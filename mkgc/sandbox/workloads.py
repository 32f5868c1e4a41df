"""Builds Workloads, and applies the state transitions of Kueue 0.19 and later. Requires no server.

Each transition returns a modified copy, so they can be composed.
"""

import hashlib
import json
from collections.abc import Sequence
from copy import deepcopy
from datetime import UTC, datetime, timedelta

from mkgc.sandbox.client import Object
from mkgc.sandbox.crds import KUEUE
from mkgc.sandbox.jobs import LOCAL_QUEUE, ORIGIN, POD_GROUP, build_pod_spec
from mkgc.units import format_quantity, parse_quantity

CHECK = "dispatch"
CLUSTER_QUEUE = "main"
FINALIZER = f"{KUEUE}/resource-in-use"
JOB_UID = f"{KUEUE}/job-uid"


def format_timestamp(ago: float = 0) -> str:
    return f"{datetime.now(UTC) - timedelta(seconds=ago):%Y-%m-%dT%H:%M:%SZ}"


def get_workload_name(job: Object) -> str:
    """Compute the name that Kueue gives to the Workload of `job`, which must have a UID."""
    metadata = job["metadata"]
    if group := metadata.get("labels", {}).get(POD_GROUP):
        return str(group)
    parts = (job["kind"], job["apiVersion"].rpartition("/")[0], metadata["name"], metadata["uid"])
    digest = hashlib.sha1("\n".join(parts).encode(), usedforsecurity=False).hexdigest()
    return f"{job['kind'].lower()}-{metadata['name']}"[:247] + f"-{digest[:5]}"


def build_owner_reference(job: Object) -> Object:
    metadata = job["metadata"]
    reference = {key: job[key] for key in ("apiVersion", "kind")} | {k: metadata[k] for k in ("name", "uid")}
    if POD_GROUP in metadata.get("labels", {}) or job["kind"] in ("StatefulSet", "LeaderWorkerSet"):
        return reference
    return reference | {"controller": True, "blockOwnerDeletion": True}


def build_workload(
    *jobs: Object,
    name: str | None = None,
    pods: int = 1,
    requests: dict[str, str] | None = None,
    version: str = "v1beta2",
) -> Object:
    """Build the pending manager Workload of a job or of a group's pods. `requests` is per pod."""
    job, source = jobs[0], jobs[0]["metadata"]
    annotations = {k: v for k, v in source.get("annotations", {}).items() if k == f"{KUEUE}/elastic-job"}
    if job["kind"] in ("StatefulSet", "LeaderWorkerSet"):
        annotations[f"{KUEUE}/job-owner-gvk"] = f"{job['apiVersion']}, Kind={job['kind']}"
        annotations[f"{KUEUE}/job-owner-name"] = source["name"]
    in_group = POD_GROUP in source.get("labels", {})
    if in_group:
        annotations[f"{KUEUE}/is-group-workload"] = "true"
    return {
        "apiVersion": f"{KUEUE}/{version}",
        "kind": "Workload",
        "metadata": {
            "name": name or get_workload_name(job),
            "namespace": source["namespace"],
            "labels": {} if in_group else {JOB_UID: source["uid"]},
            "annotations": annotations,
            "finalizers": [FINALIZER],
            "ownerReferences": [build_owner_reference(owner) for owner in jobs],
        },
        "spec": {
            "active": True,
            "priority": 0,
            "queueName": source.get("labels", {}).get(f"{KUEUE}/queue-name", LOCAL_QUEUE),
            "podSets": [{"name": "main", "count": pods, "template": {"spec": build_pod_spec(requests)}}],
        },
    }


def build_mirror_workload(original: Object, origin: str) -> Object:
    """Build the pending mirror of the manager Workload `original`."""
    source = original["metadata"]
    metadata = {
        "name": source["name"],
        "namespace": source["namespace"],
        "labels": {k: v for k, v in source.get("labels", {}).items() if k != JOB_UID} | {ORIGIN: origin},
        "annotations": dict(source.get("annotations", {})),
    }
    spec = deepcopy(original["spec"])
    return {"apiVersion": original["apiVersion"], "kind": "Workload", "metadata": metadata, "spec": spec}


def pad_to_size(original: Object, size: int = 6000) -> Object:
    """Add environment variables until the JSON is about `size` bytes, excluding managedFields."""
    result = deepcopy(original)
    variables = result["spec"]["podSets"][0]["template"]["spec"]["containers"][0].setdefault("env", [])
    missing = size - len(json.dumps(result, separators=(",", ":")))
    # Each of these is 64 bytes.
    variables += [{"name": f"SETTING_{n:05}", "value": f"{n:028x}"} for n in range(missing // 64)]
    return result


def add_managed_fields(original: Object) -> Object:
    """Add managedFields like those of an API server, for tests that run without one."""

    def build_field_set(value: object) -> Object:
        if isinstance(value, dict):
            return {f"f:{key}": build_field_set(inner) for key, inner in value.items()}
        if isinstance(value, list):
            keyed = [(key, item) for item in value for key in ("type", "name", "uid") if key in item]
            return {
                f'k:{{"{key}":"{item[key]}"}}': {f: {} for f in build_field_set(item)} for key, item in keyed
            }
        return {}

    entries = [
        {
            "manager": manager,
            "operation": "Update",
            "apiVersion": original["apiVersion"],
            "time": format_timestamp(),
            "fieldsType": "FieldsV1",
            "fieldsV1": build_field_set({part: original.get(part, {}) for part in parts}),
        }
        for manager, parts in (("kueue", ["metadata", "spec"]), ("kueue-admission", ["status"]))
    ]
    return deepcopy(original | {"metadata": original["metadata"] | {"managedFields": entries}})


def is_condition_true(workload: Object, condition: str) -> bool:
    conditions = workload.get("status", {}).get("conditions", [])
    return any(c["type"] == condition and c["status"] == "True" for c in conditions)


def set_condition(original: Object, name: str, status: bool, reason: str, message: str = "") -> Object:
    result = deepcopy(original)
    conditions = result.setdefault("status", {}).setdefault("conditions", [])
    condition = {"type": name, "status": str(status), "reason": reason, "message": message}
    conditions[:] = [*(c for c in conditions if c["type"] != name), condition | _build_transition_time()]
    return result


def set_check_state(original: Object, name: str, state: str, message: str = "") -> Object:
    result = deepcopy(original)
    checks = result.setdefault("status", {}).setdefault("admissionChecks", [])
    by_name = {check["name"]: check for check in checks}
    by_name[name] = {"name": name, "state": state, "message": message} | _build_transition_time()
    checks[:] = by_name.values()
    return result


def backdate_transitions(original: Object, seconds: float) -> Object:
    """Set the lastTransitionTime of every condition and check to `seconds` ago."""
    result = deepcopy(original)
    for entry in (*result["status"].get("conditions", []), *result["status"].get("admissionChecks", [])):
        entry["lastTransitionTime"] = format_timestamp(seconds)
    return result


def reserve_quota(original: Object, checks: Sequence[str] = (CHECK,)) -> Object:
    """Reserve quota. Missing `checks` are added as Pending; the others keep their message, as in Kueue."""
    message = f"Quota reserved in ClusterQueue {CLUSTER_QUEUE}"
    result = set_condition(original, "QuotaReserved", True, "QuotaReserved", message)
    if is_condition_true(result, "Evicted"):
        result = set_condition(result, "Evicted", False, "QuotaReserved", "Previously: evicted")
    assignments = [_build_assignment(pod_set) for pod_set in result["spec"]["podSets"]]
    result["status"]["admission"] = {"clusterQueue": CLUSTER_QUEUE, "podSetAssignments": assignments}
    for name in checks:
        if all(check["name"] != name for check in result["status"].get("admissionChecks", [])):
            result = set_check_state(result, name, "Pending")
    return result


def admit_workload(original: Object, worker: str | None = None, check: str = CHECK) -> Object:
    """Set Admitted, and every check to Ready. Pass `worker` for a manager Workload, but not for a mirror."""
    result = set_condition(original, "Admitted", True, "Admitted", "The workload is admitted")
    for name in [entry["name"] for entry in result["status"].get("admissionChecks", [])]:
        message = f'The workload was admitted on "{worker}"' if name == check else ""
        result = set_check_state(result, name, "Ready", message)
    if worker:
        result["status"]["clusterName"] = worker
    return result


def reject_check(original: Object, message: str = "refused by policy", check: str = CHECK) -> Object:
    """Set `check` to Rejected: the state before Kueue reacts."""
    return set_check_state(original, check, "Rejected", message)


def evict_workload(
    original: Object, reason: str = "Preempted", message: str = "Preempted by another"
) -> Object:
    """Set Evicted and reset the checks. The quota stays reserved."""
    result = set_condition(original, "Evicted", True, reason, message)
    result["status"].pop("clusterName", None)
    for check in result["status"].get("admissionChecks", []):
        if check["state"] != "Pending":
            reset_message = f"Reset to Pending after eviction. Previously: {check['state']}"
            check.update(_build_transition_time(), state="Pending", message=reset_message)
    return result


def deactivate_workload(original: Object) -> Object:
    """Set `spec.active` to false, as a user does, and evict the Workload."""
    return _with_active(evict_workload(original, "Deactivated", "The workload is deactivated"), False)


def reset_rejected_check(original: Object) -> Object:
    """Apply Kueue's reaction to a Rejected check: deactivate, evict, and reset the check to Pending."""
    check = next(c for c in original["status"]["admissionChecks"] if c["state"] == "Rejected")
    cause = f'AdmissionCheck in Rejected state: "{check["name"]}" ({check["message"]})'
    message = f"The workload is deactivated due to {cause}"
    return _with_active(evict_workload(original, "DeactivatedDueToAdmissionCheck", message), False)


def release_quota(original: Object) -> Object:
    """Remove the quota reservation and the admission."""
    result = set_condition(original, "QuotaReserved", False, "Pending")
    result = set_condition(result, "Admitted", False, "NoReservation", "The workload has no reservation")
    result["status"].pop("admission", None)
    return result


def reactivate_workload(original: Object) -> Object:
    """Set `spec.active` to true. The check's message and the Evicted condition remain, as in Kueue."""
    return _with_active(original, True)


def finish_workload(original: Object, reason: str = "Succeeded") -> Object:
    return set_condition(original, "Finished", True, reason, "Job finished")


def _with_active(original: Object, active: bool) -> Object:
    return deepcopy(original | {"spec": original["spec"] | {"active": active}})


def _build_transition_time() -> Object:
    return {"lastTransitionTime": format_timestamp()}


def _build_assignment(pod_set: Object) -> Object:
    requests = pod_set["template"]["spec"]["containers"][0]["resources"]["requests"]
    usage = {
        name: format_quantity(parse_quantity(each) * pod_set["count"]) for name, each in requests.items()
    }
    flavors = dict.fromkeys(requests, "default")
    return {"name": pod_set["name"], "count": pod_set["count"], "flavors": flavors, "resourceUsage": usage}
