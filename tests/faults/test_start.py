"""A fatal startup error gives its cause, a fix and exit code 2. A transient one is retried."""

import re
import socket

import pytest

from tests.faults.steps import assert_collects_new_job
from tests.support.commands import run_mkgc
from tests.support.waiting import wait_until

KUBECONFIG = """
current-context: manager
contexts: [{name: manager, context: {cluster: manager}}]
clusters: [{name: manager, cluster: {server: "https://127.0.0.1:PORT"}}]
"""


@pytest.mark.parametrize(
    ("flags", "expected_error"),
    [
        ("--listen 127.0.0.1:PORT", "address already in use.*--listen"),
        ("--audit-log audit --audit-port PORT", "address already in use.*--audit-port"),
        ("--audit-log kubeconfig/audit", "cannot write to kubeconfig/audit"),
        ("--kubeconfig missing", "cannot read kubeconfig missing"),
        ("--context manger", r'Did you mean "manager"\?'),
        ("--kubeconfig /dev/zero", "exceeds the limit of 8 MiB"),
        ("--clusterprofile-provider-file missing", "cannot read --clusterprofile-provider-file missing"),
        ("--config /dev/zero", "exceeds the limit of 1 MiB"),
    ],
)
async def test_daemon_refuses_to_start_and_records_nothing(tmp_path, flags, expected_error):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
        (tmp_path / "kubeconfig").write_text(KUBECONFIG.replace("PORT", port))
        env = {"KUBECONFIG": "kubeconfig", "MKGC_LISTEN": "127.0.0.1:0"}
        result = await run_mkgc("run", *flags.replace("PORT", port).split(), env=env, cwd=tmp_path)
    assert (result.code, result.stdout) == (2, "")
    assert re.search(expected_error, result.stderr)


async def test_daemon_with_no_kubeconfig_names_the_default_path(tmp_path):
    result = await run_mkgc("run", env={"KUBECONFIG": None, "HOME": tmp_path})
    assert result.code == 2
    assert f"no kubeconfig at {tmp_path}/.kube/config. Pass --kubeconfig" in result.stderr


async def test_daemon_refuses_to_guess_the_origin(fleet):
    async with fleet.run_daemon("--kueue-configmap", "missing", ready=False) as daemon:
        assert await daemon.wait(timeout=30) == 2
    assert "origin is unknown" in daemon.stderr


async def test_daemon_waits_for_a_manager_that_is_down_at_the_start(fleet):
    proxy = await fleet.add_proxy("manager")
    proxy.refuse()
    async with fleet.run_daemon("--leader-elect", ready=False) as daemon:
        await wait_until(lambda: "waiting for the manager" in daemon.stderr, timeout=30)
        assert await daemon.get("/readyz") == (503, "the manager is not synced\n")
        await proxy.restore()
        await assert_collects_new_job(fleet, "train")
