"""The checks of `doctor` that the manager and the workers share: credentials and permissions."""

import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from enum import StrEnum
from typing import NamedTuple

from mkgc.diagnostics.expiry import list_credentials
from mkgc.diagnostics.rbac import Permission, PermissionRequirement, list_denied
from mkgc.errors import MkgcError
from mkgc.kube.config import ClientConfig, ConfigProvider
from mkgc.kube.errors import NetworkError
from mkgc.kube.informer import InformerSet
from mkgc.units import format_age

EXPIRY_WARNING_SECONDS = 14 * 86400


class Severity(StrEnum):
    OK = "ok"
    INFO = "info"
    WARN = "warn"
    FAIL = "FAIL"


class CheckResult(NamedTuple):
    severity: Severity
    text: str
    remediation: str = ""
    """Empty if `text` includes it."""
    verbatim_lines: tuple[str, ...] = ()
    """RBAC rules, a command or a file, to be pasted."""


def report_error(error: MkgcError, cause: MkgcError | None = None) -> CheckResult:
    """Only the message of a NetworkError lacks a remediation."""
    remediation = "Check the server's address, and the network, VPN or proxy that leads to it."
    return CheckResult(
        Severity.FAIL, str(error), remediation if isinstance(cause or error, NetworkError) else ""
    )


async def check_unreachable_credentials(provider: ConfigProvider) -> list[CheckResult]:
    """Expired credentials may be the reason why a cluster is unreachable."""
    with suppress(MkgcError):
        return [r for r in check_credentials(await provider.load()) if r.severity is not Severity.OK]
    return []


def check_credentials(config: ClientConfig) -> Iterator[CheckResult]:
    if config.insecure:
        remediation = "Replace insecure-skip-tls-verify in the kubeconfig with certificate-authority-data."
        yield CheckResult(Severity.WARN, "the server's certificate is not verified", remediation)
    for description, expires_at, renewal in list_credentials(config):
        if expires_at is None:
            yield CheckResult(Severity.OK, f"{description} has no known expiry")
            continue
        remaining = expires_at - time.time()
        date = f"{datetime.fromtimestamp(expires_at, UTC):%Y-%m-%d %H:%M} UTC"
        if remaining <= 0:
            remediation = "Renew it, in the kubeconfig or its Secret."
            yield CheckResult(Severity.FAIL, f"{description} expired on {date}", remediation)
        elif renewal:
            yield CheckResult(Severity.OK, f"{description} expires in {format_age(remaining)}; {renewal}")
        elif remaining < EXPIRY_WARNING_SECONDS:
            text = f"{description} expires in {format_age(remaining)}, on {date}"
            yield CheckResult(
                Severity.WARN, text, "Renew it before then, unless it is rotated automatically."
            )
        else:
            yield CheckResult(Severity.OK, f"{description} is valid until {date}")


async def check_permissions(
    informers: InformerSet, requirements: list[PermissionRequirement]
) -> list[CheckResult]:
    permissions = {permission for requirement in requirements for permission in requirement.permissions}
    denied = await list_denied(informers.get_client(), permissions)
    results = []
    if granted := [r.purpose for r in requirements if denied.isdisjoint(r.permissions)]:
        results.append(CheckResult(Severity.OK, f"has the permissions to {', '.join(granted)}"))
    for requirement in requirements:
        if missing := [permission for permission in requirement.permissions if permission in denied]:
            results.append(_report_missing_permissions(requirement, missing))
    # A list can also fail for reasons other than RBAC.
    if (error := informers.status.error) and not any(permission.verb == "list" for permission in denied):
        remediation = "Reproduce it with kubectl get, and ask the cluster's administrator."
        results.append(CheckResult(Severity.FAIL, error, remediation))
    return results


def _report_missing_permissions(requirement: PermissionRequirement, missing: list[Permission]) -> CheckResult:
    verbs_by_resource: dict[tuple[str, str], dict[str, None]] = {}
    for permission in missing:
        verbs_by_resource.setdefault((permission.group, permission.resource), {})[permission.verb] = None
    rules = tuple(
        f'- {{apiGroups: ["{group}"], resources: [{resource}], verbs: [{", ".join(verbs)}]}}'
        for (group, resource), verbs in verbs_by_resource.items()
    )
    namespaces = sorted({permission.namespace for permission in missing if permission.namespace})
    is_cluster_wide = any(permission.namespace is None for permission in missing)
    role = "a ClusterRole" if is_cluster_wide else f"a Role in {' and in '.join(namespaces)}"
    prefix = f"Pass {requirement.alternative_flag}, or grant" if requirement.alternative_flag else "Grant"
    return CheckResult(
        Severity.FAIL if requirement.is_required else Severity.WARN,
        f"lacks the permissions to {requirement.purpose}",
        f"{prefix} this user {role} with:",
        rules,
    )
