"""Polling helpers that replace fixed sleeps."""

import asyncio
import inspect
import time

TRUTHY = sentinel("TRUTHY")


async def wait_until(probe, expected=TRUTHY, *, timeout=15, step=0.05):
    """Call `probe`, sync or async, until it returns `expected` (default: a truthy value), and return that.

    await wait_until(lambda: fleet.get_mirror_kinds(job), {})
    """
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not _matches(actual := await _call_probe(probe), expected):
        if time.monotonic() >= deadline:
            raise AssertionError(f"timed out after {timeout} s: expected {expected!r}, got {actual!r}")
        await asyncio.sleep(step)
    return actual


async def assert_remains(probe, expected=TRUTHY, *, seconds=1, step=0.05):
    """Fail unless `probe` returns `expected` (default: a truthy value) throughout `seconds`."""
    __tracebackhide__ = True
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if not _matches(actual := await _call_probe(probe), expected):
            raise AssertionError(f"expected {expected!r} for {seconds} s, got {actual!r}")
        await asyncio.sleep(step)


async def _call_probe(probe):
    value = probe()
    return await value if inspect.isawaitable(value) else value


def _matches(value, expected):
    return bool(value) if expected is TRUTHY else value == expected
