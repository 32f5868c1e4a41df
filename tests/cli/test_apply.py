import json
import os
import pty
import signal
import subprocess
from contextlib import contextmanager

import pytest

from tests.cli.output import list_commands, unwrap_text
from tests.support.commands import MKGC, build_environment, select_records
from tests.support.scenarios import (
    RUNNING,
    build_finalizer_patch,
    delete_mirrors,
    get_active_count,
    list_worker_writes,
    reject_and_reset,
    start_duplicate,
    start_jobs,
    start_orphans,
)
from tests.support.waiting import wait_until


@pytest.fixture(autouse=True)
def _set_state_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def read_records(fleet, event=None):
    paths = sorted((fleet.directory / "state/mkgc").glob("*.jsonl"))
    return [record for path in paths for record in select_records(path.read_text(), event)]


async def save_plan(fleet, *flags, output="json"):
    path = fleet.directory / f"plan.{output}"
    path.write_text((await fleet.run_mkgc("plan", "-o", output, *flags)).stdout)
    return path


@contextmanager
def start_apply(fleet, *flags):
    """Yield the process, whose standard input and standard error are a terminal, and that terminal."""
    terminal, device = pty.openpty()
    os.set_blocking(terminal, False)
    env = build_environment({"KUBECONFIG": fleet.kubeconfig, "TERM": "xterm"})
    process = subprocess.Popen(
        [*MKGC, "apply", *flags], stdin=device, stdout=subprocess.PIPE, stderr=device, env=env, text=True
    )
    with process, open(terminal, "r+b", buffering=0) as file, open(device):  # noqa: PTH123
        try:
            yield process, file
        finally:
            process.kill()


async def wait_for_text(terminal, text):
    displayed = bytearray()
    await wait_until(lambda: displayed.extend(terminal.read() or b"") or text in displayed, timeout=30)


async def test_yes_deletes_the_selected_job_releases_its_quota_and_records_it(fleet):
    selected, other = await start_jobs(fleet, "train", 2)
    await reject_and_reset(fleet, selected, other)
    dry_run = await fleet.run_mkgc("apply", "--dry-run", "--audit-log", fleet.directory / "dry")
    assert (dry_run.code, "4 dry run" in dry_run.stdout, fleet.list_writes()) == (0, True, [])

    result = await fleet.run_mkgc("apply", "--yes", "--job", selected.name)

    assert (result.code, result.stderr) == (0, "")
    assert "Deleted 2 of 2 mirrors. Released the quota of 1 Workload." in unwrap_text(result.stdout)
    assert (await fleet.get_mirror_kinds(selected), await fleet.get_mirror_kinds(other)) == ({}, RUNNING)
    assert (await get_active_count(fleet, selected), await get_active_count(fleet, other)) == (0, 1)
    assert {record["workload"]["job"] for record in read_records(fleet) if record["workload"]} == {"train-0"}
    assert len(read_records(fleet, "intent")) == len(read_records(fleet, "deleted")) == 2
    assert (await fleet.run_mkgc("audit", fleet.directory / "state/mkgc", "--verify")).code == 0


async def test_saved_plan_deletes_nothing_that_was_reactivated_recreated_or_rejected_after_it(fleet):
    unchanged, reactivated, recreated, later = await start_jobs(fleet, "train", 4)
    await reject_and_reset(fleet, unchanged, reactivated, recreated)
    path = await save_plan(fleet)
    await fleet.reactivate(reactivated)
    await delete_mirrors(fleet.worker1, recreated)
    await fleet.reactivate(recreated)
    await fleet.dispatch(recreated, ["worker1"])
    await fleet.run(recreated)
    await reject_and_reset(fleet, recreated, later)

    result = await fleet.run_mkgc("apply", path)

    assert result.code == 1
    assert {write.name for write in list_worker_writes(fleet)} == {unchanged.name, unchanged.workload_name}
    assert [await get_active_count(fleet, job) for job in (unchanged, recreated, later)] == [0, 1, 1]
    text = unwrap_text(result.stdout)
    assert f"skipped worker1 {fleet.namespace} Job/train-1 the verdict has changed to keep (live)" in text
    assert f"replaced worker1 {fleet.namespace} Job/train-2" in text
    assert "train-3" not in text


async def test_job_is_skipped_if_its_mirror_workload_was_recreated(fleet):
    job = await fleet.start("train")
    await fleet.reject(job)
    path = await save_plan(fleet)
    await fleet.worker1.delete(job.workload)
    await fleet.dispatch(job, ["worker1"])
    result = await fleet.run_mkgc("apply", path)

    assert (result.code, list_worker_writes(fleet), read_records(fleet, "intent")) == (1, [], [])
    assert "its mirror Workload is not in the plan" in result.stdout


async def test_yaml_plan_on_standard_input_keeps_its_override_and_grace_period(fleet):
    selected, other = await start_orphans(fleet, "orphan", 2)
    flags = ("--grace", "0", "--job", selected.name, "--override", "breaker")
    text = (await save_plan(fleet, *flags, output="yaml")).read_text()
    result = await fleet.run_mkgc("apply", "-", stdin=text)

    assert result.code == 0, result.stdout
    assert (await fleet.get_mirror_kinds(selected), await fleet.get_mirror_kinds(other)) == ({}, RUNNING)
    assert [record["override"] for record in read_records(fleet, "deleted")] == ["breaker"] * 2
    repeated = await fleet.run_mkgc("apply", "-", stdin=text)
    assert (repeated.code, "2 already gone" in repeated.stdout) == (0, True)


