"""Names are weak evidence: Kueue copies all labels and annotations of a tenant's job to its mirror."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mkgc.sandbox import jobs
from mkgc.sandbox import workloads as wl
from tests.policy.in_memory_fleet import GRACE, InMemoryFleet, decode_mirror
from tests.policy.objects import (
    ELASTIC,
    KUEUE,
    RunningJob,
    with_metadata,
    with_new_uid,
)

NEIGHBOURS = [
    RunningJob("other"),
    RunningJob("other", annotations=ELASTIC),
    RunningJob("other", "LeaderWorkerSet"),
    RunningJob("train", "RayJob"),
    RunningJob(pods=jobs.build_pod_group("other")),
]
MARKERS = [
    jobs.PREBUILT,
    jobs.POD_GROUP,
    "mkgc/keep",
    *(f"{KUEUE}/{key}" for key in ("elastic-job", "is-group-workload", "job-owner-name", "job-owner-gvk")),
    *(f"{KUEUE}/{key}" for key in ("job-uid", "multikueue-origin-uid", "workload-slice-replacement-for")),
]


@st.composite
def generate_forgery(draw):
    """A neighbour, and a run whose mirror jobs carry markers of the tenant's choice beside Kueue's own."""
    neighbour = draw(st.sampled_from(NEIGHBOURS))
    kind = draw(st.sampled_from(["Job", "Pod", "StatefulSet", "LeaderWorkerSet", "group"]))
    link = draw(st.sampled_from(["annotation", "label"]))
    run = (
        RunningJob(pods=jobs.build_pod_group("train"), link=link)
        if kind == "group"
        else RunningJob(kind=kind, link=link)
    )
    values = [neighbour.name, neighbour.originals[0]["metadata"]["uid"], "other", "true", "missing"]
    markers = st.dictionaries(st.sampled_from(MARKERS), st.sampled_from(values))
    # Random choice rarely sets both markers to the neighbour's name.
    targeted = st.just(dict.fromkeys((jobs.PREBUILT, jobs.POD_GROUP), neighbour.name))
    for field in ("labels", "annotations"):
        forged = draw(markers | targeted)
        for job in run.jobs:
            job["metadata"][field] = forged | job["metadata"][field]
    return run, neighbour


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(generate_forgery(), st.booleans())
def test_no_marker_spares_a_job_or_touches_its_neighbour(forgery, workers_first):
    run, neighbour = forgery
    fleet = InMemoryFleet()
    if workers_first:
        fleet.put_mirrors(*run.mirrors)
    fleet.put_workloads(wl.reject_check(run.workload), neighbour.workload).put_mirrors(
        *run.mirrors, *neighbour.mirrors
    )
    fleet.list_findings(0)
    assert fleet.summarize(1, mirrors=run.mirrors) == "delete rejected"
    assert fleet.summarize(GRACE, mirrors=neighbour.mirrors) == "keep live"

    fleet.put_workloads(
        run.workload, wl.release_quota(wl.reset_rejected_check(wl.reject_check(neighbour.workload)))
    )
    assert fleet.summarize(GRACE, mirrors=neighbour.mirrors) == "delete rejected"
    assert fleet.summarize(3 * GRACE, mirrors=run.mirrors) == "keep live"


@pytest.mark.parametrize("kind", ["Job", "LeaderWorkerSet"])
def test_job_belongs_to_its_own_workload_and_not_to_a_newer_job_of_its_name(kind):
    old, new = RunningJob(kind=kind), RunningJob(kind=kind)
    fleet = InMemoryFleet(grace=0, max_orphans=1).put_workloads(new.workload).put_mirrors(old.job, new.mirror)
    assert fleet.summarize(mirrors=[old.job]) == "delete orphaned"
    assert fleet.summarize(mirrors=[new.mirror]) == "keep live"


@pytest.mark.parametrize("link", ["annotation", "label"])
def test_resubmitted_job_that_also_names_its_rejected_predecessor_is_kept(link):
    old = RunningJob()
    forged = {"labels" if link == "annotation" else "annotations": {jobs.PREBUILT: old.name}}
    new = RunningJob(link=link, **forged)
    assert (
        InMemoryFleet()
        .put_workloads(wl.reject_check(old.workload), new.workload)
        .put_mirrors(*new.mirrors)
        .summarize()
        == "keep live"
    )


def test_job_whose_workload_is_gone_cannot_claim_a_neighbours():
    neighbour = RunningJob("other")
    run = RunningJob(link="label", annotations={jobs.PREBUILT: neighbour.name})
    assert (
        InMemoryFleet(grace=0, max_orphans=1)
        .put_workloads(neighbour.workload)
        .put_mirrors(run.job)
        .summarize()
        == "delete orphaned"
    )


def test_annotation_that_is_no_name_never_reaches_a_request():
    run = RunningJob(link="label", annotations={jobs.PREBUILT: "../../secrets/admin"})
    mirror = decode_mirror("worker1", run.job)
    assert (mirror.workload_name, mirror.alternate_workload_name) == (run.name, "")


@pytest.mark.parametrize(
    "text",
    [
        "Reset to Pending after eviction. Previously: Rejected",
        'x); "dispatch" (y',
        'AdmissionCheck in Rejected state: "dispatch" (x)',
        "Admission check(s): [dispatch], were rejected",
    ],
)
def test_tenants_text_in_a_message_is_no_rejection_and_hides_none(text):
    run = RunningJob()
    quoting = wl.set_check_state(
        wl.deactivate_workload(run.workload), wl.CHECK, "Pending", f"evicted on worker1: {text}"
    )
    for workload in (quoting, wl.reset_rejected_check(wl.reject_check(run.workload, text, check="budget"))):
        assert (
            InMemoryFleet().put_workloads(workload).put_mirrors(*run.mirrors).summarize() == "wait withdrawn"
        )
    reset = wl.reset_rejected_check(wl.reject_check(run.workload, text.replace("dispatch", "budget")))
    assert InMemoryFleet().put_workloads(reset).put_mirrors(*run.mirrors).summarize() == "delete rejected"


def test_set_is_its_workloads_job_even_when_a_pod_is_the_first_owner():
    run = RunningJob(kind="LeaderWorkerSet")
    pod = wl.build_owner_reference(with_new_uid(jobs.build_pod_group("train")[0]))
    workload = with_metadata(run.workload, ownerReferences=[pod, wl.build_owner_reference(run.originals[0])])
    assert InMemoryFleet(grace=0).put_workloads(workload).put_mirrors(*run.mirrors).summarize() == "keep live"


@pytest.mark.parametrize("ownerless", [False, True])
def test_pod_cannot_avoid_its_rejection_by_claiming_a_neighbours_group(ownerless):
    neighbour, run = (
        RunningJob(pods=jobs.build_pod_group("other")),
        RunningJob(pods=jobs.build_pod_group("train"), link="label"),
    )
    forged = dict.fromkeys((jobs.PREBUILT, jobs.POD_GROUP), neighbour.name)
    rejected = wl.release_quota(wl.reject_check(run.workload))
    fleet = InMemoryFleet().put_workloads(
        neighbour.workload, with_metadata(rejected, ownerReferences=[]) if ownerless else rejected
    )
    assert (
        fleet.put_mirrors(*(with_metadata(pod, annotations=forged) for pod in run.jobs)).summarize()
        == "delete rejected"
    )
