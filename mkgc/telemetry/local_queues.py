"""Metrics for each selected LocalQueue. The API server applies the selectors, so series follow the labels."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

from msgspec import Raw
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from mkgc.audit.record import Event
from mkgc.cache.scope import build_scope
from mkgc.cache.store import NamespacedName
from mkgc.controllers.recorder import Observer
from mkgc.kube.client import Client
from mkgc.kube.discovery import discover
from mkgc.kube.informer import InformerSet, InformerSpec, MappingHandler, NotInstalledError
from mkgc.kube.listing import Query
from mkgc.kube.meta import decode_metadata
from mkgc.kube.resource import NAMESPACES
from mkgc.kube.sync_status import InformerKey, SyncStatus
from mkgc.kueue.names import LOCAL_QUEUE
from mkgc.model import GARBAGE, Finding
from mkgc.policy.evaluator import Evaluator
from mkgc.settings import Settings

_NAMESPACES = InformerKey(*NAMESPACES.group_kind)


class LocalQueueMetrics(InformerSet, Collector, Observer):
    """It has its own connection to the manager, so that a missing permission here stops no deletion."""

    def __init__(self, settings: Settings, evaluator: Evaluator) -> None:
        super().__init__("manager", SyncStatus(), lambda: None)
        self._settings = settings
        self._evaluator = evaluator
        self._listed: dict[InformerKey, dict[NamespacedName, NamespacedName]] = {}
        self._deletions: dict[NamespacedName, Counter[str]] = {}

    async def discover_informers(self, client: Client) -> dict[InformerKey, InformerSpec]:
        settings = self._settings
        resource = (await discover(client, [LOCAL_QUEUE])).get(LOCAL_QUEUE)
        if resource is None:
            raise NotInstalledError("the manager serves no LocalQueue")
        queries = {
            InformerKey(*LOCAL_QUEUE, namespace): Query(
                resource, namespace, settings.local_queue_selector, metadata_only=True
            )
            for namespace in build_scope(settings).namespaces
        }
        if selector := settings.local_queue_namespace_selector:
            queries[_NAMESPACES] = Query(NAMESPACES, labels=selector, metadata_only=True)
        return {
            key: InformerSpec(
                query, MappingHandler(_decode_name, lambda name: name, partial(self._set_listed, key))
            )
            for key, query in queries.items()
        }

    def observe_mirror(self, event: Event, finding: Finding, detail: str) -> None:
        if event is Event.DELETED and self._is_selected(queue := _get_queue(finding)):
            self._deletions.setdefault(queue, Counter())[finding.verdict.reason] += 1

    def collect(self) -> Iterator[Metric]:
        counts = Counter(map(_get_queue, self._evaluator.iterate_garbage()))
        labels = ["namespace", "local_queue"]
        garbage = GaugeMetricFamily(
            "mkgc_local_queue_garbage", "Mirrors whose action is not keep.", labels=labels
        )
        deletions = CounterMetricFamily(
            "mkgc_local_queue_deletions", "Mirrors deleted and gone.", labels=[*labels, "reason"]
        )
        for queue in (name for names in self._listed.values() for name in names if self._is_selected(name)):
            garbage.add_metric(queue, counts[queue])
            for reason in GARBAGE:
                deletions.add_metric([*queue, reason], self._deletions.get(queue, Counter())[reason])
        yield garbage
        yield deletions

    def _set_listed(self, key: InformerKey, names: dict[NamespacedName, NamespacedName]) -> None:
        self._listed[key] = names
        self._deletions = {
            queue: counts for queue, counts in self._deletions.items() if self._is_selected(queue)
        }

    def _is_selected(self, queue: NamespacedName) -> bool:
        settings, namespace = self._settings, queue[0]
        if settings.local_queue_namespace_selector and ("", namespace) not in self._listed.get(
            _NAMESPACES, ()
        ):
            return False
        return queue in self._listed.get(
            InformerKey(*LOCAL_QUEUE, namespace if settings.namespace else None), ()
        )


def _decode_name(raw: Raw) -> NamespacedName:
    metadata = decode_metadata(raw)
    return metadata.namespace, metadata.name


def _get_queue(finding: Finding) -> NamespacedName:
    return finding.mirror.namespace, finding.local_queue
