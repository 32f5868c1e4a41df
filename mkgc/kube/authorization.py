"""Asks the API server who the client is and what it may do. Neither request changes the cluster."""

from functools import partial

from msgspec import Struct

from mkgc.kube.client import ACCESS_REVIEWS, SELF_SUBJECT_REVIEWS, Client
from mkgc.kube.resource import Resource
from mkgc.kube.response import decode
from mkgc.kube.throttling import retry_if_throttled


class _AccessStatus(Struct):
    allowed: bool


class _UserInfo(Struct):
    username: str


class _SubjectStatus(Struct, rename="camel"):
    user_info: _UserInfo


class _Review[T](Struct):
    status: T


async def is_allowed(client: Client, verb: str, resource: Resource, namespace: str | None) -> bool:
    """Whether the client may use `verb` on `resource` in `namespace`, or in all namespaces if it is None."""
    attributes = {"verb": verb, "group": resource.group, "resource": resource.plural, "namespace": namespace}
    review = {"spec": {"resourceAttributes": attributes}}
    body = await retry_if_throttled(partial(client.write, "POST", ACCESS_REVIEWS, review))
    return decode(body, _Review[_AccessStatus]).status.allowed


async def get_username(client: Client) -> str:
    """The user that the API server authenticates the client as, after impersonation."""
    body = await retry_if_throttled(partial(client.write, "POST", SELF_SUBJECT_REVIEWS, {}))
    return decode(body, _Review[_SubjectStatus]).status.user_info.username
