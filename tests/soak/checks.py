"""The invariants of a soak. Each function maps a violation to its instances, which are falsy if it holds."""

from tests.faults import invariants
from tests.support.scenarios import list_quota_patches

MAX_COLD_GROWTH_MIB = 40
MAX_WARM_GROWTH_MIB = 10
MAX_OPEN_FILE_GROWTH = 4


async def check_evidence(fleet, churn, misrouted_intervals):
    """A running job is deleted only on positive evidence, and keeps its quota until it is deleted."""
    # A 404 is a job that the operator has just deleted, so it was no longer running.
    deletes = [delete for delete in invariants.list_deletes(fleet) if delete.code != 404]
    mirror_names = await churn.list_mirror_names()
    deletion_times = {delete.name: delete.time for delete in deletes if delete.code < 300}
    patches = [
        patch
        for patch in list_quota_patches(fleet)
        if not any(start <= patch.time <= end for start, end in misrouted_intervals)
    ]
    since = churn.deletable_since
    return {
        "deleted without evidence": [
            d.name for d in deletes if d.name not in since or d.time < since[d.name]
        ],
        "live but missing": [job.name for job in churn.live if job.workload_name not in mirror_names],
        "quota released while the job ran": [
            patch.name
            for patch in patches
            if patch.name in mirror_names or patch.time < deletion_times.get(patch.name, patch.time)
        ],
        "nothing was deleted": not deletes,
    }


async def check_records(fleet):
    """Every write has an audit record before it and a true outcome after it."""
    deletes, patches = invariants.list_deletes(fleet), list_quota_patches(fleet)
    records = invariants.read_records(fleet.directory)
    verification = await fleet.run_mkgc("audit", *fleet.directory.glob("*/audit"), "--verify")
    return {
        "deleted with no intent": [
            delete.name for delete in invariants.find_unrecorded_deletes(deletes, records)
        ],
        "released with no intent": [p.name for p in invariants.find_unrecorded_patches(patches, records)],
        "intent with no outcome": [r["object"]["name"] for r in invariants.find_open_intents(records)],
        "false outcome": invariants.find_false_outcomes(deletes, patches, records),
        "audit log fails verification": verification.code and verification.stdout + verification.stderr,
        "token leaked to": await invariants.find_secret_leaks(fleet, fleet.sandbox.tokens.values()),
    }


def check_usage(initial, final, warm_memory_samples):
    """The permanent replica leaks neither memory nor files."""
    warm_limit = max(warm_memory_samples[:10], default=final.memory_mib) + MAX_WARM_GROWTH_MIB
    return {
        "memory grew": final.memory_mib > initial.memory_mib + MAX_COLD_GROWTH_MIB,
        "memory grew after the warm-up": final.memory_mib > warm_limit,
        "open files grew": final.open_file_count > initial.open_file_count + MAX_OPEN_FILE_GROWTH,
    }
