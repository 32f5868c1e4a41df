"""Production networks: slow DNS, descriptor limits, idle timeouts, throttling and silent watches."""

import asyncio
import resource
from contextlib import asynccontextmanager, closing, suppress
from functools import partial

import pytest

from mkgc.kube import throttling
from mkgc.kube.client import connect
from mkgc.kube.connection import HEARTBEAT, ConnectionSupervisor
from mkgc.kube.errors import StatusError
from mkgc.kube.kubeconfig import UserKubeconfig
from mkgc.kube.listing import Query, list_all
from mkgc.kube.meta import decode_metadata
from mkgc.kube.reflector import WATCH_TIMEOUT_MARGIN, Reflector
from mkgc.kube.resource import JOBS
from mkgc.runtime.tasks import run_in_background
from tests.faults.steps import assert_collects_new_job, assert_duration_below, wait_until_workers_synced
from tests.support.waiting import wait_until

IDLE_TIMEOUT = 2 * HEARTBEAT
RETRY_AFTER = {"Retry-After": "1"}

# The slow name is localhost, so that no query leaves the machine even if the patch is bypassed.
SLOW_DNS = """
import pathlib, socket, time
resolve = socket.getaddrinfo

def resolve_slowly(host, port, family=0, type=0, proto=0, flags=0):
    if host == "localhost" and not flags & socket.AI_NUMERICHOST:
        with pathlib.Path(__file__).with_name("lookups").open("a") as log:
            print(port, file=log)
        time.sleep(600)
    return resolve(host, port, family, type, proto, flags)

socket.getaddrinfo = resolve_slowly
"""


def install_startup_script(fleet, script):
    """The environment in which Python runs `script` before mkgc starts."""
    (fleet.directory / "sitecustomize.py").write_text(script)
    return {"PYTHONPATH": fleet.directory}


async def test_slow_dns_delays_neither_other_workers_nor_the_exit(fleet):
    proxy, cluster = await fleet.add_proxy("worker1"), fleet.get_cluster("worker2")
    ports = [str(other.port) for other in fleet.sandbox.clusters]
    for port in ports:
        await fleet.register(f"slow-{port}", cluster.build_kubeconfig(url=f"https://localhost:{port}"))
    async with fleet.run_daemon(env=install_startup_script(fleet, SLOW_DNS)) as daemon:
        await wait_until_workers_synced(daemon)
        # Several connection attempts share each hung lookup, and worker1 needs new connections.
        await asyncio.sleep(2 * HEARTBEAT)
        proxy.disconnect()
        await assert_collects_new_job(fleet, "train")
        with assert_duration_below(5, "the exit"):
            assert await daemon.stop() == 0
    assert sorted((fleet.directory / "lookups").read_text().split()) == sorted(ports)


