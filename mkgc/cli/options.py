"""The flags and the set-up that plan, apply, explain and doctor share."""

from dataclasses import dataclass, field
from functools import partial
from typing import Annotated

from cyclopts import Group, Parameter

from mkgc.audit.names import check_choices, split_names
from mkgc.errors import SettingsError
from mkgc.model import Guard, Reason
from mkgc.settings import RUNNING, Settings

# These import structlog, which has to be imported by mkgc.runtime.tasks first.
lazy from mkgc.cli.progress import describe_sync, show_progress
lazy from mkgc.diagnostics.selection import Selection
lazy from mkgc.diagnostics.snapshot import FleetReader
lazy from mkgc.telemetry import logs

OVERRIDABLE_GUARDS = (Guard.BREAKER, Guard.ROLLBACK, Guard.DUPLICATE)

Switch = Annotated[bool, Parameter(negative=(), show_default=False)]
AllNamespaces = Annotated[
    Switch, Parameter(alias="-A", help="Include all namespaces, even with --namespace. This is the default.")
]
SettingsFlags = Annotated[Settings | None, Parameter(name="*", group=Group(RUNNING, show=False))]
"""The flags of `mkgc run` are accepted but hidden, so that one command line works for every command."""
_Names = Annotated[list[str], Parameter(show_default=False, metavar="NAME")]


@dataclass(kw_only=True)
class SelectionFlags:
    job: _Names = field(default_factory=list)
    """Limit to this job: NAME or NAMESPACE/NAME (repeatable)."""
    workload: _Names = field(default_factory=list)
    """Limit to this Workload: NAME or NAMESPACE/NAME (repeatable)."""
    reason: Annotated[_Names, Parameter(metavar="REASON")] = field(default_factory=list)
    """Limit to this reason, such as rejected or orphaned (repeatable)."""
    override: Annotated[_Names, Parameter(metavar="GUARD")] = field(default_factory=list)
    """Lift a guard: breaker, rollback or duplicate (repeatable). duplicate needs --job and --cluster."""


Filters = Annotated[SelectionFlags | None, Parameter(name="*", group="Filters")]


def build_selection(flags: SelectionFlags | None, settings: Settings) -> Selection:
    flags = flags or SelectionFlags()
    jobs, workloads = split_names(flags.job), split_names(flags.workload)
    if "" in jobs | workloads:
        raise SettingsError(f"{'--job' if '' in jobs else '--workload'}: the name is empty. Specify a name.")
    reasons, overrides = split_names(flags.reason), split_names(flags.override)
    check_choices("--reason", reasons, list(Reason))
    check_choices("--override", overrides, OVERRIDABLE_GUARDS)
    if Guard.DUPLICATE in overrides and not (flags.job and len(settings.cluster) == 1):
        raise SettingsError(
            "--override duplicate needs --job, and one --cluster whose copy is to be deleted."
        )
    return Selection(
        clusters=frozenset(settings.cluster),
        namespaces=frozenset(settings.namespace),
        jobs=jobs,
        workloads=workloads,
        reasons=reasons,
        overrides=frozenset(map(Guard, overrides)),
    )


def create_reader(settings: Settings | None, all_namespaces: bool) -> FleetReader:
    """Also configures logging."""
    settings = settings or Settings()
    if all_namespaces:
        settings = settings.model_copy(update={"namespace": []})
    # The output of these commands already reports what the daemon would log.
    logs.configure(settings.log_level if "log_level" in settings.model_fields_set else "error", "text")
    return FleetReader(settings, lambda clusters: show_progress(partial(describe_sync, clusters)))
