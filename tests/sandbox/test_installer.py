import pytest
import rattler
from rattler.exceptions import SolverError

from mkgc.sandbox.installer import install_package


@pytest.fixture
def channel(monkeypatch):
    """Replaces conda-forge, whose builds depend on the platform. Maps each available spec to its version."""
    available = {}

    async def solve(channels, specs, **_):
        if specs[0] not in available:
            raise SolverError(f"no candidates for {specs[0]}")
        return available[specs[0]]

    async def install(version, prefix, **_):
        prefix.mkdir()
        (prefix / "version").write_text(version)

    monkeypatch.setattr(rattler, "solve", solve)
    monkeypatch.setattr(rattler, "install", install)
    return available


@pytest.mark.parametrize(
    ("available", "expected"), [({"1.34.*": "1.34", ">=1.34": "1.36"}, "1.34"), ({">=1.34": "1.36"}, "1.36")]
)
async def test_first_available_spec_is_installed(channel, tmp_path, available, expected):
    channel |= available
    await install_package(tmp_path / "prefix", ["1.34.*", ">=1.34"])
    assert (tmp_path / "prefix/version").read_text() == expected
    assert (tmp_path / "prefix/.complete").exists()


async def test_error_names_the_last_spec_if_none_is_available(channel, tmp_path):
    with pytest.raises(SolverError, match=r">=1\.34"):
        await install_package(tmp_path / "prefix", ["1.34.*", ">=1.34"])
