"""Decodes MultiKueueClusters and AdmissionChecks of every API version."""

from msgspec import Raw, Struct

from mkgc.kube.errors import InvalidResponseError
from mkgc.kube.meta import Metadata, decode_metadata
from mkgc.kube.response import decode
from mkgc.kueue.names import MULTIKUEUE
from mkgc.model import has_keep_annotation


class Registration(Struct, frozen=True):
    """A MultiKueueCluster."""

    name: str
    uid: str = ""
    secret: str = ""
    """The name of the kubeconfig Secret. Empty for a Path or a ClusterProfile."""
    paused: bool = False
    cluster_profile: str = ""


class Check(Struct, frozen=True):
    name: str
    multikueue: bool


class _KubeconfigLocation(Struct, rename="camel"):
    location: str = ""
    location_type: str = "Secret"


class _ProfileReference(Struct):
    name: str = ""


class _ClusterSource(Struct, rename="camel"):
    kube_config: _KubeconfigLocation | None = None
    cluster_profile_ref: _ProfileReference | None = None


class _RegistrySpec(_ClusterSource, rename="camel"):
    cluster_source: _ClusterSource | None = None
    controller_name: str = ""


class _RegistryObject(Struct):
    metadata: Metadata
    spec: _RegistrySpec


def _decode_object(raw: Raw) -> _RegistryObject:
    """An undecodable object gets an empty spec, so that it does not fail the list."""
    try:
        return decode(raw, _RegistryObject)
    except InvalidResponseError:
        return _RegistryObject(decode_metadata(raw), _RegistrySpec())


def decode_registration(raw: Raw) -> Registration:
    wire = _decode_object(raw)
    source = wire.spec.cluster_source or wire.spec
    kubeconfig, profile = source.kube_config, source.cluster_profile_ref
    return Registration(
        name=wire.metadata.name,
        uid=wire.metadata.uid,
        secret=kubeconfig.location if kubeconfig and kubeconfig.location_type == "Secret" else "",
        paused=has_keep_annotation(wire.metadata.annotations),
        cluster_profile=profile.name if profile else "",
    )


def decode_check(raw: Raw) -> Check:
    wire = _decode_object(raw)
    return Check(wire.metadata.name, wire.spec.controller_name == MULTIKUEUE)
