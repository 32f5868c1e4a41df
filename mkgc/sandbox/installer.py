"""Installs the first available conda-forge package: `python -m mkgc.sandbox.installer PREFIX SPEC...`."""

import asyncio
import signal
import sys
from contextlib import suppress
from pathlib import Path

import rattler
from rattler.exceptions import SolverError


async def install_package(prefix: Path, specs: list[str]) -> None:
    """Install the first of `specs` that has a build for this platform."""
    download_directory = prefix.parent / "downloads"
    gateway = rattler.Gateway(cache_dir=download_directory / "index")
    virtual_packages = rattler.VirtualPackage.detect()

    async def install_spec(spec: str) -> None:
        records = await rattler.solve(
            ["conda-forge"], [spec], gateway=gateway, virtual_packages=virtual_packages
        )
        await rattler.install(records, prefix, cache_dir=download_directory, execute_link_scripts=False)
        (prefix / ".complete").touch()

    for spec in specs[:-1]:
        with suppress(SolverError):
            return await install_spec(spec)
    return await install_spec(specs[-1])


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        asyncio.run(install_package(Path(sys.argv[1]), sys.argv[2:]))
    except Exception as error:  # rattler's exceptions have no common base class
        print(error)
        sys.exit(1)
