"""Real API servers on loopback, for the demo, the tests and the benchmarks.

    with Sandbox() as sandbox:                         # servers.py
        async with open_fake_kueue(sandbox) as kueue:  # fake_kueue.py
            await kueue.install()
            await kueue.configure()
            job = await kueue.submit("train")
            await kueue.run(job, "worker1")
            await kueue.reject(job)

It shares no code with the collector, so a bug in one is not masked by the same bug in the other.
"""
