"""One sandbox serves the whole suite. It starts with the first test that requests it."""

import asyncio
import inspect

import pytest

pytest.register_assert_rewrite("tests.support")

from mkgc.sandbox.servers import Sandbox  # noqa: E402
from tests.support.fleet import open_fleet, prepare_sandbox  # noqa: E402


def pytest_addoption(parser):
    group = parser.getgroup("mkgc", "tests beside a real Kueue")
    group.addoption("--kueue-binary", metavar="FILE", help="Kueue's controller binary.")
    group.addoption("--kueue-config", metavar="DIR", help="The config directory of the same Kueue release.")
    for option, metavar, description in (
        ("--operator-config", "NAME=DIR", "The config directory of a job operator's release"),
        ("--operator-binary", "NAME=FILE", "The controller binary of the same release"),
    ):
        group.addoption(
            option, metavar=metavar, action="append", default=[], help=f"{description} (repeatable)."
        )
    group.addoption("--churn-minutes", metavar="N", type=float, help="Run healthy jobs for N minutes.")


def pytest_configure(config):
    config.addinivalue_line("markers", "own_servers: starts API servers of its own, before the shared ones")


def pytest_collection_modifyitems(items):
    # Two sets of servers at once would overload a small machine.
    items.sort(key=lambda item: not item.get_closest_marker("own_servers"))


@pytest.fixture(scope="session")
def sandbox():
    with Sandbox() as started:
        asyncio.run(prepare_sandbox(started))
        yield started


@pytest.fixture
async def fleet(sandbox, tmp_path):
    """See tests.support.fleet.Fleet."""
    async with open_fleet(sandbox, tmp_path) as ready:
        yield ready


@pytest.fixture(autouse=True)
def _assert_no_task_leak(request):
    """Fail an async test that still has a running task after the teardown of its fixtures."""
    if not inspect.iscoroutinefunction(request.function):
        return
    request.getfixturevalue("_wait_for_tasks")


@pytest.fixture
async def _wait_for_tasks():
    yield
    if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        # A task that was just cancelled needs an iteration of the event loop to finish.
        _, pending = await asyncio.wait(tasks, timeout=0.5)
        assert not pending, f"the test leaked tasks: {pending}"
