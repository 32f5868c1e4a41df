"""The name syntax that the filter flags of `audit`, `plan` and `apply` share."""

from collections.abc import Collection, Iterable

from mkgc.errors import SettingsError
from mkgc.text import quote_name, suggest_name


def split_names(values: Iterable[str]) -> frozenset[str]:
    """Return the names given to a repeatable flag. Each of `values` may be a comma-separated list."""
    return frozenset(name.strip() for value in values for name in value.split(","))


def matches_name(names: Collection[str], namespace: str, name: str | None) -> bool:
    """Return whether `names` contains the object as NAME or as NAMESPACE/NAME."""
    return name is not None and (name in names or f"{namespace}/{name}" in names)


def check_choices(flag: str, names: Iterable[str], choices: Collection[str]) -> None:
    """Raise SettingsError for a name outside `choices`: a misspelled filter would silently match nothing."""
    for name in sorted(set(names).difference(choices)):
        hint = suggest_name(name, choices)
        raise SettingsError(f"{flag}: {quote_name(name)} is not one of {', '.join(choices)}.{hint}")
