"""One namespace's slow admission webhook does not delay another namespace."""

import asyncio

from tests.support.scenarios import LOAD_MARGIN


async def test_hanging_deletes_in_one_namespace_do_not_delay_a_rejection_in_another(fleet):
    proxy = await fleet.add_proxy("worker1")
    await fleet.create_namespace(slow_namespace := f"{fleet.namespace}-slow")
    slow_jobs = await asyncio.gather(
        *(fleet.submit(f"slow-{n}", namespace=slow_namespace, workers=["worker1"]) for n in range(128))
    )
    await asyncio.gather(*map(fleet.reject, slow_jobs))
    job = await fleet.start("train")
    hanging = proxy.hold(method="DELETE", path=f"/namespaces/{slow_namespace}/")
    async with fleet.run_daemon() as daemon:
        await hanging.wait_for_hits()
        # Let the hanging requests occupy every consumer that they can get.
        await asyncio.sleep(1.5)
        await fleet.reject(job)
        await fleet.wait_until_collected(job, timeout=3 + LOAD_MARGIN)
        hanging.clear()
        await daemon.wait_for_records("deleted", 130, timeout=30)
