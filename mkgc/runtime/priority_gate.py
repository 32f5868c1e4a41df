"""Lets low-priority work wait for high-priority work, for as long as that makes progress."""

import math
import time
from collections.abc import Callable

import anyio

STALL_TIMEOUT = 0.5
POLL_INTERVAL = 0.01


class PriorityGate:
    def __init__(self, is_busy: Callable[[], bool]) -> None:
        self._is_busy = is_busy
        self._stalled_at = -math.inf

    def record_progress(self) -> None:
        self._stalled_at = time.monotonic() + STALL_TIMEOUT

    async def wait_until_idle(self, deadline: float) -> None:
        """Return when the high-priority work ends or stalls, or at `deadline` on the monotonic clock."""
        while time.monotonic() < min(self._stalled_at, deadline) and self._is_busy():
            await anyio.sleep(POLL_INTERVAL)
