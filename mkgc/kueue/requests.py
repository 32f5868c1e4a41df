"""The resource requests of a Workload, summed over its pods."""

from contextlib import suppress
from decimal import Decimal
from functools import lru_cache

import msgspec
from msgspec import Struct

from mkgc.model import Requests
from mkgc.units import format_quantity, parse_quantity


class _Resources(Struct, gc=False):
    requests: dict[str, str | float] = {}
    limits: dict[str, str | float] = {}


class _Container(Struct, rename="camel", gc=False):
    resources: _Resources | None = None
    restart_policy: str = ""


class _PodSpec(Struct, rename="camel", gc=False):
    containers: tuple[_Container, ...] = ()
    init_containers: tuple[_Container, ...] = ()


class _Template(Struct, gc=False):
    spec: _PodSpec | None = None


class PodSet(Struct, gc=False):
    count: int = 1
    template: _Template | None = None


def sum_requests(pod_sets: tuple[PodSet, ...]) -> Requests:
    # A fleet has few distinct pod sets, so the result is cached and shared.
    return _sum_packed_pod_sets(msgspec.msgpack.encode(pod_sets))


@lru_cache(maxsize=1024)
def _sum_packed_pod_sets(packed: bytes) -> Requests:
    total: dict[str, Decimal] = {}
    for pod_set in msgspec.msgpack.decode(packed, type=tuple[PodSet, ...]):
        if pod_set.template and pod_set.template.spec:
            for name, amount in _sum_pod_requests(pod_set.template.spec).items():
                total[name] = total.get(name, 0) + amount * pod_set.count
    return tuple((name, format_quantity(amount)) for name, amount in sorted(total.items()))


def _sum_pod_requests(spec: _PodSpec) -> dict[str, Decimal]:
    """Containers and sidecars run together. Other init containers run alone."""
    concurrent = [*spec.containers, *(c for c in spec.init_containers if c.restart_policy == "Always")]
    amounts: dict[str, Decimal] = {}
    for name, amount in (
        pair for container in concurrent for pair in _get_container_requests(container).items()
    ):
        amounts[name] = amounts.get(name, 0) + amount
    for name, amount in (
        pair for container in spec.init_containers for pair in _get_container_requests(container).items()
    ):
        amounts[name] = max(amount, amounts.get(name, amount))
    return amounts


def _get_container_requests(container: _Container) -> dict[str, Decimal]:
    """A limit is the default of a missing request, as is usual for GPUs."""
    resources = container.resources or _Resources()
    amounts = {}
    for name, quantity in {**resources.limits, **resources.requests}.items():
        # An invalid quantity must not make the Workload undecodable, which would hold its mirrors.
        with suppress(ValueError):
            amounts[name] = parse_quantity(str(quantity))
    return amounts
