"""The part of the fleet that is listed."""

from msgspec import Struct

from mkgc.model import JobRef
from mkgc.settings import Settings


class Scope(Struct, frozen=True, kw_only=True):
    namespaces: tuple[str | None, ...] = (None,)
    """None means all namespaces."""
    workers: frozenset[str] = frozenset()
    """Empty means all workers."""
    workload_name: str = ""
    job: JobRef | None = None
    """With `workload_name`: list only that Workload and this job."""

    @property
    def is_partial(self) -> bool:
        """Whether a listed worker may have mirrors that are not listed."""
        return None not in self.namespaces or bool(self.workload_name)


def build_scope(settings: Settings) -> Scope:
    return Scope(namespaces=tuple(settings.namespace) or (None,), workers=frozenset(settings.cluster))
