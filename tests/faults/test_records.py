"""No record is lost to a crash, a full disk or a reader of standard output."""

import asyncio
import resource
import signal
import subprocess

import pytest

from tests.faults.invariants import find_unrecorded_deletes, list_deletes, read_records
from tests.faults.steps import (
    assert_collects_new_job,
    count_storm_mirrors,
    create_rejected_jobs,
    get_lease_holder,
    open_full_pipe,
    simulate_full_disk,
    wait_until_workers_synced,
)
from tests.support.commands import MKGC, build_environment, select_records
from tests.support.waiting import assert_remains, wait_until

needs_prlimit = pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")


async def assert_verifies(fleet, log_directory):
    result = await fleet.run_mkgc("audit", log_directory, "--verify")
    assert result.code == 0, result.stdout + result.stderr


async def test_kill_in_a_storm_leaves_an_intent_for_each_delete_and_a_restart_finishes(fleet):
    proxy = await fleet.add_proxy("worker1")
    await create_rejected_jobs(fleet, 100)
    # Reading the file when each request arrives proves the order without comparing clocks.
    unrecorded_requests = []

    def check_intent_and_kill(request):
        if request.path.rpartition("/")[2] not in {r["object"]["name"] for r in first.list_records("intent")}:
            unrecorded_requests.append(request)
        if sum(request.method == "DELETE" for request in proxy.requests) == 20:
            first.send_signal(signal.SIGKILL)

    proxy.hold(method="DELETE", when=check_intent_and_kill)
    async with fleet.run_daemon(ready=False) as first:
        assert await first.wait(timeout=30) == -signal.SIGKILL
    await proxy.restore()
    assert unrecorded_requests == []
    assert find_unrecorded_deletes(list_deletes(fleet), first.list_records()) == []
    assert 0 < await count_storm_mirrors(fleet) < 200

    last_file = max(first.audit_log.glob("*.jsonl"))
    last_file.write_bytes(truncated := last_file.read_bytes() + b'{"audit":1,"time":"20')
    async with fleet.run_daemon(audit_log=first.audit_log) as second:
        await wait_until(lambda: count_storm_mirrors(fleet), 0, timeout=30)
    assert last_file.read_bytes() == truncated
    # One rejection record per Workload and process, and two records per mirror.
    assert len(second.list_records()) <= 2 * 100 + 2 * 200 + 64 + 3
    await assert_verifies(fleet, first.audit_log)


@needs_prlimit
async def test_full_disk_stops_deletions_and_releases_the_lease_and_loses_no_record(fleet):
    job = await fleet.start("train")
    async with fleet.run_daemon("--leader-elect", stdout=subprocess.PIPE) as daemon:
        await daemon.wait_for_records("leading")
        await wait_until_workers_synced(daemon)
        with simulate_full_disk(daemon):
            await fleet.reject(job)
            await wait_until(lambda: daemon.get("/readyz"), (503, "the audit log cannot be written\n"))
            assert await daemon.get_metric("mkgc_audit_writable") == 0
            await wait_until(lambda: get_lease_holder(fleet), "")
            await assert_remains(lambda: list_deletes(fleet), [])
            assert await daemon.get_metric("mkgc_leader") == 0
        await fleet.wait_until_collected(job)
        await daemon.wait_for_records("deleted", 2)
        assert await daemon.is_ready()
    expected_events = [
        "started",
        "leading",
        "rejection",
        "intent",
        "intent",
        "leading",
        "deleted",
        "deleted",
        "stopped",
    ]
    assert [record["event"] for record in daemon.list_records()] == expected_events
    assert select_records(daemon.process.communicate()[0].decode()) == daemon.list_records()
    await assert_verifies(fleet, daemon.audit_log)


@needs_prlimit
async def test_stop_on_a_full_disk_fails_and_leaves_the_records_on_standard_output(fleet):
    async with fleet.run_daemon(stdout=subprocess.PIPE) as daemon:
        await wait_until_workers_synced(daemon)
        with simulate_full_disk(daemon):
            assert await daemon.stop() == 1
    assert [r["event"] for r in select_records(daemon.process.communicate()[0].decode())] == [
        "started",
        "stopped",
    ]


@pytest.mark.parametrize("closes", [False, True], ids=["blocks", "closes"])
async def test_reader_of_standard_output_blocks_nothing_if_there_is_a_log_directory(fleet, closes):
    with open_full_pipe() as (reader, writer):
        async with fleet.run_daemon(stdout=writer) as daemon:
            if closes:
                reader.close()
            await assert_collects_new_job(fleet, "train")
            await daemon.wait_for_records("deleted", 2)
            assert await daemon.is_ready()
    assert daemon.list_records()[-1]["event"] == "stopped"


async def test_without_a_log_directory_nothing_is_deleted_until_standard_output_is_read(fleet):
    job = await fleet.start("train")
    await fleet.reject(job)
    log_path = fleet.directory / "reader/audit/stdout.jsonl"
    log_path.parent.mkdir(parents=True)
    with open_full_pipe() as (reader, writer):
        process = await asyncio.create_subprocess_exec(
            *(*MKGC, "run", "--no-dry-run", "--listen", "127.0.0.1:0"),
            stdout=writer,
            stderr=subprocess.PIPE,
            env=build_environment({"KUBECONFIG": fleet.kubeconfig}),
            process_group=fleet.sandbox.processes.group,
        )
        writer.close()
        try:
            await asyncio.wait_for(process.stderr.readuntil(b"the audit log cannot be written"), 30)
            assert list_deletes(fleet) == []
            read_task = asyncio.create_task(asyncio.to_thread(reader.read))
            await fleet.wait_until_collected(job)
        finally:
            process.terminate()
            await process.communicate()
        log_path.write_bytes((await read_task).lstrip())
    assert process.returncode == 0
    assert [r["event"] for r in read_records(fleet.directory)].count("deleted") == 2
