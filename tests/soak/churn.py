"""Creates and ends jobs at a steady rate, and records when the manager gave evidence against each."""

import asyncio
import itertools
import json
import time
from datetime import UTC, datetime

from tests.support.scenarios import delete_mirrors

GRACE = 3
LIVE_JOB_COUNT = 40
STEP_SECONDS = 0.25


class Churn:
    def __init__(self, fleet, random):
        self._fleet, self._random, self._job_indexes = fleet, random, itertools.count()
        self.lock = asyncio.Lock()
        """Held by a fault that stops an API server or needs a constant set of jobs."""
        self.live, self.garbage = [], []
        self.deletable_since = {}
        """By the name of a job or a Workload: a time just before mkgc was first allowed to delete it."""
        self.running_names = set()
        self.holdable_names = set()
        """Jobs that a guard may hold, because mkgc may lack positive evidence against them."""
        self._quota_holder_names = set()
        self.held_count = 0

    async def run(self):
        for step in itertools.count():
            async with self.lock:
                self.live.append(await self.start_job())
                if len(self.live) > LIVE_JOB_COUNT:
                    await self._deactivate_briefly(self._random.choice(self.live))
                if len(self.live) > LIVE_JOB_COUNT:
                    await self._end_job(self._random.choice(self.live))
                if step % 8 == 0:
                    await self.remove_collected()
            await asyncio.sleep(STEP_SECONDS)

    async def submit_job(self, **options):
        return await self._fleet.submit(f"job-{next(self._job_indexes)}", **options)

    async def run_job(self, job):
        self.running_names.add(job.name)
        return await self._fleet.run(job, self._random.choice(list(self._fleet.workers)))

    async def start_job(self):
        """One job in three stays queued."""
        job = await self.submit_job()
        return await self.run_job(job) if self._random.randrange(3) else job

    def mark_as_garbage(self, job, since=None):
        self._move_to_garbage(job)
        for name in (job.name, job.workload_name):
            self.deletable_since.setdefault(name, since or datetime.now(UTC))

    def mark_as_lost(self, job):
        """The manager is about to lose the job's state. If it runs, mkgc must report it and not delete it."""
        self._move_to_garbage(job)
        self.holdable_names.add(job.name)
        self._quota_holder_names.discard(job.name)
        if job.name not in self.running_names:
            self.mark_as_garbage(job)

    async def list_mirror_names(self):
        """The names of all Workloads and Jobs on the workers."""
        fleet = self._fleet
        lists = (
            w.list_names(kind, fleet.namespace)
            for w in fleet.workers.values()
            for kind in ("Workload", "Job")
        )
        return set(itertools.chain(*await asyncio.gather(*lists)))

    async def remove_collected(self):
        """Delete a job from the manager only after mkgc has cleared its mirrors and its quota."""
        fleet = self._fleet
        mirror_names = await self.list_mirror_names()
        manager_jobs = await fleet.manager.list_objects("Job", fleet.namespace)
        active_names = {job["metadata"]["name"] for job in manager_jobs if job["status"].get("active")}
        unreleased_names = active_names & self._quota_holder_names
        for job in list(self.garbage):
            if not {job.name, job.workload_name} & mirror_names and job.name not in unreleased_names:
                self.garbage.remove(job)
                await fleet.delete(job)

    async def remove_held(self):
        """As an operator, delete the mirrors that mkgc reports as held for lack of evidence."""
        candidates = [job for job in self.garbage if job.name in self.holdable_names]
        held_names = self._read_held_names() if candidates else set()
        for job in candidates:
            if job.workload_name in held_names:
                self.held_count += 1
                self.holdable_names.remove(job.name)
                for worker in self._fleet.workers.values():
                    await delete_mirrors(worker, job)

    def _read_held_names(self):
        files = self._fleet.directory.glob("*/audit/*.jsonl")
        lines = [line for path in files for line in path.read_bytes().split(b"\n")[:-1] if b'"held"' in line]
        records = map(json.loads, lines)
        return {r["workload"]["name"] for r in records if r.get("guard") in ("breaker", "rollback")}

    def _move_to_garbage(self, job):
        if job in self.live:
            self.live.remove(job)
        if job not in self.garbage:
            self.garbage.append(job)

    async def _end_job(self, job, since=None):
        fleet = self._fleet
        self.mark_as_garbage(job, since)
        steps = self._random.choice(
            [
                (fleet.reject,),
                (fleet.reject, fleet.reset),
                (fleet.finish,),
                (fleet.deactivate,),
                (fleet.evict, fleet.release_quota),
                (fleet.delete,),
            ]
        )
        if steps[-1] in (fleet.reset, fleet.deactivate):
            self._quota_holder_names.add(job.name)
        elif steps[-1] == fleet.delete:
            # A fault can hide the deletion from mkgc's watch.
            self.holdable_names.add(job.name)
        for step in steps:
            await step(job)

    async def _deactivate_briefly(self, job):
        """The job is garbage for less than the grace period, so only a stale cache would delete it."""
        if self._random.random() < 0.3:
            start_time, since = time.monotonic(), datetime.now(UTC)
            await self._fleet.deactivate(job)
            await self._fleet.reactivate(job)
            if time.monotonic() - start_time > GRACE / 2:
                await self._end_job(job, since)
