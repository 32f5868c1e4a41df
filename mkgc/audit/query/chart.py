"""The data of the report's bar chart."""

import math
import time
from typing import NamedTuple

from mkgc.audit.query.filters import DAY
from mkgc.audit.query.mirror_events import MirrorEvent
from mkgc.audit.query.summary import Totals
from mkgc.text import pluralize

_MAX_BAR_COUNT = 60
_INTERVAL_NAMES = {
    1: "second",
    10: "10 seconds",
    60: "minute",
    300: "5 minutes",
    900: "15 minutes",
    3600: "hour",
    3 * 3600: "3 hours",
    6 * 3600: "6 hours",
    DAY: "day",
    7 * DAY: "week",
    30 * DAY: "30 days",
}


class Bar(NamedTuple):
    label: str
    counts: dict[str, int]
    """By reason."""


class BarChart:
    def __init__(self, first_time: float, last_time: float) -> None:
        duration = last_time - first_time
        self._interval = interval = next(
            (seconds for seconds in _INTERVAL_NAMES if duration < seconds * _MAX_BAR_COUNT),
            math.ceil(duration / _MAX_BAR_COUNT / DAY) * DAY,
        )
        self.interval_name = _INTERVAL_NAMES.get(interval) or pluralize(interval // DAY, "day")
        time_format = "%Y-%m-%d" if interval >= DAY else "%b %d %H:%M" if interval >= 60 else "%H:%M:%S"
        self._first_index = int(first_time // interval)
        self.bars = [
            Bar(time.strftime(time_format, time.gmtime(index * interval)), {})
            for index in range(self._first_index, int(last_time // interval) + 1)
        ]

    @property
    def reasons(self) -> list[str]:
        return sorted({reason for bar in self.bars for reason in bar.counts})

    @property
    def axis_maximum(self) -> int:
        """A round number, of which half is round too."""
        count = max(sum(bar.counts.values()) for bar in self.bars)
        unit: int = 10 ** (len(str(count)) - 1)
        return next(n * unit for n in (1, 2, 3, 4, 6, 8, 10) if n * unit >= count and n * unit % 2 == 0)

    def get_group_key(self, event: MirrorEvent) -> tuple[int, str]:
        return (int(event.time.timestamp() // self._interval) - self._first_index, event.reason or "-")

    def fill_bars(self, groups: dict[tuple[int, str], Totals], column: str) -> None:
        for (index, reason), totals in groups.items():
            if totals.mirror_counts[column]:
                self.bars[index].counts[reason] = totals.mirror_counts[column]
