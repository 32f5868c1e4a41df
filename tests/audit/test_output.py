import csv
import io

import pytest

from tests.audit.logs import FIXTURE, MALICIOUS_TEXT, RECORDS, Stream, create_mirror, run_audit, write_lines
from tests.support.commands import run_mkgc


@pytest.fixture
def malicious_log(tmp_path):
    stream = Stream(f"{MALICIOUS_TEXT}/A").add(
        0, "intent", create_mirror(cluster=MALICIOUS_TEXT, evidence=MALICIOUS_TEXT)
    )
    stream.add(1, "deleted", create_mirror(job="other", cluster=MALICIOUS_TEXT)).add(
        2, "rejection", {"message": MALICIOUS_TEXT}
    )
    return write_lines(tmp_path / "log", stream.lines)


def test_a_piped_table_has_one_record_per_line():
    assert run_audit(FIXTURE, "--event", "failed,worker_down").stdout.splitlines() == [
        "TIME                      EVENT        CLUSTER  OBJECT       REASON    DETAIL",
        "2027-01-04T11:00:15.020Z  failed       worker2  Job ci/lint  orphaned  "
        "HTTP 503 Service Unavailable; the manager has no such Workload",
        "2027-01-04T11:00:17.000Z  worker_down  worker2  -            -         connection refused",
    ]


def test_a_terminal_gets_the_detail_below_and_once(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert run_audit(FIXTURE, "--job", "train", "--event", "deleted", terminal=True).stdout.splitlines() == [
        "TIME                  EVENT    CLUSTER  OBJECT",
        "2027-01-04T10:15:02Z  deleted  worker1  Workload ml/job-train-5f2c1",
        "    rejected: check dispatch was Rejected: refused by policy",
        "2027-01-04T10:15:02Z  deleted  worker1  Job ml/train",
    ]
    assert max(map(len, run_audit(FIXTURE, terminal=True).stdout.splitlines())) <= 80


def test_csv_has_a_row_for_each_record():
    rows = list(csv.DictReader(io.StringIO(run_audit(FIXTURE, "-o", "csv").stdout)))
    assert [row["time"] for row in rows] == [record["time"] for record in RECORDS]
    assert rows[7].items() >= {"kind": "Job", "job": "train", "cpus": "8", "gpus": "4", "seq": "7"}.items()


@pytest.mark.parametrize("mode", [[], ["--verify"], ["--group-by", "cluster"]])
@pytest.mark.parametrize("output", ["table", "json", "csv"])
def test_a_tenants_text_cannot_control_a_terminal(malicious_log, mode, output):
    text = run_audit(malicious_log, *mode, "-o", output, terminal=True).stdout
    assert "[red]x[/red]" in text
    assert text.replace("\n", "").isprintable()
    assert "\nnext" not in text


def test_json_gives_a_tenants_text_unchanged(malicious_log):
    for terminal in (False, True):
        assert (
            run_audit(malicious_log, "-o", "json", terminal=terminal).list_records()[0]["evidence"]
            == MALICIOUS_TEXT
        )


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1+1", "@SUM(A1)", "  =1+1"])
def test_a_tenants_text_is_no_formula(text, tmp_path):
    log = Stream().add(0, "held", create_mirror(cluster=text, evidence=text)).save(tmp_path)
    assert next(csv.DictReader(io.StringIO(run_audit(log, "-o", "csv").stdout)))["detail"] == f"'{text}"
    summary = run_audit(log, "--group-by", "cluster", "-o", "csv").stdout
    assert next(csv.DictReader(io.StringIO(summary)))["cluster"] == f"'{text}"


async def test_the_output_is_utf_8_in_any_locale():
    result = await run_mkgc("audit", FIXTURE, env={"PYTHONIOENCODING": "ascii"})
    assert "Budget überschritten" in result.stdout


async def test_the_help_has_an_example():
    assert "mkgc audit logs/ --job train" in (await run_mkgc("audit", "--help")).stdout


@pytest.mark.parametrize("output", ["table", "csv", "html"])
@pytest.mark.parametrize(
    ("event", "fields", "expected"),
    [
        ("rejection", {"rejectedBy": "budget-controller"}, "rejected by budget-controller"),
        ("started", {"user": "ana@example.com"}, "user ana@example.com"),
        ("deleted", {"override": "breaker"}, "--override breaker"),
        ("held", {"guard": "rollback"}, "guard: rollback"),
        ("anomaly", {"anomaly": "cluster_mismatch"}, "cluster_mismatch"),
        ("held", {"command": "mkgc apply --job ml/train"}, "mkgc apply --job ml/train"),
        ("quota_failed", {"error": "HTTP 403"}, "HTTP 403"),
    ],
)
def test_event_specific_fields_are_shown(event, fields, expected, output, tmp_path):
    log = Stream().add(0, event, create_mirror(**fields)).save(tmp_path)
    assert expected in run_audit(log, "--event", event, "-o", output).stdout


def test_a_rejection_is_listed_once_across_restarts(tmp_path):
    for index, rejection_id in enumerate(["uid/1", "uid/1", "uid/2", "uid/1"]):
        fields = create_mirror("Workload", rejectionId=rejection_id)
        Stream(f"mkgc-0/S{index}").add(index, "rejection", fields).save(tmp_path)
    records = run_audit(tmp_path, "--event", "rejection", "-o", "json").list_records()
    assert [record["stream"] for record in records] == ["mkgc-0/S0", "mkgc-0/S2"]
    for output in ("table", "csv"):
        assert run_audit(tmp_path, "-o", output).stdout.count("rejection") == 2
    assert run_audit(tmp_path, "-o", "html").stdout.count('<li class="row"><span data-event="rejection"') == 2
    # Unfiltered JSON is a complete copy.
    assert len(run_audit(tmp_path, "-o", "json").list_records()) == 4


def test_wide_output_adds_the_workload_queue_and_uid():
    heading, row = run_audit(FIXTURE, "--event", "held", "-o", "wide").stdout.splitlines()
    assert heading.split()[5:] == ["WORKLOAD", "QUEUE", "UID", "DETAIL"]
    assert row.split()[6:9] == ["job-eval-0a3f6", "team", "45ab1abb-da1b-53d3-bf51-0dcae4f338c3"]


def test_a_long_table_has_one_heading_and_keeps_its_column_widths(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    stream = Stream().add(0, "deleted", create_mirror(job="a-long-job-name"))
    for index in range(1200):
        stream.add(index + 1, "held", create_mirror())
    heading, *rows = run_audit(stream.save(tmp_path)).stdout.splitlines()
    assert [row.index("rejected") for row in rows] == [heading.index("REASON")] * 1201
