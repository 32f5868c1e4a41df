import asyncio
import os
import re
import signal
import subprocess
from contextlib import contextmanager

import pytest

from mkgc.cli.demo import DemoScenario
from mkgc.cli.terminal import Terminal
from mkgc.errors import MkgcError
from tests.support.commands import MKGC, build_environment, run_mkgc
from tests.support.waiting import wait_until


@contextmanager
def start_demo(directory, *flags, **env):
    """Run the demo in its own process group, as a shell does, with `directory` as TMPDIR."""
    with (directory / "output").open("wb") as output:
        process = subprocess.Popen(
            [*MKGC, "demo", *flags],
            stdout=output,
            stderr=output,
            env=build_environment({"TMPDIR": directory, "COLUMNS": 80, **env}),
            process_group=0,
            # Background jobs of a shell ignore SIGINT, and their children inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        print((directory / "output").read_text())


def get_parent_pids():
    """Map the PID of every process to its parent's."""
    lines = subprocess.check_output(["ps", "-A", "-o", "pid=", "-o", "ppid="], text=True).splitlines()
    return dict(map(int, line.split()) for line in lines)


async def interrupt_and_assert_cleanup(process, directory):
    children = {pid for pid, parent in get_parent_pids().items() if parent == process.pid}
    assert len(children) >= 4
    os.killpg(process.pid, signal.SIGINT)
    await wait_until(lambda: process.poll() is not None)
    assert children.isdisjoint(get_parent_pids())
    assert [path.name for path in directory.iterdir()] == ["output"]
    assert "Traceback" not in (directory / "output").read_text()


@pytest.mark.own_servers
async def test_demo_collects_then_keeps_the_fleet_until_ctrl_c(tmp_path):
    read_output = (tmp_path / "output").read_text
    with start_demo(tmp_path, "--keep", MKGC_CONTEXT="the-users-own") as process:
        await wait_until(
            lambda: "Ctrl-C" in read_output() or process.poll() is not None, timeout=200, step=0.2
        )
        assert "the healthy one is untouched" in read_output()
        env = {"KUBECONFIG": re.search(r"export KUBECONFIG=(\S+)", read_output())[1]}
        plan, doctor = await asyncio.gather(
            run_mkgc("plan", "-o", "json", env=env), run_mkgc("doctor", env=env)
        )
        assert {item["reason"] for item in plan.json()["items"]} == {"rejected", "orphaned"}
        assert doctor.code == 0

        await interrupt_and_assert_cleanup(process, tmp_path)
        assert process.returncode == 0


@pytest.mark.own_servers
async def test_ctrl_c_while_the_servers_start_leaves_nothing(tmp_path):
    with start_demo(tmp_path) as process:
        await wait_until(lambda: list(tmp_path.glob("*/worker2.log")), timeout=200)
        await interrupt_and_assert_cleanup(process, tmp_path)
        assert process.returncode == 130


async def test_demo_fails_if_the_rejected_job_is_not_deleted(fleet):
    worker = await fleet.manager.get("MultiKueueCluster", "worker2")
    await fleet.manager.patch(worker, {"metadata": {"annotations": {"mkgc/keep": "true"}}})
    with pytest.raises(MkgcError, match=r"the demo failed: the plan is .*hold"):
        await DemoScenario(fleet, Terminal()).collect_rejected_job()
