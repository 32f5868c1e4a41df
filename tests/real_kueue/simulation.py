"""Watches one namespace of a fleet, and acts as the kubelets and as the operators that are not running."""

import asyncio
import itertools
import json
from collections import defaultdict
from contextlib import AsyncExitStack, asynccontextmanager

import aiohttp

from mkgc.sandbox.client import MERGE_PATCH, ApiError


def contains(actual, expected):
    """Return whether `actual` has every field and list item of `expected`, recursively."""
    if isinstance(expected, dict):
        # Go omits a field that has the zero value.
        return all(contains((actual or {}).get(key), value) for key, value in expected.items())
    if isinstance(expected, list):
        return all(any(contains(item, value) for item in actual or []) for value in expected)
    return actual == expected or (actual is None and not expected)


def is_suspended(job):
    return bool(job["spec"].get("suspend") or job["spec"].get("runPolicy", {}).get("suspend"))


class Simulation:
    """A cache of the jobs, Workloads and pods, so that waiting for many jobs sends no requests."""

    def __init__(self, job_types):
        self._objects = defaultdict(dict)
        self._scripted_types = {job_type.kind: job_type for job_type in job_types if job_type.succeeded}
        # KubeRay sends requests for these addresses to its HTTP proxy. The range is for documentation.
        self._pod_ips = (f"192.0.2.{number}" for number in itertools.cycle(range(1, 255)))

    def list_objects(self, cluster_name, kind, name_part):
        return [obj for name, obj in self._objects[cluster_name, kind].items() if name_part in name]

    async def watch_kind(self, client, kind, namespace):
        path, query = client.path(kind, namespace=namespace), {"watch": "true", "timeoutSeconds": "86400"}
        while True:
            objects = self._objects[client.name, kind] = {}
            async with client.session.get(path, params=query, timeout=aiohttp.ClientTimeout()) as response:
                response.raise_for_status()
                async for line in response.content:
                    event = json.loads(line)
                    obj = event["object"]
                    if event["type"] == "ERROR":
                        break
                    if event["type"] == "DELETED":
                        objects.pop(obj["metadata"]["name"], None)
                        continue
                    objects[obj["metadata"]["name"]] = obj
                    if client.name != "manager" and (status := self._get_next_status(obj)):
                        await self._write_status(client, obj, status)

    def _get_next_status(self, obj):
        status = obj.get("status", {})
        if obj["kind"] == "Pod" and status["phase"] == "Pending" and not obj["spec"].get("schedulingGates"):
            conditions = [{"type": name, "status": "True"} for name in ("PodScheduled", "Ready")]
            return {"phase": "Running", "conditions": conditions, "podIP": next(self._pod_ips)}
        job_type = self._scripted_types.get(obj["kind"])
        if not job_type or contains(status, job_type.succeeded):
            return None
        expected = job_type.suspended if is_suspended(obj) else job_type.running
        return None if contains(status, expected) else expected

    async def _write_status(self, client, obj, status):
        patch = {"metadata": {"resourceVersion": obj["metadata"]["resourceVersion"]}, "status": status}
        try:
            path = f"{client.get_object_path(obj)}/status"
            await client.request("PATCH", path, patch, content_type=MERGE_PATCH)
        except ApiError as error:
            # The watch delivers the newer state of the object next.
            if error.status not in (404, 409):
                raise


@asynccontextmanager
async def run_simulation(fleet, job_types):
    simulation = Simulation(job_types)
    kinds = {"Workload", "Pod", *(job_type.kind for job_type in job_types)}
    async with AsyncExitStack() as stack:
        # Each watch occupies a connection, so they have clients of their own.
        clients = [await stack.enter_async_context(cluster.connect()) for cluster in fleet.sandbox.clusters]
        async with asyncio.TaskGroup() as group:
            watches = [simulation.watch_kind(c, kind, fleet.namespace) for c in clients for kind in kinds]
            tasks = list(map(group.create_task, watches))
            yield simulation
            for task in tasks:
                task.cancel()
