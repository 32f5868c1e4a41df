import pytest

from tests.faults import invariants
from tests.support.scenarios import list_quota_patches


@pytest.fixture
async def fleet(fleet):
    """Adds a live job to each worker, and checks the invariants after the test."""
    for worker in fleet.workers:
        await fleet.start(f"{invariants.LIVE}-{worker}", worker)
    yield fleet
    deletes, records = invariants.list_deletes(fleet), invariants.read_records(fleet.directory)
    assert [delete for delete in deletes if invariants.LIVE in delete.name] == []
    assert invariants.find_unrecorded_deletes(deletes, records) == []
    assert invariants.find_unrecorded_patches(list_quota_patches(fleet), records) == []
    assert invariants.find_open_intents(records) == []
    assert await invariants.find_secret_leaks(fleet, fleet.sandbox.tokens.values()) == []
