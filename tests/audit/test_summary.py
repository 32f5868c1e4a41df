import pytest

from mkgc.audit.query import sorter
from tests.audit.logs import FIXTURE, Stream, create_mirror, run_audit


def create_mirrors(**fields):
    return [create_mirror("Workload", **fields), create_mirror("Job", **fields)]


# Each mirror is deleted ten seconds after the previous one.
CASES = {
    "a Workload, its job and its pod": ([*create_mirrors(), create_mirror("Pod")], 1, 3, 4),
    "recorded by two replicas": (create_mirrors() + create_mirrors(), 1, 2, 4),
    "on two workers": (create_mirrors() + create_mirrors(cluster="worker2"), 1, 4, 4),
    "never admitted": (create_mirrors(admitted=False), 1, 2, 0),
    "admitted on the second worker": (
        create_mirrors(admitted=False) + create_mirrors(cluster="worker2"),
        1,
        4,
        4,
    ),
    "Kueue re-created the mirror": (
        create_mirrors() + create_mirrors(run=2, since=25, admitted=False),
        1,
        4,
        4,
    ),
    "ran and was rejected again": (
        create_mirrors() + create_mirrors(run=2, since=25, cluster="worker2"),
        1,
        4,
        8,
    ),
    "the job was deleted after a restart": (
        [create_mirror("Workload"), create_mirror(since=15, owner=None)],
        1,
        2,
        4,
    ),
    "two orphans": (create_mirrors(owner=None) + create_mirrors(job="other", owner=None), 2, 4, 8),
    "a new Workload of the same name": (create_mirrors() + create_mirrors(run=2, owner="new"), 2, 4, 8),
    "invalid quantity": (create_mirrors(requests={"nvidia.com/gpu": "many"}), 1, 2, 0),
}


@pytest.mark.parametrize("case", CASES)
def test_a_job_counts_once(case, tmp_path):
    mirrors, *expected = CASES[case]
    for number, fields in enumerate(mirrors, 1):
        Stream(f"mkgc-0/S{number}").add(10 * number, "deleted", fields).save(tmp_path)
    total = run_audit(tmp_path, "--summary", "-o", "json").json()
    assert [total["workloads"], total["collected"], total["gpusFreed"]] == expected


def test_the_table_has_a_row_for_each_group_and_a_total():
    assert run_audit(FIXTURE, FIXTURE, "--summary", "--group-by", "cluster").stdout.splitlines() == [
        "CLUSTER  WORKLOADS  COLLECTED  DRY RUN  FAILURES  HOLDS  MEDIAN  P99   CPUS  GPUS  CPU-HOURS  GPU-HOURS",  # noqa: E501
        "worker1  1          2          0        0         0      30ms    43ms  8     4     <0.1       <0.1",
        "worker2  1          1          1        1         1      2h      2h    0.5   0     1.1        0",
        "TOTAL    2          3          1        1         1      43ms    2h    8.5   4     1.1        <0.1",
        "",
        "Dry run: what enforcement would free",
        "CLUSTER  MIRRORS  CPUS  GPUS  CPU-HOURS  GPU-HOURS",
        "worker2  1        16    8     32.0       16.0",
        "TOTAL    1        16    8     32.0       16.0",
    ]
    assert "DRY RUN" not in run_audit(FIXTURE, "--summary", "--cluster", "worker1").stdout


@pytest.mark.parametrize(
    ("group_by", "expected"),
    [
        ("namespace", {"ci": 1, "ml": 2}),
        ("queue", {"ci/builds": 1, "ml/team": 2}),
        ("reason", {"orphaned": 1, "rejected": 2}),
        ("day", {"2027-01-04": 3, "2027-01-05": 0}),
    ],
)
def test_each_grouping_splits_the_total(group_by, expected):
    rows = run_audit(FIXTURE, "--group-by", group_by, "-o", "json").list_records()
    assert {row[group_by]: row["collected"] for row in rows} == expected | {None: 3}


def test_a_filter_narrows_the_summary():
    assert run_audit(FIXTURE, "--summary", "-n", "ci", "-o", "csv").stdout.splitlines()[1] == (
        '"TOTAL",1,1,1,0,0,7800.0,7800.0,0.5,0,1.083333,0,0,0,0,0'
    )


