"""MultiKueue jobs that run a real process on the worker's node."""

from mkgc.sandbox import jobs
from mkgc.sandbox.fake_kueue import Submission
from tests.e2e.images import BUSYBOX_IMAGE
from tests.e2e.processes import list_processes
from tests.real_kueue import driver
from tests.support.waiting import wait_until

JOB_NAMES = ("live", "first", "failover", "beside-kueue", "rotation", "profile", "blocked")
_REQUESTS = {"cpu": "50m"}


def is_running(name):
    return bool(list_processes(f"e2e-job-{name}"))


def _set_container(job):
    # The last argument identifies the process. As PID 1, the shell needs a trap to exit on SIGTERM.
    command = ["sh", "-c", "trap exit TERM; sleep 86400 & wait", f"e2e-job-{job['metadata']['name']}"]
    job["spec"]["template"]["spec"]["containers"][0].update(
        image=BUSYBOX_IMAGE, imagePullPolicy="Never", command=command
    )


async def start_with_fake_kueue(kueue, name):
    submission = await kueue.submit(name, requests=_REQUESTS)
    _set_container(submission.job)
    await kueue.run(submission)
    await wait_until(lambda: is_running(name), timeout=240, step=0.5)
    return submission


async def start_with_real_kueue(kueue, name):
    job = jobs.build_job(name, kueue.namespace, requests=_REQUESTS)
    _set_container(job)
    job = await kueue.manager.create(job)
    await wait_until(lambda: is_running(name), timeout=240, step=0.5)
    await driver.wait_until_running(kueue, name)
    return Submission(jobs.JOB, [job], await driver.wait_for_workload(kueue, name))