async def test_printed_commands_resolve_a_held_orphan_and_a_duplicate_but_keep_the_last_copy(fleet):
    [orphan] = await start_orphans(fleet, "orphan", 1)
    duplicate = await start_duplicate(fleet, "duplicate")
    await wait_until(lambda: fleet.count_pods(duplicate), {"worker1": 1, "worker2": 1})
    plan = await fleet.run_mkgc("plan", "--grace", "0", "--context", "manager")
    assert "old, 1 active pod" in plan.stdout
    first_copy, held_orphan, second_copy = list_commands(plan.stdout, "mkgc")
    assert "--context manager" in " ".join(held_orphan)

    for command in (held_orphan, first_copy, second_copy):
        result = await fleet.run_mkgc(*command, "--yes")
        assert result.code == 0, result.stdout + result.stderr

    assert "Nothing to apply" in result.stdout
    assert await fleet.get_mirror_kinds(orphan) == {}
    assert await fleet.get_mirror_kinds(duplicate) == {"worker2": ["Workload", "Job"]}


async def test_stranded_quota_is_released(fleet):
    job = await fleet.start("train")
    await reject_and_reset(fleet, job)
    await delete_mirrors(fleet.worker1, job)
    result = await fleet.run_mkgc("apply", await save_plan(fleet))
    assert (result.code, await get_active_count(fleet, job)) == (0, 0)


async def test_plan_of_another_manager_or_origin_is_refused_before_any_write(fleet):
    await fleet.reject(await fleet.start("train"))
    document = json.loads((await save_plan(fleet)).read_text())
    for change, expected in (
        ({"server": "https://other.example"}, "is for the manager at https://other.example"),
        ({"origin": "other"}, 'is for origin "other"'),
        ({"clusterUids": ["other"]}, "is for another manager"),
    ):
        foreign = document | {"manager": document["manager"] | change}
        result = await fleet.run_mkgc("apply", "-", stdin=json.dumps(foreign))
        assert (result.code, expected in result.stderr) == (2, True)
    assert fleet.list_writes() == []


async def test_unreadable_worker_is_a_failure_and_not_an_absence(fleet):
    await fleet.reject(await fleet.start("train"))
    path = await save_plan(fleet)
    (await fleet.add_proxy("worker1")).refuse()
    result = await fleet.run_mkgc("apply", path)
    assert (result.code, "2 failed" in result.stdout) == (1, True)
    assert "the worker could not be read" in result.stdout


async def test_finalizer_is_waited_for_and_then_left_to_the_user(fleet):
    slow, stuck = await start_jobs(fleet, "train", 2)
    for job in (slow, stuck):
        await fleet.reject(job)
        await fleet.worker1.patch(job.job, build_finalizer_patch("example.com/cleanup"))
    with start_apply(fleet, "--yes", "--job", slow.name) as (process, terminal):
        await wait_for_text(terminal, b"Deleted 1 of 2; waiting for 1 to terminate")
        await fleet.worker1.patch(slow.job, build_finalizer_patch())
        await wait_until(process.poll, 0)

    result = await fleet.run_mkgc("apply", "--yes", "--timeout", "4s")
    assert (result.code, "finalizers: example.com/cleanup" in result.stdout) == (1, True)
    [command] = list_commands(result.stdout, "kubectl")
    assert command[:6] == ["--context", "worker1", "patch", "-n", fleet.namespace, "jobs.batch/train-1"]
    assert await fleet.get_mirror_kinds(stuck) == {"worker1": ["Job"]}


async def test_prompt_deletes_only_what_it_showed_and_only_after_yes(fleet):
    displayed, later = await start_jobs(fleet, "train", 2)
    await fleet.reject(displayed)
    with start_apply(fleet) as (process, terminal):
        await wait_for_text(terminal, b"Delete 2 mirrors (1 Workload, 1 Job)")
        terminal.write(b"\n")
        await wait_until(process.poll, 1)
    assert fleet.list_writes() == []

    with start_apply(fleet) as (process, terminal):
        await wait_for_text(terminal, b"[y/N]")
        await fleet.reject(later)
        terminal.write(b"y\n")
        await wait_until(process.poll, 0)
    assert (await fleet.get_mirror_kinds(displayed), await fleet.get_mirror_kinds(later)) == ({}, RUNNING)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGHUP])
async def test_signal_during_a_delete_leaves_an_outcome_for_every_intent(fleet, signal_number):
    await fleet.reject(await fleet.start("train"))
    proxy = await fleet.add_proxy("worker1")
    with proxy.hold_response(method="DELETE") as fault, start_apply(fleet, "--yes") as (process, _):
        await fault.wait_for_hits(timeout=30)
        process.send_signal(signal_number)
        await wait_until(process.poll, 1)
        assert "Stopped early" in process.stdout.read()

    events = [record["event"] for record in read_records(fleet)]
    assert events[-5:] == ["intent", "intent", "failed", "spared", "stopped"]