def test_the_percentiles_are_exact_when_spilled_to_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(sorter, "MEMORY_LIMIT", 10_000)
    stream = Stream()
    for second in range(1, 201):
        stream.add(second, "deleted", create_mirror(job=f"job{second}"))
    total = run_audit(stream.save(tmp_path), "--summary", "-o", "json").json()
    assert (total["medianSeconds"], total["p99Seconds"], total["cpusFreed"]) == (100, 198, 100)


HOUR = 3600
WORKLOAD, JOB = create_mirrors()
OTHER_WORKER = create_mirror("Workload", cluster="worker2", admitted=False)
RERUN = create_mirror("Workload", run=2, since=2 * HOUR)
# Records as (hour, event, fields), then gpusFreed, gpuHours, wouldFreeGpus and wouldFreeGpuHours.
COST_CASES = {
    "requests count once, until the last mirror": (
        [(1, "deleted", WORKLOAD), (2, "deleted", JOB)],
        4,
        8,
        0,
        0,
    ),
    "the job is stuck": ([(1, "deleted", WORKLOAD), (2, "stuck", JOB)], 0, 0, 0, 0),
    "the job is terminating": ([(1, "deleted", WORKLOAD), (1, "terminating", JOB)], 0, 0, 0, 0),
    "the job cannot be deleted": ([(1, "deleted", WORKLOAD), (1, "failed", JOB)], 0, 0, 0, 0),
    "the stuck job lost its Workload": (
        [(1, "deleted", WORKLOAD), (2, "stuck", create_mirror(admitted=False, owner=None))],
        0,
        0,
        0,
        0,
    ),
    "the stuck job is deleted": (
        [(1, "deleted", WORKLOAD), (2, "stuck", JOB), (5, "deleted", JOB)],
        4,
        20,
        0,
        0,
    ),
    "the job is absent": ([(1, "deleted", WORKLOAD), (1, "failed", JOB), (2, "absent", JOB)], 4, 4, 0, 0),
    "a queued mirror fails": ([(1, "deleted", WORKLOAD), (2, "failed", OTHER_WORKER)], 4, 4, 0, 0),
    "a queued mirror is deleted later": (
        [(1, "deleted", WORKLOAD), (9, "deleted", OTHER_WORKER)],
        4,
        4,
        0,
        0,
    ),
    "two runs": ([(1, "deleted", WORKLOAD), (4, "deleted", RERUN)], 8, 12, 0, 0),
    "an earlier run was held": ([(1, "held", JOB), (4, "deleted", RERUN)], 4, 8, 0, 0),
    "garbageSince is unknown": ([(1, "deleted", JOB | {"garbageSince": None})], 4, 0, 0, 0),
    "garbageSince is in the future": ([(1, "deleted", RERUN)], 4, 0, 0, 0),
    "a dry run": ([(3, "would_delete", WORKLOAD), (3, "would_delete", JOB)], 0, 0, 4, 12),
    "two dry runs": ([(1, "would_delete", WORKLOAD), (5, "would_delete", WORKLOAD)], 0, 0, 4, 20),
    "a dry run, then enforcement": ([(1, "would_delete", WORKLOAD), (2, "deleted", WORKLOAD)], 4, 8, 0, 0),
    "enforcement, then a dry run": ([(1, "deleted", WORKLOAD), (3, "would_delete", RERUN)], 4, 4, 4, 4),
}


@pytest.mark.parametrize("case", COST_CASES)
def test_cost_is_requests_times_the_time_as_garbage(case, tmp_path):
    records, *expected = COST_CASES[case]
    stream = Stream()
    for hour, event, fields in records:
        stream.add(hour * HOUR, event, fields)
    for row in run_audit(stream.save(tmp_path), "--group-by", "queue", "-o", "json").list_records():
        assert [
            row[key] for key in ("gpusFreed", "gpuHours", "wouldFreeGpus", "wouldFreeGpuHours")
        ] == expected
        assert (row["cpuHours"], row["wouldFreeCpuHours"]) == (expected[1] / 8, expected[3] / 8)
