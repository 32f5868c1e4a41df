"""What the benchmarks of one run share: its options, the programs under test and the API servers."""

from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from benchmarks.fleet import Fleet, start_fleet
from benchmarks.table import Row
from tests.support.commands import MKGC


class Program(NamedTuple):
    command: tuple[str, ...]
    is_baseline: bool = False

    def build_row(self, description: str, result: str, limit: str = "", is_within_limit: bool = True) -> Row:
        """A baseline is measured for comparison only, so it has no limit."""
        if self.is_baseline:
            return Row(f"{description} (baseline)", result)
        return Row(description, result, limit, is_within_limit)


CURRENT = Program(MKGC)


@dataclass
class Session:
    quick: bool
    baseline: Path | None
    kueue_binary: Path | None
    kueue_config: Path | None
    jobset_binary: Path | None
    jobset_config: Path | None
    _fleet: Fleet | None = field(default=None, init=False)
    _exit_stack: AsyncExitStack = field(default_factory=AsyncExitStack, init=False)

    @property
    def programs(self) -> list[Program]:
        return [CURRENT, Program((str(self.baseline),), is_baseline=True)] if self.baseline else [CURRENT]

    async def get_empty_fleet(self, worker_count: int = 2) -> Fleet:
        """Reuse the running API servers if they have `worker_count` workers, and otherwise replace them."""
        if self._fleet and len(self._fleet.workers) == worker_count:
            await self._fleet.clear()
        else:
            await self.stop_fleet()
            self._fleet = await self._exit_stack.enter_async_context(start_fleet(worker_count))
        return self._fleet

    async def stop_fleet(self) -> None:
        self._fleet = None
        await self._exit_stack.aclose()
