"""Every setting: a flag, an MKGC_* variable and a key of the config file, in that order of precedence."""

import os
import re
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter, Token
from pydantic import AfterValidator, BeforeValidator, Field, ValidationError
from pydantic_settings import BaseSettings, InitSettingsSource, PydanticBaseSettingsSource, SettingsConfigDict

from mkgc.documents import parse_mapping, read_file
from mkgc.errors import SettingsError
from mkgc.kube.selector import LABEL_VALUE, check_selector
from mkgc.model import GARBAGE
from mkgc.text import quote_name, suggest_name
from mkgc.units import parse_duration, parse_quantity

CONFIG_LIMIT = 2**20
MIN_AUDIT_LOG_SIZE = 64 * 2**10
PREFIX = "MKGC_"
EXTERNAL_NAMES = {"as_user": "as"}
"""The user-facing name of each field that cannot have it, because it is a Python keyword."""
SELECTING_SETTINGS = ("cluster", "namespace", "reasons", "enforce_namespace_selector")
"""Settings that select everything when omitted, so that an empty value is probably a mistake."""


def _join_tokens(_: object, tokens: Sequence[Token]) -> str:
    """Leave the parsing of a flag to the model, which parses variables and the config file the same way."""
    return ",".join(token.value for token in tokens)


def _convert_duration(value: object) -> object:
    return parse_duration(value.strip()) if isinstance(value, str) else value


def _convert_size(value: object) -> object:
    return int(parse_quantity(value.strip())) if isinstance(value, str) else value


def _convert_list(value: object) -> object:
    if isinstance(value, dict):
        return [f"{key}={item}" for key, item in value.items()]
    parts = [value] if isinstance(value, str) else value
    if not isinstance(parts, list | tuple) or not all(isinstance(part, str) for part in parts):
        raise ValueError("expected a name or a list of names")
    # A variable may also contain a JSON list.
    items = [item.strip(' \t[]"') for part in parts for item in part.split(",")]
    if parts and not any(items) and value != "[]":
        raise ValueError("the value is empty. Specify a name, or omit the setting")
    return list(dict.fromkeys(filter(None, items)))


def _require_pattern(pattern: str, description: str) -> AfterValidator:
    def validate(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"{quote_name(value)} is not {description}")
        return value

    return AfterValidator(validate)


def _expand_home(path: Path) -> Path:
    # Path.expanduser raises for a user that does not exist.
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _require_unique_workers(pairs: list[str]) -> list[str]:
    if len({pair.partition("=")[0] for pair in pairs}) < len(pairs):
        raise ValueError("a worker is listed twice. Keep one entry")
    return pairs


def _validate_address(value: str) -> str:
    _, colon, port = value.rpartition(":")
    if not (colon and port.isdecimal() and int(port) < 65536):
        raise ValueError(f"{quote_name(value)} is not HOST:PORT, such as 127.0.0.1:8080")
    return value


def _build_list_flag(group: str, metavar: str, **options: Any) -> Parameter:
    return _build_flag(group, metavar, show_default=False, **options)


def _build_flag(group: str, metavar: str | None = None, **options: Any) -> Parameter:
    return Parameter(group=group, metavar=metavar, **options)


