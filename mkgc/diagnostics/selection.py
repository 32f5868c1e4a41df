"""The filters of `plan` and `apply`. They select among verdicts, and never change one."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from mkgc.audit.names import matches_name
from mkgc.cache.entries import IndexEntry
from mkgc.kinds import WORKLOAD
from mkgc.model import Finding, Guard, Workload
from mkgc.policy.anomalies import Anomaly
from mkgc.policy.quota import StrandedQuota


@dataclass(frozen=True, kw_only=True)
class Selection:
    """An empty filter selects everything."""

    clusters: frozenset[str] = frozenset()
    namespaces: frozenset[str] = frozenset()
    jobs: frozenset[str] = frozenset()
    workloads: frozenset[str] = frozenset()
    reasons: frozenset[str] = frozenset()
    overrides: frozenset[Guard] = frozenset()
    """The guards that --override lifts."""

    @property
    def duplicate_worker(self) -> str:
        return min(self.clusters) if Guard.DUPLICATE in self.overrides else ""

    def selects_worker(self, name: str) -> bool:
        return not self.clusters or name in self.clusters

    def matches(
        self, workers: Collection[str], namespace: str, job: str | None, workload: str | None, reason: str
    ) -> bool:
        return (
            (not self.clusters or not self.clusters.isdisjoint(workers))
            and (not self.namespaces or namespace in self.namespaces)
            and (not self.jobs or matches_name(self.jobs, namespace, job))
            and (not self.workloads or matches_name(self.workloads, namespace, workload))
            and (not self.reasons or reason in self.reasons)
        )

    def selects_finding(self, finding: Finding) -> bool:
        mirror, reason = finding.mirror, finding.verdict.reason
        return self.matches(
            [mirror.worker], mirror.namespace, finding.job_name, finding.workload_name, reason
        )

    def selects_quota(self, stranded: StrandedQuota) -> bool:
        workload = stranded.workload
        return self.matches(
            stranded.job_workers, workload.namespace, get_job_name(workload), workload.name, stranded.reason
        )

    def selects_anomaly(self, anomaly: Anomaly) -> bool:
        """An anomaly has no reason, so --reason excludes it."""
        subject = anomaly.workload or anomaly.mirror
        assert subject
        workers = [anomaly.worker, anomaly.workload.cluster_name if anomaly.workload else ""]
        return self.matches(workers, subject.namespace, get_anomaly_job_name(anomaly), subject.name, "")

    def list_flags(self) -> list[str]:
        """Return the filters as command-line arguments."""
        flags = {
            "namespace": self.namespaces,
            "cluster": self.clusters,
            "job": self.jobs,
            "workload": self.workloads,
            "reason": self.reasons,
        }
        return [
            a for flag, values in flags.items() if values for a in (f"--{flag}", ",".join(sorted(values)))
        ]


def get_job_name(workload: Workload) -> str:
    """A pod group has the name of its Workload."""
    return workload.name if workload.pod_names else workload.job.name if workload.job else ""


def get_anomaly_job_name(anomaly: Anomaly) -> str:
    if anomaly.workload:
        return get_job_name(anomaly.workload)
    return anomaly.mirror.job_name if anomaly.mirror else ""


def iterate_names(entry: IndexEntry) -> Iterator[tuple[str, str]]:
    """Yield the kind and the name of each object that `entry` has or refers to. A kind may be empty."""
    if workload := entry.workload:
        yield WORKLOAD.kind, workload.name
        yield from (("Pod", name) for name in workload.pod_names)
        if workload.job:
            yield workload.job.kind, workload.job.name
    for mirror in entry.mirrors:
        yield mirror.resource.kind, mirror.name
        yield WORKLOAD.kind, mirror.workload_name
        yield "" if mirror.is_workload else mirror.resource.kind, mirror.job_name
