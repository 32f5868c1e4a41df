"""How much of a cluster has been listed: "not listed yet" and "cannot be listed" differ from "absent"."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from mkgc.errors import MkgcError


class InformerKey(NamedTuple):
    group: str
    kind: str
    namespace: str | None = None


@dataclass(slots=True)
class SyncStatus:
    connection_error: MkgcError | None = None
    clock_offset: float = 0
    """The cluster's clock minus the local monotonic clock."""
    expected: set[InformerKey] = field(default_factory=set)
    listed: set[InformerKey] = field(default_factory=set)
    failed: dict[InformerKey, MkgcError] = field(default_factory=dict)

    def set_expected(self, keys: Iterable[InformerKey]) -> None:
        self.connection_error = None
        self.expected = set(keys)
        self.listed &= self.expected
        self.failed = {key: error for key, error in self.failed.items() if key in self.expected}

    def mark_disconnected(self, error: MkgcError | None) -> None:
        """`error` is None if a new connection is being made for another reason."""
        connection_error = error or self.connection_error
        self.set_expected(())
        self.connection_error = connection_error

    def mark_listed(self, key: InformerKey) -> None:
        self.listed.add(key)
        self.failed.pop(key, None)

    def mark_failed(self, key: InformerKey, error: MkgcError) -> None:
        self.listed.discard(key)
        self.failed[key] = error

    @property
    def has_synced(self) -> bool:
        return bool(self.expected) and len(self.listed) == len(self.expected)

    @property
    def is_settled(self) -> bool:
        """Whether the connection has failed, or every list has either completed or failed."""
        return self.connection_error is not None or (
            bool(self.expected) and len(self.listed) + len(self.failed) == len(self.expected)
        )

    def has_synced_kind(self, group_kind: tuple[str, str]) -> bool:
        """Also true for a kind that the cluster does not serve."""
        return self.has_synced or (
            bool(self.expected) and all(key[:2] != group_kind for key in self.expected - self.listed)
        )

    @property
    def error(self) -> str | None:
        if self.connection_error:
            return str(self.connection_error)
        messages = {f"cannot list {key.kind}: {error}" for key, error in self.failed.items()}
        return "; ".join(sorted(messages)) or None
