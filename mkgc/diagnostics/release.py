"""Reads the version of Kueue from its Deployment, if the user may list that."""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from msgspec import Struct, field

from mkgc.kube.client import Client
from mkgc.kube.errors import ClusterError
from mkgc.kube.listing import Query, list_all
from mkgc.kube.resource import Resource
from mkgc.kube.response import decode

NEWEST_TESTED_VERSION = (0, 21)

_DEPLOYMENTS = Resource("apps", "v1", "deployments", "Deployment")
_LABEL_SELECTOR = "control-plane=controller-manager"


class KueueRelease(NamedTuple):
    version: str
    namespace: str
    is_ready: bool

    @property
    def is_untested(self) -> bool:
        """Whether its minor version is newer than NEWEST_TESTED_VERSION."""
        match = re.match(r"v?(\d{1,4})\.(\d{1,4})\.", self.version)
        return match is not None and (int(match[1]), int(match[2])) > NEWEST_TESTED_VERSION


class _DeploymentContainer(Struct):
    image: str = ""


class _DeploymentPodSpec(Struct):
    containers: list[_DeploymentContainer]


class _DeploymentTemplate(Struct):
    spec: _DeploymentPodSpec


class _DeploymentSpec(Struct):
    template: _DeploymentTemplate


class _DeploymentStatus(Struct, rename="camel"):
    ready_replicas: int = 0


class _Deployment(Struct):
    spec: _DeploymentSpec
    status: _DeploymentStatus = field(default_factory=_DeploymentStatus)


async def find_kueue_release(client: Client, namespaces: Iterable[str]) -> KueueRelease | None:
    for namespace in namespaces:
        # mkgc does not need this permission, so a refusal is no problem.
        with suppress(ClusterError):
            query = Query(_DEPLOYMENTS, namespace, _LABEL_SELECTOR)
            for deployment in (await list_all(client, query, partial(decode, target_type=_Deployment))).items:
                for container in deployment.spec.template.spec.containers:
                    name, _, tag = container.image.partition("@")[0].rpartition("/")[2].partition(":")
                    if "kueue" in name:
                        return KueueRelease(
                            tag or container.image, namespace, deployment.status.ready_replicas > 0
                        )
    return None
