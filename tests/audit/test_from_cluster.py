"""--from-cluster through a real API server. The sandbox has no kubelet, so a fake one listens on loopback."""

import asyncio
import json
import ssl
from collections import Counter
from contextlib import AsyncExitStack, suppress

import jsonschema
import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from mkgc.audit.schema import generate_schema
from mkgc.audit.server import build_routes
from mkgc.kube.portforward import PROTOCOL
from mkgc.sandbox.pki import Authority
from mkgc.sandbox.processes import get_free_port
from tests.audit.following import run_follower
from tests.audit.logs import Stream, create_mirror, write_lines
from tests.support.waiting import wait_until

READER = [
    {"apiGroups": [""], "resources": ["pods"], "verbs": ["get", "list"]},
    {
        "apiGroups": [""],
        "resources": ["pods/portforward"],
        "resourceNames": ["mkgc-0", "mkgc-1"],
        "verbs": ["get", "create"],
    },
]


def create_log_server(directory):
    app = web.Application()
    app.add_routes(build_routes(directory))
    return TestServer(app)


class Node:
    """Runs pods that each serve a directory, and forwards their ports as a kubelet does."""

    def __init__(self, fleet, stack):
        self._fleet, self._stack = fleet, stack
        self.ports = {}  # The local port for each pod and port.
        self.byte_limits = {}  # For each pod, the bytes to forward before the connection closes.
        self.flags = self.get_flags("mkgc")

    def get_flags(self, user):
        kubeconfig = self._fleet.write_yaml(
            f"{user}.yaml", self._fleet.get_cluster("manager").build_kubeconfig(user)
        )
        return ["--from-cluster", "--mkgc-namespace", self._fleet.namespace, "--kubeconfig", kubeconfig]

    async def start(self):
        fleet, app, tls = self._fleet, web.Application(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(*Authority().issue_server_certificate().write(fleet.directory, "kubelet"))
        app.router.add_get("/portForward/{namespace}/{pod}", self._forward)
        server = TestServer(app)
        await server.start_server(ssl=tls)
        self._stack.push_async_callback(server.close)
        status = {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": server.port}},
        }
        node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": fleet.namespace}, "status": status}
        await fleet.manager.request("POST", "/api/v1/nodes", node)
        self._stack.push_async_callback(fleet.manager.request, "DELETE", f"/api/v1/nodes/{fleet.namespace}")

    async def run(self, name, *, phase="Running", listening=True):
        """Return the pod's log directory."""
        fleet, directory = self._fleet, self._fleet.directory / name
        directory.mkdir()
        if listening:
            self.ports[name, 8081] = (
                await self._stack.enter_async_context(create_log_server(directory))
            ).port
        container = {"name": "mkgc", "image": "mkgc", "env": [{"name": "MKGC_AUDIT_PORT", "value": "8081"}]}
        labels = {"app.kubernetes.io/name": "mkgc"}
        await fleet.manager.create(
            {
                "kind": "Pod",
                "metadata": {"name": name, "namespace": fleet.namespace, "labels": labels},
                "spec": {
                    "containers": [container],
                    "nodeName": fleet.namespace,
                    "terminationGracePeriodSeconds": 0,
                },
                "status": {"phase": phase},
            }
        )
        return directory

    async def _forward(self, request):
        pod, port = request.match_info["pod"], int(request.query["port"])
        tunnel = web.WebSocketResponse(protocols=[PROTOCOL])
        await tunnel.prepare(request)
        for channel in (b"\x00", b"\x01"):
            await tunnel.send_bytes(channel + port.to_bytes(2, "little"))
        if (pod, port) not in self.ports:
            await tunnel.send_bytes(b"\x01" + f"error forwarding port {port}: connection refused".encode())
            return tunnel
        reader, writer = await asyncio.open_connection("127.0.0.1", self.ports[pod, port])

        async def forward_responses():
            remaining_bytes = self.byte_limits.get(pod, float("inf"))
            with suppress(ConnectionError):
                while remaining_bytes > 0 and (data := await reader.read(32768)):
                    await tunnel.send_bytes(b"\x00" + data)
                    remaining_bytes -= len(data)
            await tunnel.close()

        async with asyncio.TaskGroup() as group:
            group.create_task(forward_responses())
            async for message in tunnel:
                writer.write(message.data[1:])
            writer.close()
        return tunnel


@pytest.fixture
async def node(fleet):
    async with AsyncExitStack() as stack:
        node = Node(fleet, stack)
        await node.start()
        yield node


def create_stream(name, times):
    stream = Stream(f"mkgc-0/{name}")
    for at in times:
        stream.add(at, "deleted", create_mirror())
    return stream


async def test_every_replicas_log_is_read_with_the_reader_role_alone(fleet, node):
    a, b = create_stream("A", range(0, 8000, 2)), create_stream("B", range(1, 8000, 2))
    first = await node.run("mkgc-0")
    a.save(first, 1, 1000)
    a.save(first, 1001)
    b.save(await node.run("mkgc-1"))
    await fleet.manager.grant("reader", READER, fleet.namespace)
    flags = node.get_flags("reader")
    result = await fleet.run_mkgc("audit", *flags, "-o", "json")
    assert (result.code, result.stderr) == (0, "")
    assert result.stdout.encode() == b"".join(x + y for x, y in zip(a.lines, b.lines, strict=True))
    verified = await fleet.run_mkgc("audit", *flags, "--verify")
    assert f"mkgc-1/{b.get_file_name()}:4000: stream_end" in verified.stdout


async def test_what_a_running_mkgc_deleted_is_reviewed_from_the_cluster(fleet, node):
    await node.run("mkgc-0", listening=False)
    port = node.ports["mkgc-0", 8081] = get_free_port()
    job = await fleet.start("train")
    async with fleet.run_daemon("--audit-port", port) as daemon:
        await fleet.reject(job, "over budget")
        await daemon.wait_for_records("deleted", 2)
        records = (await fleet.run_mkgc("audit", *node.flags, "--job", "train", "-o", "json")).list_records()
        total = (await fleet.run_mkgc("audit", *node.flags, "--summary", "-o", "json")).json()
        assert (await daemon.get("/audit"))[0] == 404
    assert Counter(record["event"] for record in records) == {"rejection": 1, "intent": 2, "deleted": 2}
    assert all("over budget" in record["evidence"] for record in records)
    assert (total["workloads"], total["collected"]) == (1, 2)
    both = await fleet.run_mkgc(
        "audit", daemon.audit_log, "-", "--verify", stdin=daemon.stderr + daemon.stdout
    )
    count = len(daemon.list_records())
    assert f"{count} records in 1 stream, and {count} repeats: no break, 0 intents" in both.stdout
    validator = jsonschema.Draft202012Validator(json.loads(generate_schema()))
    assert all(map(validator.is_valid, daemon.list_records()))


async def test_only_the_days_that_a_filter_can_match_are_copied(fleet, node):
    a, directory = create_stream("A", [day * 86400 for day in range(5)]), await node.run("mkgc-0")
    for day, line in enumerate(a.lines):
        name = a.get_file_name(day + 1).replace("20270104", f"2027010{day + 4}")
        write_lines(directory / name, [line, b"noise\n"])
    days = ["--since", "2027-01-05T09:00:00Z", "--until", "2027-01-06"]
    result = await fleet.run_mkgc("audit", *node.flags, *days, "-o", "json")
    assert [record["seq"] for record in result.list_records()] == [2, 3]
    # Those two files, and the newest.
    assert "Skipped 3 lines" in result.stderr
    assert (
        "Verification: no break" in (await fleet.run_mkgc("audit", *node.flags, *days, "-o", "html")).stdout
    )
    result = await fleet.run_mkgc("audit", *node.flags, "--since", "2027-02-01")
    assert (result.code, result.stdout) == (0, "")
    assert "No record matches" in result.stderr


async def test_a_replica_that_cannot_be_read_is_named_and_the_others_are_shown(fleet, node):
    create_stream("A", [1]).save(await node.run("mkgc-0"))
    await node.run("mkgc-1", phase="Pending")
    await node.run("mkgc-2", listening=False)
    create_stream("B", range(2, 2000)).save(await node.run("mkgc-3"))
    node.byte_limits["mkgc-3"] = 100_000
    result = await fleet.run_mkgc("audit", *node.flags, "-o", "json")
    assert result.code == 3
    assert len(result.list_records(stream="mkgc-0/A")) == 1
    assert "mkgc-1 could not be read: it is Pending" in result.stderr
    assert "mkgc-2 could not be read: the kubelet reported: error forwarding port 8081" in result.stderr
    assert "mkgc-3 could not be read: the port-forward was interrupted" in result.stderr


async def test_rbac_decides_who_may_read(fleet, node):
    create_stream("A", [1]).save(await node.run("mkgc-0"))
    flags = node.get_flags("reader")
    for rules, code, cause in [([], 1, "cannot list the pods"), (READER[:1], 3, "mkgc-0 could not be read")]:
        await fleet.manager.grant("reader", rules, fleet.namespace)
        result = await fleet.run_mkgc("audit", *flags)
        assert (result.code, result.stdout) == (code, "")
        assert cause in result.stderr
        assert "audit reader Role" in result.stderr


async def test_an_impersonated_user_needs_the_reader_role(fleet, node):
    create_stream("A", [1]).save(await node.run("mkgc-0"))
    await fleet.manager.grant("reader", READER, fleet.namespace)
    flags = [*node.flags, "-o", "json"]
    assert "cannot list the pods" in (await fleet.run_mkgc("audit", *flags, "--as", "other")).stderr
    assert len((await fleet.run_mkgc("audit", *flags, "--as", "reader")).list_records()) == 1


async def test_a_namespace_without_mkgc_names_the_flag(fleet):
    result = await fleet.run_mkgc("audit", "--from-cluster")
    assert result.code == 1
    assert "Pass --mkgc-namespace" in result.stderr


async def test_the_replicas_can_be_followed(fleet, node):
    a, directory = create_stream("A", [1, 2, 3]), await node.run("mkgc-0")
    write_lines(directory / a.get_file_name(), [a.lines[0], a.lines[1][:40]])
    with run_follower(fleet.directory, *node.flags) as (_, get_printed):
        await wait_until(get_printed, ["A1"])
        a.save(directory, 1, 2)
        a.save(directory, 3)
        await wait_until(get_printed, ["A1", "A2", "A3"])


async def test_only_the_logs_files_are_served(tmp_path):
    log = create_stream("A", [1]).save(tmp_path / "audit")
    write_lines(tmp_path / "audit/token", [b"secret"])
    write_lines(tmp_path / Stream("x/B").get_file_name(), [b"secret"])
    async with TestClient(create_log_server(log.parent)) as client:
        assert await (await client.get("/audit")).json() == {log.name: log.stat().st_size}
        assert await (await client.get(f"/audit/{log.name}")).read() == log.read_bytes()
        for name in ("token", f"..%2F{Stream('x/B').get_file_name()}", Stream("x/B").get_file_name()):
            assert (await client.get(f"/audit/{name}")).status == 404
