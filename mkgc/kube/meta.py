"""Object metadata and timestamps."""

from datetime import UTC, datetime

from msgspec import Raw, Struct

from mkgc.kube.errors import InvalidResponseError
from mkgc.kube.response import decode


class OwnerReference(Struct, rename="camel", gc=False):
    api_version: str
    kind: str
    name: str
    uid: str
    controller: bool | None = None


class Metadata(Struct, rename="camel", gc=False):
    name: str
    uid: str
    namespace: str = ""
    resource_version: str = ""
    generation: int = 0
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    finalizers: tuple[str, ...] = ()
    owner_references: tuple[OwnerReference, ...] = ()


class Object(Struct, gc=False):
    metadata: Metadata


def format_micro_time() -> str:
    """The current time, with the six fractional digits that Leases and Events require."""
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def format_condition_time() -> str:
    """The current time, in the format of a condition's lastTransitionTime."""
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class _Identity(Struct):
    name: str
    uid: str
    namespace: str = ""


class _IdentifiedObject(Struct):
    metadata: _Identity


def decode_metadata(raw: Raw | bytes) -> Metadata:
    """The metadata of `raw`, or only its identity if the rest is invalid. Raises if that is missing too."""
    try:
        return decode(raw, Object).metadata
    except InvalidResponseError:
        identity = decode(raw, _IdentifiedObject).metadata
        return Metadata(identity.name, identity.uid, identity.namespace)


def to_epoch_seconds(time: datetime | None) -> float:
    return time.timestamp() if time and time.tzinfo else 0.0
