"""The faults. Each method injects one, waits, and clears it before it returns."""

import asyncio
import signal
from datetime import UTC, datetime, timedelta
from functools import partial

from tests.faults.steps import ALL_PERMISSIONS, build_workload_crd, simulate_full_disk
from tests.soak.churn import GRACE
from tests.support.scenarios import delete_multikueue_cluster
from tests.support.waiting import wait_until


class Faults:
    def __init__(self, fleet, proxies, churn, replicas, random):
        self._fleet, self._proxies, self._churn, self._replicas = fleet, proxies, churn, replicas
        self._random = random
        self._users = dict.fromkeys(fleet.workers, "mkgc")
        self.misrouted_intervals = []
        """While a worker's address leads to another cluster, that worker's jobs look deleted."""
        injectors = {
            "refuses connections": lambda proxy: proxy.refuse(),
            "hangs": lambda proxy: proxy.hold(),
            "drops all traffic": lambda proxy: proxy.drop_traffic(),
            "is slow": lambda proxy: proxy.delay(random.uniform(0.3, 2)),
            "returns errors": self._return_errors,
            "returns 429": lambda proxy: proxy.respond(429, None, {"Retry-After": "2"}),
            "returns HTML": lambda proxy: proxy.respond(404, "<html>", method=self._choose_method()),
            "truncates lists": self._truncate_lists,
        }
        self.network_faults = {
            f"{role} {name}": partial(self._inject_at_proxy, role, inject)
            for role in ("worker", "manager")
            for name, inject in injectors.items()
        } | {
            "worker loses responses": partial(
                self._inject_at_proxy, "worker", lambda proxy: proxy.drop_response(method="DELETE")
            ),
            "manager loses responses": partial(
                self._inject_at_proxy, "manager", lambda proxy: proxy.drop_response(method="PATCH")
            ),
            "worker is a black hole": self._black_hole_worker,
            "worker is misrouted": self._misroute_worker,
            "worker and its Secret are removed": partial(self._unregister_worker, fleet.unregister),
            "worker's token rotates": self._rotate_token,
            "manager's watches lag": self._delay_manager_watches,
        }
        """One of these may be injected together with one of `leader_faults`."""
        self.leader_faults = {"disk is full": self._fill_disk, "leader freezes": self._freeze_leader}
        self.state_faults = {
            "manager is restored and the leader restarts": self._restore_manager,
            "Workload CRD is re-created": self._recreate_crd,
            "worker is unregistered": partial(
                self._unregister_worker, partial(delete_multikueue_cluster, fleet)
            ),
        }
        """These make the manager's state incomplete. They are injected first, so a short run has them."""
        self.process_faults = {
            "leader is killed": partial(self._stop_leader_in_storm, signal.SIGKILL),
            "leader stops": partial(self._stop_leader_in_storm, signal.SIGTERM),
            "worker restarts": partial(self._restart_server, "worker"),
            "manager restarts": partial(self._restart_server, "manager"),
        }

    def _choose_cluster(self, role):
        return self._random.choice(list(self._fleet.workers)) if role == "worker" else role

    def _choose_method(self):
        return self._random.choice([None, "GET", "DELETE", "PUT"])

    async def _sleep_randomly(self):
        await asyncio.sleep(self._random.choice([0.3, 1, 2, 3, 5, 13]))

    def _return_errors(self, proxy):
        proxy.respond(self._random.choice([401, 403, 409, 410, 500, 502, 503]), method=self._choose_method())

    def _truncate_lists(self, proxy):
        proxy.truncate_lists(self._random.choice([None, 410]), page_size=5)
        proxy.disconnect()

    async def _inject_at_proxy(self, role, inject):
        proxy = self._proxies[self._choose_cluster(role)]
        inject(proxy)
        await self._sleep_randomly()
        proxy.page_size = None
        await proxy.restore()

    async def _black_hole_worker(self):
        proxy = self._proxies[self._choose_cluster("worker")]
        await proxy.black_hole()
        await self._sleep_randomly()
        await proxy.restore()

    async def _misroute_worker(self):
        name, other_name = self._random.sample(list(self._fleet.workers), 2)
        start_time = datetime.now(UTC)
        self._proxies[name].redirect_to(self._fleet.get_cluster(other_name))
        await self._sleep_randomly()
        self._proxies[name].redirect_to(self._fleet.get_cluster(name))
        self.misrouted_intervals.append((start_time, datetime.now(UTC) + timedelta(seconds=GRACE)))

    async def _register_worker(self, name):
        await self._fleet.register(name, self._proxies[name].build_kubeconfig(self._users[name]))

    async def _unregister_worker(self, unregister):
        await unregister(name := self._choose_cluster("worker"))
        await asyncio.sleep(GRACE)
        await self._sleep_randomly()
        await self._register_worker(name)

    async def _rotate_token(self):
        name = self._choose_cluster("worker")
        for worker in self._fleet.workers.values():
            await worker.grant("limited", ALL_PERMISSIONS)
        old_user = self._users[name]
        self._users[name] = "limited" if old_user == "mkgc" else "mkgc"
        await self._register_worker(name)
        token = self._fleet.sandbox.tokens[old_user]
        with self._proxies[name].respond(401, when=lambda request: token in request.headers["Authorization"]):
            await self._sleep_randomly()

    async def _delay_manager_watches(self):
        with self._proxies["manager"].hold_events():
            await self._sleep_randomly()

    async def _wait_for_leader(self):
        return await wait_until(self._replicas.find_leader, timeout=60, step=0.2)

    async def _fill_disk(self):
        with simulate_full_disk(await self._wait_for_leader()):
            await self._sleep_randomly()

    async def _freeze_leader(self):
        leader = await self._wait_for_leader()
        leader.send_signal(signal.SIGSTOP)
        await asyncio.sleep(self._random.choice([2, 11, 19]))
        leader.send_signal(signal.SIGCONT)

    async def _elect_replaceable_replica(self):
        """A leader that cannot write its audit log releases the Lease."""
        replicas = self._replicas
        if await self._wait_for_leader() is replicas.permanent:
            with simulate_full_disk(replicas.permanent):
                await wait_until(replicas.find_leader, replicas.replaceable, timeout=60, step=0.2)

    async def _stop_leader_in_storm(self, signal_number):
        replica = self._replicas.replaceable
        await self._elect_replaceable_replica()
        async with self._churn.lock:
            storm = [await self._churn.start_job() for _ in range(30)]
            for job in storm:
                self._churn.mark_as_garbage(job)
            rejections = asyncio.gather(*map(self._fleet.reject, storm))
            await asyncio.sleep(self._random.uniform(0.05, 0.3))
            exit_code = await replica.stop(signal_number)
            await rejections
        expected = 0 if signal_number == signal.SIGTERM else -signal_number
        assert exit_code == expected, f"the leader exited with {exit_code}, expected {expected}"
        if signal_number == signal.SIGKILL:
            with max(replica.audit_log.glob("*.jsonl")).open("ab") as file:
                file.write(b'{"audit":1,"ti')
        await self._replicas.replace(close_stdout=self._random.random() < 0.5)

    async def _restart_server(self, role):
        async with self._churn.lock:
            await self._fleet.stop_server(name := self._choose_cluster(role))
            await self._fleet.start_server(name)

    async def _restore_manager(self):
        """The backup lacks five jobs, and shows two running jobs as withdrawn and rejected a minute ago."""
        fleet, churn, manager = self._fleet, self._churn, self._fleet.get_cluster("manager")
        async with churn.lock:
            withdrawn, rejected = readmitted = [await churn.submit_job(workers=[]) for _ in range(2)]
            await fleet.evict(withdrawn)
            await fleet.reject(rejected)
            await fleet.reset(rejected)
            for job in readmitted:
                await fleet.release_quota(job)
                await fleet.age(job, 60)
            backup = await asyncio.to_thread(manager.save)
            for job in readmitted:
                await fleet.reactivate(job)
                await churn.run_job(job)
            for job in readmitted + [await churn.start_job() for _ in range(5)]:
                churn.mark_as_lost(job)
            await asyncio.to_thread(manager.restore, backup)
        # A process that saw neither the earlier state nor the restore must hold the same jobs.
        await self._replicas.replace(close_stdout=False)
        await self._elect_replaceable_replica()
        await asyncio.sleep(GRACE + 1)

    async def _recreate_crd(self):
        manager, churn, crd = self._fleet.manager, self._churn, build_workload_crd()
        async with churn.lock:
            for job in churn.live + churn.garbage:
                churn.mark_as_lost(job)
            await manager.delete(crd)
            await self._sleep_randomly()
            await manager.purge("Workload")
            await wait_until(lambda: manager.get(crd["kind"], crd["metadata"]["name"]), None, timeout=90)
            await manager.install([crd])
