"""Checks everything that mkgc depends on, and gives the remediation of each problem."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field

import anyio

from mkgc.cache.clusters import ClusterSet
from mkgc.cache.manager_informers import ManagerInformers
from mkgc.cache.scope import Scope, build_scope
from mkgc.cache.worker_informers import WorkerInformers
from mkgc.diagnostics import rbac, sampling
from mkgc.diagnostics.checks import (
    CheckResult,
    Severity,
    check_credentials,
    check_permissions,
    check_unreachable_credentials,
    report_error,
)
from mkgc.diagnostics.release import NEWEST_TESTED_VERSION, KueueRelease, find_kueue_release
from mkgc.diagnostics.snapshot import FleetReader
from mkgc.errors import Exit, MkgcError
from mkgc.kinds import WORKLOAD
from mkgc.kube.discovery import discover
from mkgc.kueue.config import KueueConfig
from mkgc.kueue.names import MULTIKUEUE
from mkgc.remediation import CommandBuilder
from mkgc.text import pluralize

PROBE_NAME = "mkgc-doctor"


@dataclass
class ClusterReport:
    title: str
    results: list[CheckResult] = field(default_factory=list)
    failure_exit_code: Exit = Exit.FAILED
    sample: sampling.WorkloadSample | None = None

    @property
    def has_failed(self) -> bool:
        return any(result.severity is Severity.FAIL for result in self.results)


async def check_fleet(reader: FleetReader) -> list[ClusterReport]:
    """Return the manager's report, then each worker's."""
    settings = reader.settings
    # A list of one name in one namespace reads a single key. Across namespaces it would scan every object.
    scope = Scope(
        namespaces=tuple(settings.namespace) or ("default",),
        workers=frozenset(settings.cluster),
        workload_name=PROBE_NAME,
    )
    async with reader.open_clusters(scope) as clusters:
        return await _Doctor(reader, clusters).run()


class _Doctor:
    def __init__(self, reader: FleetReader, clusters: ClusterSet) -> None:
        self._reader = reader
        self._settings = reader.settings
        self._namespaces = build_scope(reader.settings).namespaces
        self._commands = CommandBuilder(reader.settings, is_local=True)
        self._clusters = clusters
        self._manager_report = ClusterReport("Manager")
        self._worker_reports: dict[str, ClusterReport] = {}

    async def run(self) -> list[ClusterReport]:
        clusters, timeout = self._clusters, self._settings.timeout
        status, deadline = clusters.manager.status, anyio.current_time() + timeout
        try:
            await clusters.wait_for_cache_sync(timeout)
        except MkgcError as error:
            if status.has_synced:
                raise
            if not status.failed:
                results = [report_error(error, status.connection_error)]
                results += await check_unreachable_credentials(clusters.manager_provider)
                return [ClusterReport("Manager", results, error.exit_code)]
            await clusters.status_changed.wait_until(
                lambda: clusters.is_settled, deadline - anyio.current_time()
            )
        async with anyio.create_task_group() as group:
            group.start_soon(self._collect_results, self._manager_report, self._check_manager())
            for name, worker in sorted(clusters.workers.items()):
                report = ClusterReport(
                    f"Worker {name}", [], Exit.FAILED if worker.client else Exit.WORKER_UNREADABLE
                )
                self._worker_reports[name] = report
                group.start_soon(self._collect_results, report, self._check_worker(worker, report))
        await self._collect_results(self._manager_report, self._check_samples())
        return [self._manager_report, *self._worker_reports.values()]

    async def _collect_results(self, report: ClusterReport, results: AsyncIterator[CheckResult]) -> None:
        try:
            with anyio.fail_after(self._settings.timeout):
                async for result in results:
                    report.results.append(result)
        except MkgcError as error:
            report.results.append(report_error(error))
        except TimeoutError:
            report.results.append(CheckResult(Severity.FAIL, "the checks timed out", "Raise --timeout."))

    async def _check_manager(self) -> AsyncIterator[CheckResult]:
        manager = self._clusters.manager
        client, config = manager.get_client(), manager.config
        assert config
        served = await discover(client, rbac.MANAGER_KINDS) | manager.resources
        yield CheckResult(
            Severity.OK, f"{client.config.server} serves {served[WORKLOAD.group_kind].api_version}"
        )
        release = await find_kueue_release(client, config.namespaces)
        requirements = rbac.list_manager_requirements(
            self._settings, served, self._namespaces, client.config.namespace, config.namespaces[0]
        )
        for result in (
            *(_check_release(release) if release else ()),
            _check_origin(config, self._settings.kueue_configmap),
            *self._check_registry(),
            *self._check_provider_file(config),
            *check_credentials(client.config),
            *await check_permissions(manager, list(requirements)),
        ):
            yield result
        await self._read_sample(manager, self._manager_report)

    async def _check_worker(
        self, worker: WorkerInformers, report: ClusterReport
    ) -> AsyncIterator[CheckResult]:
        client, served = worker.client, worker.resources
        if worker.worker.is_paused:
            command = self._commands.build_for_pause(worker.name)
            yield CheckResult(
                Severity.WARN, "it is paused, so all its garbage is held", "To resume:", (command,)
            )
        if not worker.worker.is_registered:
            text = "it has no MultiKueueCluster, so only its rejected jobs are collected"
            yield CheckResult(Severity.WARN, text, "Register it, or remove it from the MultiKueueConfig.")
        if client is None or not served:
            yield report_error(worker.status.connection_error or MkgcError("it did not respond in time"))
            for result in await check_unreachable_credentials(worker.provider):
                yield result
            return
        kinds = ", ".join(sorted(r.kind for key, r in served.items() if key != WORKLOAD.group_kind))
        api_version = served[WORKLOAD.group_kind].api_version
        yield CheckResult(Severity.OK, f"{client.config.server} serves {api_version}, and {kinds}")
        if not worker.provider.has_local_credentials and (
            ignored := await rbac.list_uncreatable_kinds(client, served, self._namespaces)
        ):
            served = {key: resource for key, resource in served.items() if key not in ignored}
            kinds = ", ".join(sorted(kind for _, kind in ignored))
            yield CheckResult(Severity.OK, f"Kueue's credentials may not create {kinds}, so none is a mirror")
        requirements = list(rbac.list_worker_requirements(self._settings, served, self._namespaces))
        for result in (*check_credentials(client.config), *await check_permissions(worker, requirements)):
            yield result
        await self._read_sample(worker, report)

    async def _read_sample(
        self, informers: ManagerInformers | WorkerInformers, report: ClusterReport
    ) -> None:
        try:
            report.sample = await sampling.read_sample(informers, self._settings)
        except MkgcError:
            # The failed permission check already covers this error.
            if not report.has_failed:
                raise

    async def _check_samples(self) -> AsyncIterator[CheckResult]:
        """Add the results about one worker to its report, and yield the others."""
        reports, manager_sample = self._worker_reports, self._manager_report.sample
        samples = {name: report.sample for name, report in reports.items() if report.sample}
        for first, second in sampling.list_aliased_workers(self._clusters, samples):
            text = f"workers {first} and {second} point at the same cluster"
            remediation = "Kueue may delete a running job as the other worker's copy. Fix one kubeconfig."
            yield CheckResult(Severity.WARN, text, remediation)
        if not (manager_sample and samples and (self._clusters.store.check_names or self._settings.origin)):
            return
        statuses = await sampling.read_breaker_statuses(self._reader, self._clusters, manager_sample, samples)
        for name, status in statuses.items():
            reports[name].results.append(self._check_breaker(name, status))

    def _check_breaker(self, name: str, status: sampling.BreakerStatus) -> CheckResult:
        namespace_flags = [a for namespace in self._settings.namespace for a in ("-n", namespace)]
        command = self._commands.build_mkgc("plan", "--cluster", name, *namespace_flags)
        if status.held_count:
            count = f"{'at least ' * status.is_partial}{pluralize(status.held_count, 'orphan')}"
            text = (
                f"the circuit breaker is open and holds {count} (--max-orphans={self._settings.max_orphans})"
            )
            remediation = "Check that the manager was not restored or replaced, then review the orphans:"
            return CheckResult(Severity.WARN, text, remediation, (command,))
        if status.is_partial:
            text = "the circuit breaker check was partial, and found no orphan that opens it"
            return CheckResult(Severity.INFO, text, "To evaluate every mirror:", (command,))
        return CheckResult(Severity.OK, "the circuit breaker is closed")

    def _check_registry(self) -> Iterator[CheckResult]:
        store = self._clusters.store
        if not store.manager_status.has_synced:
            return
        checks, worker_count = sorted(store.check_names), len(store.registered_names)
        remediation = "If this is not the manager, pass --context. If it is, set up MultiKueue."
        if not checks:
            yield CheckResult(
                Severity.FAIL, f"no AdmissionCheck has the controllerName {MULTIKUEUE}", remediation
            )
        if not worker_count and not store.workers:
            yield CheckResult(Severity.FAIL, "there is no MultiKueueCluster", remediation)
        elif checks:
            text = f"MultiKueue has {pluralize(worker_count, 'worker')} and the check {', '.join(checks)}"
            yield CheckResult(Severity.OK, text)

    def _check_provider_file(self, config: KueueConfig) -> Iterator[CheckResult]:
        names = sorted(
            name
            for name, worker in self._clusters.workers.items()
            if worker.provider.registration.cluster_profile and not worker.provider.has_local_credentials
        )
        if not names or self._settings.clusterprofile_provider_file:
            return
        text = f"the ClusterProfile of {', '.join(names)} needs --clusterprofile-provider-file"
        if config.provider_file:
            remediation = "Kueue's configuration implies this file. Review its commands, which mkgc will run:"
            yield CheckResult(Severity.WARN, text, remediation, tuple(config.provider_file.splitlines()))
        else:
            yield CheckResult(Severity.WARN, text, "Kueue's configuration has no provider to copy into it.")


def _check_release(release: KueueRelease) -> Iterator[CheckResult]:
    if release.is_ready:
        yield CheckResult(Severity.OK, f"Kueue {release.version} runs in {release.namespace}")
    else:
        remediation = f"Check its pods in namespace {release.namespace}."
        yield CheckResult(Severity.WARN, f"Kueue {release.version} has no ready replica", remediation)
    if release.is_untested:
        tested = ".".join(map(str, NEWEST_TESTED_VERSION))
        text = f"Kueue {release.version} is newer than {tested}, the last release tested with this mkgc"
        yield CheckResult(Severity.WARN, text, "Upgrade mkgc, or review a dry run before it deletes.")


def _check_origin(config: KueueConfig, configmap: str) -> CheckResult:
    prefix = f'the origin is "{config.origin}"'
    if config.configured_origin is None:
        text = (
            f"{prefix} by --origin, but Kueue's ConfigMap cannot be read, so externalFrameworks are ignored"
        )
        return CheckResult(
            Severity.WARN, text, "Grant get on it, or pass --kueue-namespace and --kueue-configmap."
        )
    if config.origin != config.configured_origin:
        text = f'{prefix} by --origin, but Kueue\'s is "{config.configured_origin}"'
        return CheckResult(Severity.WARN, text, "Omit --origin, unless these are mirrors of a former origin.")
    if config.is_origin_ambiguous:
        text = f"{prefix}, the default, and Kueue's gcInterval is 0, so orphans are held"
        remediation = f"If no other manager uses these workers, pass --origin {config.origin}."
        return CheckResult(Severity.WARN, text, remediation)
    return CheckResult(Severity.OK, f"{prefix}, from ConfigMap {config.namespaces[0]}/{configmap}")
