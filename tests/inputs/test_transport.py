"""Pins the workarounds for kubernetes-asyncio, aiohttp and uvloop."""

import asyncio
import subprocess
import sys

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from mkgc.kube.client import Client
from mkgc.kube.config import ClientConfig
from mkgc.kube.errors import NetworkError, NoResponseError, StatusError
from mkgc.runtime import tasks
from mkgc.sandbox.processes import get_free_port


def build_client(url):
    return Client(None, ClientConfig(server=str(url)), writable=True)


@pytest.mark.parametrize("method", ["DELETE", "PUT", "PATCH", "POST"])
@pytest.mark.parametrize("idle_connections", [0, 1, 3])
async def test_write_is_sent_once_and_its_outcome_is_unknown_after_a_disconnect(method, idle_connections):
    writes = []

    async def handle(request):
        if request.method != "GET":
            writes.append(request.method)
            request.transport.abort()
        return web.Response()

    async with RawTestServer(handle) as server, build_client(server.make_url("")) as client:
        await asyncio.gather(*(client.get("/") for _ in range(idle_connections)))
        with pytest.raises(NoResponseError):
            await client.write(method, "/", {})
        assert await client.get("/") == b""
    assert writes == [method]


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
async def test_redirect_is_an_error(status):
    paths = []

    async def handle(request):
        paths.append(request.path)
        return web.Response(status=status, headers={"Location": "/elsewhere"})

    async with RawTestServer(handle) as server, build_client(server.make_url("")) as client:
        with pytest.raises(StatusError, match=f"HTTP {status}"):
            await client.get("/")
    assert paths == ["/"]


async def test_refused_connection_is_a_network_error_with_a_known_outcome():
    async with build_client(f"http://127.0.0.1:{get_free_port()}") as client:
        with pytest.raises(NetworkError, match="connection refused") as raised:
            await client.write("DELETE", "/", {})
    assert not raised.value.outcome_unknown


def test_unused_parts_of_dependencies_are_not_imported():
    script = "import sys, mkgc.runtime.tasks, mkgc.kube.transport; print(*sys.modules); import rich"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"kubernetes_asyncio.client.rest", "structlog"} <= set(modules)
    assert {"kubernetes_asyncio.client.models", "urllib3", "rich"}.isdisjoint(modules)


def test_only_runtime_errors_of_transports_are_not_reported(caplog):
    async def report_errors():
        report = asyncio.get_running_loop().call_exception_handler
        report({"message": "closed", "exception": RuntimeError(), "transport": None})
        report({"message": "protocol", "exception": KeyError(), "transport": None})
        report({"message": "callback", "exception": RuntimeError()})

    tasks.run(report_errors)
    assert [record.message.splitlines()[0] for record in caplog.records] == ["protocol", "callback"]