Duration = Annotated[
    float, BeforeValidator(_convert_duration), Parameter(converter=_join_tokens, metavar="DURATION")
]
AsList = BeforeValidator(_convert_list)
ExpandedPath = Annotated[Path, AfterValidator(_expand_home)]
Namespace = Annotated[str, _require_pattern(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", "a valid namespace name")]
Name = Annotated[str, _require_pattern(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?", "a valid object name")]
Origin = Annotated[str, _require_pattern(LABEL_VALUE, "a valid label value")]
WorkerContext = Annotated[str, _require_pattern(r"[^=\s]+=.+", "NAME=CONTEXT")]
GarbageReason = Annotated[str, _require_pattern("|".join(GARBAGE), f"one of {', '.join(GARBAGE)}")]
Selector = Annotated[str, AfterValidator(check_selector)]

CLUSTERS, RULES, RUNNING = "Clusters", "Rules", "Running"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=PREFIX,
        env_ignore_empty=True,
        enable_decoding=False,
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )

    config: Annotated[ExpandedPath | None, _build_flag(CLUSTERS, "FILE")] = None
    """A YAML file of settings. Its keys are the names of these flags."""
    kubeconfig: Annotated[ExpandedPath | None, _build_flag(CLUSTERS, "FILE")] = None
    """The manager's kubeconfig. Default: the same as kubectl; in a pod, the service account."""
    context: Annotated[str | None, _build_flag(CLUSTERS, "NAME")] = None
    """The manager's context in that kubeconfig."""
    as_user: Annotated[str | None, _build_flag(CLUSTERS, "USER", name="--as")] = None
    """Impersonate this user on the manager and in each --worker-context."""
    as_group: Annotated[list[str], AsList, _build_list_flag(CLUSTERS, "GROUP")] = []
    """Impersonate this group, together with --as (repeatable)."""
    clusterprofile_provider_file: Annotated[ExpandedPath | None, _build_flag(CLUSTERS, "FILE")] = None
    """The exec plugins for ClusterProfile workers, in cluster-inventory-api's format."""
    kubeconfigs: Annotated[ExpandedPath | None, _build_flag(CLUSTERS, "DIR")] = None
    """A directory in which NAME, NAME.yaml or NAME.kubeconfig overrides the credentials of worker NAME."""
    worker_context: Annotated[
        list[WorkerContext],
        AsList,
        AfterValidator(_require_unique_workers),
        _build_list_flag(CLUSTERS, "NAME=CONTEXT"),
    ] = []
    """Connect to worker NAME through a context of your kubeconfig, even if unregistered (repeatable)."""
    cluster: Annotated[list[str], AsList, _build_list_flag(CLUSTERS, "NAME")] = []
    """Limit to this worker (repeatable)."""
    namespace: Annotated[list[Namespace], AsList, _build_list_flag(CLUSTERS, "NAME", alias="-n")] = []
    """Limit to this namespace, which needs only namespaced permissions (repeatable)."""
    kueue_namespace: Annotated[Namespace | None, _build_flag(CLUSTERS, "NAME")] = None
    """Kueue's namespace. Default: kueue-system, else openshift-kueue-operator."""
    kueue_configmap: Annotated[Name, _build_flag(CLUSTERS, "NAME")] = "kueue-manager-config"
    """The ConfigMap with Kueue's configuration."""
    origin: Annotated[Origin | None, _build_flag(CLUSTERS, "NAME")] = None
    """This manager's MultiKueue origin. Default: read from Kueue's ConfigMap."""
    qps: Annotated[float, Field(ge=0), _build_flag(CLUSTERS, "N")] = 200
    """Requests per second to each cluster, with bursts of twice that. 0 disables the limit."""

    grace: Annotated[Duration, _build_flag(RULES, "DURATION", show_default="15s")] = 15
    """The grace period in which Kueue can clean up by itself. It does not apply to rejections."""
    max_orphans: Annotated[int, Field(ge=0), _build_flag(RULES, "N")] = 0
    """Hold a worker's unobserved orphans while more than N of them are running."""
    reasons: Annotated[list[GarbageReason], AsList, _build_flag(RULES, "REASON", show_default="all")] = list(
        GARBAGE
    )
    """Collect only for these reasons: rejected, orphaned, finished, withdrawn (repeatable)."""
    exclude_namespace: Annotated[list[Namespace], AsList, _build_list_flag(RULES, "NAME")] = []
    """Hold all garbage in this namespace (repeatable)."""

    dry_run: Annotated[bool, _build_flag(RUNNING)] = True
    """Only record what would be deleted."""
    enforce_reasons: Annotated[
        list[GarbageReason], AsList, _build_flag(RUNNING, "REASON", show_default="all")
    ] = list(GARBAGE)
    """With --no-dry-run, delete only for these reasons. Other garbage is a dry run (repeatable)."""
    enforce_namespace_selector: Annotated[Selector, _build_flag(RUNNING, "SELECTOR", show_default="all")] = ""
    """With --no-dry-run, delete only in namespaces with these labels on the manager. Others are a dry run."""
    once: Annotated[bool, _build_flag(RUNNING, negative=())] = False
    """Collect the garbage that is due, then exit."""
    timeout: Annotated[Duration, Field(gt=0), _build_flag(RULES, "DURATION", show_default="2m")] = 120
    """The timeout of a single pass: plan, apply, explain, doctor or run --once."""
    stuck_after: Annotated[Duration, _build_flag(RUNNING, "DURATION", show_default="5m")] = 300
    """Report an object that is terminating, or an anomaly that persists, for this long."""
    release_quota: Annotated[bool, _build_flag(RUNNING)] = True
    """Mark a manager job inactive after its mirrors are deleted, so that Kueue releases its quota."""
    events: Annotated[bool, _build_flag(RUNNING)] = True
    """Write Kubernetes Events on the manager."""
    audit_log: Annotated[ExpandedPath | None, _build_flag(RUNNING, "DIR")] = None
    """A directory for the audit log. Records are always written to standard output too."""
    audit_keep: Annotated[Duration, Field(gt=0), _build_flag(RUNNING, "DURATION", show_default="400d")] = (
        400 * 86400
    )
    """The retention period of audit files."""
    audit_max_size: Annotated[
        int,
        Field(ge=MIN_AUDIT_LOG_SIZE),
        BeforeValidator(_convert_size),
        _build_flag(RUNNING, "SIZE", converter=_join_tokens, show_default="900Mi"),
    ] = 900 * 2**20
    """Remove the oldest audit files to stay within this total size."""
    audit_port: Annotated[int | None, Field(gt=0, lt=65536), _build_flag(RUNNING, "PORT")] = None
    """Serve the audit log on this port of 127.0.0.1, for mkgc audit --from-cluster."""
    listen: Annotated[str, AfterValidator(_validate_address), _build_flag(RUNNING, "HOST:PORT")] = (
        "127.0.0.1:8080"
    )
    """The address for /healthz, /readyz and /metrics."""
    leader_elect: Annotated[bool, _build_flag(RUNNING)] = False
    """Delete only while holding a Lease, so that replicas can stand by."""
    lease_namespace: Annotated[Namespace | None, _build_flag(RUNNING, "NAME")] = None
    """The Lease's namespace. Default: that of the pod or the context."""
    lease_name: Annotated[Name, _build_flag(RUNNING, "NAME")] = "mkgc"
    """The Lease's name."""
    local_queue_metrics: Annotated[bool, _build_flag(RUNNING)] = False
    """Export metrics for each LocalQueue."""
    local_queue_selector: Annotated[Selector, _build_flag(RUNNING, "SELECTOR", show_default=False)] = ""
    """Limit those metrics to LocalQueues with these labels."""
    local_queue_namespace_selector: Annotated[
        Selector, _build_flag(RUNNING, "SELECTOR", show_default=False)
    ] = ""
    """Limit those metrics to LocalQueues in namespaces with these labels."""
    log_level: Annotated[Literal["debug", "info", "warning", "error"], _build_flag(RUNNING, "LEVEL")] = "info"
    """Minimum log level, for standard error. Default with --once: warning."""
    log_format: Annotated[Literal["auto", "json", "text"], _build_flag(RUNNING, "FORMAT")] = "auto"
    """auto is text on a terminal, and JSON elsewhere."""

    def __init__(self, **flags: Any) -> None:
        _reject_misspelled_variables()
        try:
            super().__init__(**flags)
        except ValidationError as error:
            raise SettingsError(
                "\n".join(_format_validation_error(problem, flags) for problem in error.errors())
            ) from None
        if self.as_group and not self.as_user:
            raise SettingsError("--as-group needs a user to impersonate. Pass --as USER too.")

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        path = init_settings().get("config") or env_settings().get("config")
        from_file = _read_config(_expand_home(Path(path))) if path else {}
        variables = {name: os.environ.get(_get_variable_name(name)) for name in EXTERNAL_NAMES}
        from_variables = {name: value for name, value in variables.items() if value}
        return init_settings, env_settings, InitSettingsSource(settings_cls, from_file | from_variables)

    @property
    def worker_contexts(self) -> dict[str, str]:
        return dict(pair.split("=", 1) for pair in self.worker_context)


def _get_flag_name(field_name: str) -> str:
    return EXTERNAL_NAMES.get(field_name, field_name).replace("_", "-")


def _get_variable_name(field_name: str) -> str:
    return PREFIX + EXTERNAL_NAMES.get(field_name, field_name).upper()


def _read_config(path: Path) -> dict[str, Any]:
    description = f"config file {path}"
    field_names = {_get_flag_name(name): name for name in Settings.model_fields if name != "config"}
    values = {}
    for key, value in parse_mapping(read_file(path, description, CONFIG_LIMIT), description).items():
        flag = re.sub(r"(?<=[a-z])(?=[A-Z])|_", "-", key).lower()
        if flag not in field_names:
            hint = suggest_name(flag, field_names) or " mkgc run --help lists the settings."
            raise SettingsError(f"{description} has an unknown key {quote_name(key)}.{hint}")
        name = field_names[flag]
        if name in values:
            raise SettingsError(f'{description} sets "{flag}" twice. Keep one.')
        is_list = isinstance(Settings.model_fields[name].default, list)
        if (is_list and value is None) or (name in SELECTING_SETTINGS and value in (None, [], {})):
            raise SettingsError(
                f"{description}: {quote_name(key)} is empty. Specify a value, or remove the key."
            )
        values[name] = value
    return {name: value for name, value in values.items() if value is not None}


def _reject_misspelled_variables() -> None:
    """Other MKGC_* variables are ignored: Kubernetes sets some for a Service named mkgc."""
    names = [_get_variable_name(name).removeprefix(PREFIX) for name in Settings.model_fields]
    for variable in os.environ:
        name = variable.upper().removeprefix(PREFIX)
        if variable.startswith(PREFIX) and name not in names:
            for match in get_close_matches(name, names, n=1, cutoff=0.8):
                raise SettingsError(f"unknown variable {variable}. Did you mean {PREFIX}{match}?")


def _format_validation_error(problem: Any, flags: dict[str, Any]) -> str:
    name = str(problem["loc"][0])
    if name in flags:
        source = f"--{_get_flag_name(name)}"
    elif os.environ.get(_get_variable_name(name)):
        source = _get_variable_name(name)
    else:
        source = f"{_get_flag_name(name)} in the config file"
    if problem["type"] == "value_error":
        return f"{source}: {problem['ctx']['error']}."
    value = problem["input"]
    return f"{source}: {problem['msg']}" + ("." if isinstance(value, list | dict) else f', not "{value}".')
