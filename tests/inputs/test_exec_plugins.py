"""Exec plugins: caching, failures, prompts and standard error."""

import asyncio
import json
import os
from pathlib import Path

import pytest

from mkgc.kube import exec_process
from mkgc.kube.endpoint import EXEC_EXTENSION, ClusterEntry, Endpoint, NamedExtension, UserEntry
from mkgc.kube.errors import ClusterError
from mkgc.kube.exec_plugin import ExecConfig
from tests.support.waiting import wait_until

TOKEN = "marked0token0f00dfeed"
PRINT_CREDENTIAL = f"""echo '{{"status": {{"token": "{TOKEN}"}}}}'"""
PROMPT = "Open https://login.example/device and enter the code ABCD-1234"


@pytest.fixture(autouse=True)
def _detach_from_terminal(monkeypatch):
    monkeypatch.setattr(os, "isatty", lambda _: False)


def build_endpoint(script, *args, cluster=None, **fields):
    Path("plugin").write_text(f"echo >> runs\n{script}")
    config = ExecConfig(
        "sh", "client.authentication.k8s.io/v1", (os.path.realpath("plugin"), *args), **fields
    )
    return Endpoint(cluster or ClusterEntry("https://127.0.0.1:1"), UserEntry(exec=config), "the test")


def count_runs():
    return len(Path("runs").read_text())


def is_running(pid):
    with os.popen(f"ps -o stat= -p {pid}") as listing:
        return listing.read().strip()[:1] not in ("", "Z")


@pytest.mark.parametrize(("provide_cluster_info", "expected_runs"), [(False, 1), (True, 2)])
async def test_plugin_runs_once_for_each_distinct_configuration(provide_cluster_info, expected_runs):
    endpoints = [
        build_endpoint(
            PRINT_CREDENTIAL,
            cluster=ClusterEntry(f"https://127.0.0.1:{port}"),
            provide_cluster_info=provide_cluster_info,
        )
        for port in (1, 1, 2, 2)
    ]
    configs = await asyncio.gather(*(endpoint.load() for endpoint in endpoints * 2))
    assert ({config.token for config in configs}, count_runs()) == ({TOKEN}, expected_runs)


async def test_failed_rerun_for_one_cluster_leaves_the_others_their_credential():
    refused, healthy = (build_endpoint(f"test -e broken && exit 1; {PRINT_CREDENTIAL}") for _ in range(2))
    await refused.load()
    Path("broken").touch()
    with pytest.raises(ClusterError, match="exited with code 1"):
        await refused.load(refused=True)
    assert (await healthy.load()).token == TOKEN


async def test_plugin_receives_the_cluster_and_its_extension():
    cluster = ClusterEntry(
        "https://127.0.0.1:1", extensions=[NamedExtension(EXEC_EXTENSION, {"region": "east"})]
    )
    script = f'echo "$KUBERNETES_EXEC_INFO" > info; {PRINT_CREDENTIAL}'
    await build_endpoint(script, cluster=cluster, provide_cluster_info=True).load()
    assert json.loads(Path("info").read_text())["spec"] == {
        "interactive": False,
        "cluster": {"server": "https://127.0.0.1:1", "config": {"region": "east"}},
    }


@pytest.mark.parametrize("stdin_is_terminal", [False, True])
async def test_device_code_prompt_is_visible_while_standard_error_is_piped(
    capfd, monkeypatch, stdin_is_terminal
):
    monkeypatch.setattr(os, "isatty", lambda fd: fd == 0 and stdin_is_terminal)
    monkeypatch.setattr(exec_process, "TIMEOUT", 2)
    script = f"echo '{PROMPT}' >&2; until test -e confirmed; do sleep 0.1; done; {PRINT_CREDENTIAL}"
    loading = asyncio.create_task(build_endpoint(script, "login", "--issuer=https://login.example").load())
    await wait_until(lambda: capfd.readouterr().err, f"exec plugin: {PROMPT}\n")
    await asyncio.sleep(exec_process.TIMEOUT)
    Path("confirmed").touch()
    assert (await loading).token == TOKEN


@pytest.mark.parametrize("exit_code", [0, 1])
async def test_standard_error_is_forwarded_without_credentials(capfd, exit_code):
    script = f'printf "got {TOKEN} with $1\\033[2J\\n" >&2; {PRINT_CREDENTIAL}; exit {exit_code}'
    await asyncio.gather(build_endpoint(script, "Passw0rd").load(), return_exceptions=True)
    await wait_until(lambda: capfd.readouterr().err, "exec plugin: got *** with ***\\x1b[2J\n")


async def test_token_that_a_slow_plugin_logs_before_returning_it_is_redacted(capfd):
    script = f"echo 'got {TOKEN}' >&2; until test -e confirmed; do sleep 0.1; done; {PRINT_CREDENTIAL}"
    loading = asyncio.create_task(build_endpoint(script).load())
    try:
        await wait_until(lambda: capfd.readouterr().err, "exec plugin: got ***\n")
    finally:
        Path("confirmed").touch()
        await loading


async def test_child_that_inherits_standard_error_does_not_delay_the_credential():
    script = f"(until test -e finished; do sleep 0.1; done) > /dev/null & {PRINT_CREDENTIAL}"
    try:
        assert (await asyncio.wait_for(build_endpoint(script).load(), 10)).token == TOKEN
    finally:
        Path("finished").touch()


async def test_plugin_that_needs_a_terminal_is_not_run_without_one():
    with pytest.raises(ClusterError, match="standard input is not a terminal"):
        await build_endpoint(PRINT_CREDENTIAL, interactive_mode="Always").load()
    assert not Path("runs").exists()


async def test_hung_plugin_is_killed_with_its_children(monkeypatch):
    monkeypatch.setattr(exec_process, "TIMEOUT", 1)
    with pytest.raises(ClusterError, match="timed out after 1 s"):
        await build_endpoint("sleep 60 & echo $! > pid; wait").load()
    await wait_until(lambda: is_running(int(Path("pid").read_text())), False)


@pytest.mark.parametrize(
    ("script", "expected_error"),
    [
        (f"echo {TOKEN}; exit 3", "exited with code 3"),
        (f"echo {TOKEN}", "did not print an ExecCredential"),
        (f"yes {TOKEN}", "did not print an ExecCredential"),
        ("""echo '{"status": {}}'""", "neither a token nor a certificate"),
        (f"""echo '{{"status": {{"clientKeyData": "{TOKEN}"}}}}'""", "but not both"),
    ],
    ids=["failure", "text", "endless output", "empty status", "key only"],
)
async def test_failing_plugin_is_not_quoted_and_not_run_for_each_request(script, expected_error):
    endpoint = build_endpoint(script)
    for _ in range(3):
        with pytest.raises(ClusterError, match=expected_error) as raised:
            await endpoint.load()
        assert TOKEN not in str(raised.value)
    assert count_runs() == 1
