"""Parses and formats durations and Kubernetes quantities."""

import math
import re
from decimal import Decimal

from mkgc.text import truncate

_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = re.compile(r"(\d{1,12}(?:\.\d{1,12})?)(ms|s|m|h|d)")
_DURATION = re.compile(rf"(?:{_DURATION_PART.pattern}){{1,5}}")

_BINARY_FACTORS = {
    suffix: Decimal(1024) ** n for n, suffix in enumerate(("Ki", "Mi", "Gi", "Ti", "Pi", "Ei"), 1)
}
_DECIMAL_FACTORS = {suffix: Decimal(1000) ** n for n, suffix in enumerate(("n", "u", "m", "", *"kMGTPE"), -3)}
_QUANTITY = re.compile(
    r"([+-]?(?:\d{1,30}\.?\d{0,30}|\.\d{1,30})(?:[eE][+-]?\d{1,2})?)([KMGTPE]i|[numkMGTPE]?)"
)


def parse_duration(text: str) -> float:
    """Seconds in a duration such as 15s or 1h30m."""
    if text == "0":
        return 0
    if not _DURATION.fullmatch(text):
        raise ValueError(
            f'"{truncate(text, 100)}" is not a duration. '
            "Use a number and a unit, such as 500ms, 15s, 5m or 7d"
        )
    return sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in _DURATION_PART.findall(text))


def format_age(seconds: float) -> str:
    """Format `seconds` as in kubectl's AGE column."""
    for unit in "dhm":
        if seconds >= 2 * _SECONDS_PER_UNIT[unit]:
            return f"{int(seconds // _SECONDS_PER_UNIT[unit])}{unit}"
    return f"{max(int(seconds), 0)}s"


def parse_quantity(text: str) -> Decimal:
    match = _QUANTITY.fullmatch(text)
    if not match:
        raise ValueError(f'"{truncate(text, 100)}" is not a quantity, such as 500m, 8 or 900Mi')
    return Decimal(match[1]) * (_BINARY_FACTORS.get(match[2]) or _DECIMAL_FACTORS[match[2]])


def format_quantity(amount: Decimal) -> str:
    if amount != amount.to_integral_value():
        return f"{math.ceil(amount * 1000)}m"
    for suffix in ("Ti", "Gi", "Mi"):
        if amount and not int(amount) % int(_BINARY_FACTORS[suffix]):
            return f"{amount / _BINARY_FACTORS[suffix]:.0f}{suffix}"
    return f"{amount:.0f}"


def is_gpu(resource: str) -> bool:
    """Whether `resource` is a full GPU, such as nvidia.com/gpu. Slices of a GPU do not count."""
    return resource.endswith("/gpu") or resource in ("gpu.intel.com/i915", "gpu.intel.com/xe")
