"""One test's view of the shared sandbox: a FakeKueue, and mkgc configured for it."""

import asyncio
import itertools
import secrets
from contextlib import AsyncExitStack, asynccontextmanager

import yaml

from mkgc.sandbox.crds import build_kueue_crds
from mkgc.sandbox.fake_kueue import FakeKueue, open_fake_kueue
from tests.support.commands import Daemon, run_mkgc
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

CRD = "CustomResourceDefinition"


class Fleet(FakeKueue):
    """A FakeKueue with a unique namespace and origin, and both workers registered.

    `manager`, `worker1` and `worker2` are admin clients. mkgc authenticates to every cluster as the user
    "mkgc". The workers run the Job controller and the garbage collector. A test may stop servers, change
    CRDs and bind roles: the sandbox is reset after it.
    """

    def __init__(self, sandbox, clients, directory, stack):
        name = f"test-{secrets.token_hex(4)}"
        super().__init__(sandbox, clients[0], clients[1:], origin=name, namespace=name)
        self.directory, self._stack, self._daemon_indexes = directory, stack, itertools.count(1)
        self.kubeconfig = self.write_yaml("kubeconfig", sandbox.build_kubeconfig())

    @property
    def worker1(self):
        return self.workers["worker1"]

    @property
    def worker2(self):
        return self.workers["worker2"]

    def get_cluster(self, name):
        return next(cluster for cluster in self.sandbox.clusters if cluster.name == name)

    def write_yaml(self, name, content):
        """Write a YAML file, such as a kubeconfig, in the test's directory."""
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(yaml.safe_dump(content))
        return path

    async def run_mkgc(self, *args, env=None, **options):
        """Run a command with KUBECONFIG set to `self.kubeconfig`, which has a context for each cluster."""
        return await run_mkgc(*args, env={"KUBECONFIG": self.kubeconfig, **(env or {})}, **options)

    def run_daemon(self, *flags, dry_run=False, env=None, **options):
        """`async with fleet.run_daemon("--grace", "1s") as daemon`. It deletes, unless `dry_run` is set."""
        return Daemon(
            self.directory / f"daemon{next(self._daemon_indexes)}",
            *([] if dry_run else ["--no-dry-run"]),
            *flags,
            env={"KUBECONFIG": self.kubeconfig, **(env or {})},
            process_group=self.sandbox.processes.group,
            **options,
        )

    async def add_proxy(self, name, user="mkgc"):
        """Route mkgc's requests to a cluster through a Proxy. Call it before mkgc starts."""
        proxy = await self._stack.enter_async_context(Proxy(self.get_cluster(name)))
        if name == "manager":
            self.kubeconfig = self.write_yaml("kubeconfig", proxy.build_kubeconfig(user))
        else:
            await self.register(name, proxy.build_kubeconfig(user))
        return proxy

    async def stop_server(self, name):
        await asyncio.to_thread(self.get_cluster(name).stop)

    async def start_server(self, name):
        await asyncio.to_thread(self.get_cluster(name).start)

    def list_requests(self, name, user="mkgc"):
        """The requests of `user` during this test, from the cluster's own audit log."""
        return self.get_cluster(name).api_audit_log.list_requests(user)

    def list_writes(self, name=None, user="mkgc"):
        """The writes of `user`, by default on all clusters. A self review stores nothing, so is no write."""
        clusters = [self.get_cluster(name)] if name else self.sandbox.clusters
        writes = [write for cluster in clusters for write in cluster.api_audit_log.list_writes(user)]
        return sorted((w for w in writes if not w.resource.startswith("selfsubject")), key=lambda w: w.time)

    async def list_events(self, reason=None):
        """The manager's Events in all namespaces, by default with any reason."""
        return [
            event for event in await self.manager.list_objects("Event") if reason in (None, event["reason"])
        ]

    async def wait_for_events(self, reason, count=1):
        """Wait for at least `count` Events with this reason, and return them."""

        async def count_events():
            return min(len(await self.list_events(reason)), count)

        await wait_until(count_events, count)
        return await self.list_events(reason)

    async def wait_until_collected(self, job, timeout=15):
        """Wait until no worker has a mirror of the job."""
        await wait_until(lambda: self.get_mirror_kinds(job), {}, timeout=timeout)


async def prepare_sandbox(sandbox):
    """Install Kueue's CRDs and start the workers' controllers in a new sandbox."""
    async with open_fake_kueue(sandbox) as kueue:
        await kueue.install()
    for worker in sandbox.workers:
        worker.start_controllers()


@asynccontextmanager
async def open_fleet(sandbox, directory):
    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(cluster.connect()) for cluster in sandbox.clusters]
        stack.push_async_callback(_reset_sandbox, sandbox, clients)
        fleet = Fleet(sandbox, clients, directory, stack)
        await fleet.configure()
        if sandbox.api_audit_log:
            for cluster in sandbox.clusters:
                cluster.api_audit_log.discard_entries()
        yield fleet


async def _reset_sandbox(sandbox, clients):
    await asyncio.gather(*(asyncio.to_thread(cluster.start) for cluster in sandbox.clusters))
    await asyncio.gather(*map(_purge_cluster, clients))
    for worker in sandbox.workers:
        worker.start_controllers()


async def _purge_cluster(client):
    for kind in ("MutatingWebhookConfiguration", "ValidatingWebhookConfiguration"):
        await client.purge(kind)
    await _restore_crds(client)
    kinds = [
        "Job",
        "StatefulSet",
        "Pod",
        "Event",
        *(crd["spec"]["names"]["kind"] for crd in build_kueue_crds()),
    ]
    await asyncio.gather(
        *(client.purge(kind) for kind in kinds),
        *(
            client.purge(kind, labels="!kubernetes.io/bootstrapping")
            for kind in ("ClusterRoleBinding", "RoleBinding")
        ),
        client.purge("Lease", labels="!apiserver.kubernetes.io/identity"),
        *(
            client.purge(kind, namespace)
            for kind in ("ConfigMap", "Secret")
            for namespace in ("kueue-system", "openshift-kueue-operator")
        ),
    )


async def _restore_crds(client):
    expected = {crd["metadata"]["name"]: crd for crd in build_kueue_crds()}
    installed = {crd["metadata"]["name"]: crd for crd in await client.list_objects(CRD)}
    unchanged = {
        name
        for name in expected.keys() & installed.keys()
        if installed[name]["spec"]["versions"] == expected[name]["spec"]["versions"]
    }
    await client.uninstall(crd for name, crd in installed.items() if name not in unchanged)
    await client.install(crd for name, crd in expected.items() if name not in unchanged)
