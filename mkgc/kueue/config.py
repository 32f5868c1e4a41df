"""Kueue's own configuration: its namespace, this manager's origin and the external frameworks."""

import re
from functools import partial
from typing import Any

from msgspec import Struct

from mkgc.documents import convert_document, parse_mapping
from mkgc.errors import SettingsError
from mkgc.kube.client import Client
from mkgc.kube.discovery import GroupKind
from mkgc.kube.errors import StatusError
from mkgc.kube.resource import CONFIG_MAPS, Resource
from mkgc.kube.response import decode
from mkgc.kube.selector import LABEL_VALUE
from mkgc.kube.throttling import retry_if_throttled
from mkgc.kueue.access_providers import render_provider_file
from mkgc.settings import Settings

NAMESPACES = ("kueue-system", "openshift-kueue-operator")
KEY = "controller_manager_config.yaml"
DEFAULT_ORIGIN = "multikueue"


class ObjectNotFoundError(SettingsError):
    """The object does not exist in any of Kueue's candidate namespaces."""


class KueueConfig(Struct, frozen=True):
    namespaces: tuple[str, ...]
    """Kueue's candidate namespaces. Exactly one if the ConfigMap was found."""
    origin: str
    is_origin_ambiguous: bool = False
    """Kueue's own collector is disabled and the origin is the default, as when managers share a worker."""
    external_kinds: tuple[GroupKind, ...] = ()
    configured_origin: str | None = None
    """The origin in the ConfigMap, or None if the ConfigMap could not be read."""
    provider_file: str | None = None
    """The --clusterprofile-provider-file that the ConfigMap implies. Only for display: it is never run."""


class _Framework(Struct):
    name: str


class _MultiKueue(Struct, rename="camel"):
    origin: str | None = None
    gc_interval: str | None = None
    external_frameworks: list[_Framework] | None = None
    cluster_profile: Any = None


class _Configuration(Struct, rename="camel"):
    multi_kueue: _MultiKueue | None = None


class _ConfigMap(Struct):
    data: dict[str, str] = {}


async def read_kueue_object(
    client: Client, resource: Resource, namespaces: tuple[str, ...], name: str
) -> tuple[str, bytes]:
    """Read an object from the first of `namespaces` that has it. Returns that namespace and the body."""
    problems = []
    error_type: type[SettingsError] = ObjectNotFoundError
    for namespace in namespaces:
        description = f"{resource.kind} {namespace}/{name}"
        try:
            if body := await retry_if_throttled(partial(client.read, resource, namespace, name)):
                return namespace, body
            problems.append(f"{description} does not exist")
        except StatusError as error:
            if error.status != 403:
                raise
            problems.append(f"there is no permission to get {description}")
            error_type = SettingsError
    raise error_type(", and ".join(problems) + ".")


async def read_config(client: Client, settings: Settings) -> KueueConfig:
    namespaces = (settings.kueue_namespace,) if settings.kueue_namespace else NAMESPACES
    try:
        namespace, body = await read_kueue_object(client, CONFIG_MAPS, namespaces, settings.kueue_configmap)
        description = f"ConfigMap {namespace}/{settings.kueue_configmap}"
        return _parse_config(decode(body, _ConfigMap).data, description, namespace, settings.origin)
    except SettingsError as error:
        if settings.origin:
            return KueueConfig(namespaces, settings.origin)
        raise SettingsError(
            f"this manager's origin is unknown: {error} A wrong origin could delete another manager's jobs. "
            "Pass --kueue-namespace and --kueue-configmap, or --origin."
        ) from None


def _parse_config(data: dict[str, str], description: str, namespace: str, origin: str | None) -> KueueConfig:
    if KEY not in data:
        raise SettingsError(f'{description} has no key "{KEY}".')
    document = convert_document(parse_mapping(data[KEY], description), _Configuration, description)
    section = document.multi_kueue or _MultiKueue()
    configured = section.origin or DEFAULT_ORIGIN
    if not re.fullmatch(LABEL_VALUE, configured):
        raise SettingsError(f"the origin in {description} is not a valid label value.")
    is_collector_disabled = section.gc_interval is not None and not re.search("[1-9]", section.gc_interval)
    frameworks = (framework.name.split(".", 2) for framework in section.external_frameworks or ())
    return KueueConfig(
        namespaces=(namespace,),
        origin=origin or configured,
        is_origin_ambiguous=is_collector_disabled and configured == DEFAULT_ORIGIN and not origin,
        external_kinds=tuple((parts[2], parts[0]) for parts in frameworks if len(parts) == 3),
        configured_origin=configured,
        provider_file=render_provider_file(section.cluster_profile),
    )
