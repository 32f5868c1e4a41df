"""The command that resolves each hold, stuck deletion, stranded quota and anomaly."""

import json
import shlex
from collections.abc import Sequence
from pathlib import Path

from mkgc.kueue.config import DEFAULT_ORIGIN
from mkgc.kueue.credentials import KUBECONFIG_SUFFIXES
from mkgc.model import KEEP_ANNOTATION, Finding, Guard, Mirror, Workload
from mkgc.policy.anomalies import Anomaly, AnomalyType
from mkgc.policy.quota import StrandedQuota
from mkgc.settings import Settings

type _Flag = tuple[str, str | Path | None]
"""A flag's name and its value. A flag with no value is omitted."""


class CommandBuilder:
    """Each method returns an empty string if a setting, not a command, is the fix."""

    def __init__(self, settings: Settings, *, is_local: bool = False) -> None:
        """`is_local` says that the commands will run where mkgc does, so that its paths are valid there."""
        self._settings = settings
        self._is_local = is_local or settings.once

    def build_for_deletion(self, finding: Finding, *flags: str) -> str:
        mirror = finding.mirror
        name = ["--job", finding.job_name] if finding.job_name else ["--workload", finding.workload_name]
        return self.build_mkgc("apply", "--cluster", mirror.worker, "-n", mirror.namespace, *name, *flags)

    def build_for_hold(self, finding: Finding) -> str:
        mirror, guard = finding.mirror, finding.verdict.guard
        match guard:
            case Guard.BREAKER | Guard.ROLLBACK | Guard.DUPLICATE:
                return self.build_for_deletion(finding, "--override", guard)
            case Guard.UNREGISTERED:
                return self.build_for_deletion(
                    finding, "--worker-context", f"{mirror.worker}={mirror.worker}"
                )
            case Guard.SHARED_ORIGIN:
                return self.build_for_deletion(finding, "--origin", DEFAULT_ORIGIN)
            case Guard.UNLINKED:
                return self._build_kubectl(mirror.worker, "delete", *_identify_mirror(mirror))
            case Guard.KEEP:
                worker = None if finding.owner and finding.owner.keep else mirror.worker
                target = _identify_workload(mirror.namespace, finding.workload_name)
                return self._build_kubectl(worker, "annotate", *target, f"{KEEP_ANNOTATION}-")
            case Guard.PAUSED:
                return self.build_for_pause(mirror.worker)
            case Guard.UNLISTED_KIND | Guard.NOT_MANAGER:
                return self.build_mkgc("doctor")
        return ""

    def build_for_pause(self, worker: str) -> str:
        return self._build_kubectl(None, "annotate", f"multikueuecluster/{worker}", f"{KEEP_ANNOTATION}-")

    def build_for_keep(self, finding: Finding) -> str:
        """The command that holds `finding`. If no Workload is left to annotate, it pauses the worker."""
        mirror, annotation = finding.mirror, f"{KEEP_ANNOTATION}=true"
        if not (finding.owner or mirror.is_workload):
            return self._build_kubectl(None, "annotate", f"multikueuecluster/{mirror.worker}", annotation)
        target = _identify_workload(mirror.namespace, finding.workload_name)
        return self._build_kubectl(None if finding.owner else mirror.worker, "annotate", *target, annotation)

    def build_for_finalizers(self, mirror: Mirror, finalizers: Sequence[str]) -> str:
        if not finalizers:
            return ""
        patch = json.dumps({"metadata": {"uid": mirror.uid, "finalizers": None}})
        return self._build_kubectl(
            mirror.worker, "patch", *_identify_mirror(mirror), "--type=merge", "-p", patch
        )

    def build_for_quota(self, stranded: StrandedQuota) -> str:
        workload = stranded.workload
        if stranded.unreadable_workers:
            return self.build_mkgc("doctor")
        if not stranded.obstacle:
            return self.build_mkgc("apply", "-n", workload.namespace, "--workload", workload.name)
        if workload.keep:
            target = _identify_workload(workload.namespace, workload.name)
            return self._build_kubectl(None, "annotate", *target, f"{KEEP_ANNOTATION}-")
        if workload.pod_names:
            patch = json.dumps({"status": {"phase": "Pending"}})
            options = ["--subresource=status", "--type=merge", "-p", patch]
            return self._build_kubectl(
                None, "patch", "-n", workload.namespace, "pod", *workload.pod_names, *options
            )
        return self.build_mkgc("explain", f"{workload.namespace}/{workload.name}")

    def build_for_anomaly(self, anomaly: Anomaly) -> str:
        """Deactivating a Workload makes its mirrors garbage, and reactivating it dispatches the job again."""
        workload = anomaly.workload
        if anomaly.mirror:
            return self._build_kubectl(anomaly.worker, "delete", *_identify_mirror(anomaly.mirror))
        assert workload
        if anomaly.type is AnomalyType.EVICTION_STALLED and not workload.active:
            return self.build_mkgc("explain", f"{workload.namespace}/{workload.name}")
        return self._build_deactivation(workload)

    def _build_deactivation(self, workload: Workload) -> str:
        target = _identify_workload(workload.namespace, workload.name)
        return self._build_kubectl(None, "patch", *target, "--type=merge", "-p", '{"spec":{"active":false}}')

    def build_mkgc(self, *arguments: str) -> str:
        """Append the settings that the command needs to reach the same clusters and the same verdicts."""
        settings = self._settings
        flags = self._list_connection_flags(None)
        flags += [("worker-context", pair) for pair in settings.worker_context]
        flags += [("origin", settings.origin), ("kueue-namespace", settings.kueue_namespace)]
        names = ["kueue_configmap"]
        if self._is_local:
            names += ["kubeconfigs", "clusterprofile_provider_file", "max_orphans", "grace"]
        for name in names:
            if (value := getattr(settings, name)) != Settings.model_fields[name].default:
                flags.append((name.replace("_", "-"), f"{value:.10g}s" if name == "grace" else str(value)))
        return shlex.join(["mkgc", *arguments, *_format_flags(flags)])

    def _build_kubectl(self, worker: str | None, *arguments: str) -> str:
        """`worker` is None for the manager."""
        return shlex.join(["kubectl", *_format_flags(self._list_connection_flags(worker)), *arguments])

    def _list_connection_flags(self, worker: str | None) -> list[_Flag]:
        """A worker with no --worker-context and no kubeconfig is assumed to have a context of its name."""
        settings = self._settings
        if worker and worker not in settings.worker_contexts and settings.kubeconfigs and self._is_local:
            paths = (Path(f"{settings.kubeconfigs}/{worker}{suffix}") for suffix in KUBECONFIG_SUFFIXES)
            for path in filter(Path.is_file, paths):
                return [("kubeconfig", path)]
        context = settings.worker_contexts.get(worker, worker) if worker else settings.context
        groups = [("as-group", group) for group in settings.as_group]
        return [("kubeconfig", settings.kubeconfig), ("context", context), ("as", settings.as_user), *groups]


def _format_flags(flags: Sequence[_Flag]) -> list[str]:
    return [argument for name, value in flags if value for argument in (f"--{name}", str(value))]


def _identify_workload(namespace: str, name: str) -> list[str]:
    return ["-n", namespace, f"workloads.kueue.x-k8s.io/{name}"]


def _identify_mirror(mirror: Mirror) -> list[str]:
    resource = ".".join(filter(None, (mirror.resource.plural, mirror.resource.group)))
    return ["-n", mirror.namespace, f"{resource}/{mirror.name}"]