def limit_descriptors(fleet, soft_limit, hard_limit):
    """Flags that need more than `soft_limit` descriptors, and the environment that sets the limits."""
    namespaces = ",".join([fleet.namespace, *(f"team-{n}" for n in range(soft_limit // 6))])
    script = f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, ({soft_limit}, {hard_limit}))"
    return ("--namespace", namespaces), install_startup_script(fleet, script)


async def test_soft_descriptor_limit_is_raised(fleet):
    flags, env = limit_descriptors(fleet, 64, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    async with fleet.run_daemon(*flags, env=env) as daemon:
        await wait_until_workers_synced(daemon)
        await assert_collects_new_job(fleet, "train")
    assert "RLIMIT_NOFILE" not in daemon.stderr


async def test_hard_descriptor_limit_is_named_as_the_cause(fleet):
    flags, env = limit_descriptors(fleet, 64, 64)
    async with fleet.run_daemon(*flags, env=env, ready=False) as daemon:
        await wait_until(lambda: "too many open files (RLIMIT_NOFILE is 64)" in daemon.stderr, timeout=30)
    assert "TMPDIR" not in daemon.stderr


class RecordingHandler:
    convert = staticmethod(decode_metadata)

    def __init__(self):
        self.names, self.errors = set(), []
        self.list_count = self.interrupt_count = 0
        self.fail = self.errors.append

    def replace(self, items, requested_at):
        self.names = {item.name for item in items}
        self.list_count += 1

    def put(self, item):
        self.names.add(item.name)

    def remove(self, item):
        self.names.discard(item.name)

    def interrupt(self):
        self.interrupt_count += 1


@asynccontextmanager
async def watch_jobs(kubeconfig):
    handler = RecordingHandler()
    supervisor = ConnectionSupervisor(UserKubeconfig(kubeconfig), qps=0, writable=False)

    async def run_reflector(client):
        await Reflector(client, Query(JOBS), handler).run(watch=True)

    async with run_in_background(partial(supervisor.run, run_reflector, lambda _: None)):
        await wait_until(lambda: handler.list_count)
        yield handler


class LoadBalancer:
    """A TCP proxy that closes a connection when its backend has been silent for IDLE_TIMEOUT."""

    def __init__(self, backend_port):
        self.backend_port = backend_port
        self._connection_tasks = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._handle_connection, "127.0.0.1", 0)
        self.url = f"https://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        await self.close_connections()

    async def close_connections(self):
        for task in self._connection_tasks:
            task.cancel()
        await asyncio.gather(*self._connection_tasks, return_exceptions=True)

    async def _handle_connection(self, reader, writer):
        self._connection_tasks.add(asyncio.current_task())
        with closing(writer), suppress(OSError, asyncio.CancelledError):
            backend_reader, backend_writer = await asyncio.open_connection("127.0.0.1", self.backend_port)
            await asyncio.gather(
                copy_stream(reader, backend_writer, None), copy_stream(backend_reader, writer, IDLE_TIMEOUT)
            )


async def copy_stream(reader, writer, idle_timeout):
    with closing(writer), suppress(OSError):
        while chunk := await asyncio.wait_for(reader.read(2**16), idle_timeout):
            writer.write(chunk)


async def test_watch_resumes_after_an_idle_timeout_but_relists_if_the_server_has_changed(fleet):
    manager = fleet.get_cluster("manager")
    async with (
        LoadBalancer(manager.port) as balancer,
        watch_jobs(fleet.write_yaml("balanced", manager.build_kubeconfig(url=balancer.url))) as handler,
    ):
        await wait_until(lambda: handler.interrupt_count, 2)
        await fleet.submit("later", workers=[])
        await wait_until(lambda: "later" in handler.names)
        assert (handler.list_count, handler.errors) == (1, [])
        # The hardest restore to detect: no outage, and a resourceVersion that the new server accepts.
        await asyncio.sleep(IDLE_TIMEOUT / 2)
        balancer.backend_port = fleet.get_cluster("worker2").port
        await balancer.close_connections()
        await wait_until(lambda: handler.names, {"live-worker2"})


async def test_throttled_watch_is_retried_without_a_relist(fleet):
    proxy = await fleet.add_proxy("manager")
    throttled = proxy.respond(429, None, RETRY_AFTER, when=lambda request: request.watch, times=2)
    async with watch_jobs(fleet.kubeconfig) as handler:
        await fleet.submit("later", workers=[])
        await wait_until(lambda: "later" in handler.names)
    assert (handler.list_count, handler.interrupt_count, handler.errors) == (1, 2, [])
    assert throttled.hits[1].time - throttled.hits[0].time >= 0.95


async def test_plan_succeeds_although_each_request_is_throttled_once(fleet):
    throttled_paths = set()

    def is_first_request(name, request):
        is_first = (name, request.path) not in throttled_paths
        throttled_paths.add((name, request.path))
        return is_first

    for name in ("manager", "worker1"):
        (await fleet.add_proxy(name)).respond(429, None, RETRY_AFTER, when=partial(is_first_request, name))
    result = await fleet.run_mkgc("plan")
    assert result.code == 0, result.stderr
    assert {("manager", "/apis"), ("worker1", JOBS.path())} <= throttled_paths


async def test_throttled_list_is_retried_ten_times_and_a_live_read_or_a_write_never(fleet, monkeypatch):
    monkeypatch.setattr(throttling, "DEFAULT_RETRY_AFTER", 0)
    proxy = await fleet.add_proxy("manager")
    lists, others = proxy.respond(429, path="/jobs$"), proxy.respond(429, None, {"Retry-After": "7"})
    async with connect(UserKubeconfig(fleet.kubeconfig), writable=True) as client:
        with pytest.raises(StatusError, match="HTTP 429"):
            await list_all(client, Query(JOBS), bytes)
        for request in (
            client.read(JOBS, "ml", "train"),
            client.write("DELETE", JOBS.path("ml", "train"), {}),
        ):
            with pytest.raises(StatusError) as raised:
                await request
            assert raised.value.retry_after == 7
    assert (len(lists.hits), len(others.hits)) == (11, 2)


async def test_silence_is_bounded_at_a_minute_for_every_kind_in_use(fleet):
    manager, worker = await fleet.add_proxy("manager"), await fleet.add_proxy("worker1")

    def get_silence_limits(proxy):
        watches = (request for request in proxy.requests if request.watch)
        return {
            w.path.rpartition("/")[2]: int(w.query["timeoutSeconds"]) + WATCH_TIMEOUT_MARGIN for w in watches
        }

    async with fleet.run_daemon():
        await wait_until(lambda: {"workloads", "jobs", "statefulsets"} <= get_silence_limits(worker).keys())
    worker_limits = get_silence_limits(worker)
    assert max(*get_silence_limits(manager).values(), worker_limits["workloads"], worker_limits["jobs"]) <= 55
    assert 60 < worker_limits["statefulsets"] <= 250
