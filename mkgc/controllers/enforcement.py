"""Which garbage this process handles, and which of that it really deletes."""

from collections.abc import Callable
from dataclasses import dataclass

from mkgc.cache.store import Store
from mkgc.model import Finding, Reason, Workload
from mkgc.policy.quota import StrandedQuota
from mkgc.settings import Settings


@dataclass(frozen=True, slots=True)
class Targets:
    """What is not selected gets no request and no record. `apply` selects the items of its plan."""

    selects_finding: Callable[[Finding], bool] = lambda _: True
    selects_quota: Callable[[StrandedQuota], bool] = lambda _: True
    selects_workload: Callable[[Workload], bool] = lambda _: True
    """For the records `rejection` and `anomaly`."""


@dataclass(frozen=True, slots=True)
class Enforcement:
    settings: Settings
    store: Store
    targets: Targets

    def is_enforced(self, namespace: str, reason: Reason) -> bool:
        """False means a dry run."""
        return self.is_namespace_enforced(namespace) and (
            reason in self.settings.enforce_reasons or reason in (Reason.DUPLICATE, Reason.LIVE)
        )

    def is_namespace_enforced(self, namespace: str) -> bool:
        settings = self.settings
        return not settings.dry_run and (
            not settings.enforce_namespace_selector or namespace in self.store.enforced_namespaces
        )

    def is_finding_enforced(self, finding: Finding) -> bool:
        return self.is_enforced(finding.mirror.namespace, finding.verdict.reason)
