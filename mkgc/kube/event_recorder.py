"""Writes Kubernetes Events, best effort and debounced, so that they do not compete with deletions."""

import hashlib
import socket
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping
from typing import Any, Literal

import structlog

from mkgc.errors import MkgcError
from mkgc.kube.client import METADATA, Client
from mkgc.kube.errors import has_status
from mkgc.kube.meta import format_micro_time
from mkgc.kube.resource import EVENTS
from mkgc.runtime.once import OnceSet
from mkgc.runtime.tasks import Notifier
from mkgc.text import truncate

log = structlog.get_logger()

QUEUE_LIMIT = 20_000
NAME_CACHE_SIZE = 4096
NOTE_LIMIT = 1024
DEBOUNCE_SECONDS = 0.5
MAXIMUM_DELAY = 30.0


class EventRecorder:
    def __init__(self, get_client: Callable[[], Client | None]) -> None:
        self._get_client = get_client
        self._hostname = socket.gethostname()
        self._queue: deque[tuple[float, dict[str, Any]]] = deque(maxlen=QUEUE_LIMIT)
        self._recent_names: OrderedDict[str, None] = OrderedDict()
        self._warnings = OnceSet[None](limit=1)
        self._changed = Notifier()
        self._send_at = 0.0
        self._is_sending = self._is_flushing = False

    def add(
        self,
        event_type: Literal["Normal", "Warning"],
        reason: str,
        regarding: Mapping[str, str],
        note: str,
        occurrence: str,
    ) -> None:
        """Events with equal `reason`, object and `occurrence` get one name, so the server stores one."""
        suffix = hashlib.sha256(f"{regarding['uid']} {reason} {occurrence}".encode()).hexdigest()[:16]
        name = f"{regarding['name'][:230].rstrip('-.')}.{suffix}"
        self.postpone()
        if name in self._recent_names:
            return
        self._recent_names[name] = None
        if len(self._recent_names) > NAME_CACHE_SIZE:
            self._recent_names.popitem(last=False)
        event = {
            "metadata": {"name": name, "namespace": regarding["namespace"] or "default"},
            "eventTime": format_micro_time(),
            "type": event_type,
            "reason": reason,
            "action": "Collect",
            "regarding": regarding,
            "note": truncate(note, NOTE_LIMIT),
            "reportingController": "mkgc",
            "reportingInstance": self._hostname,
        }
        self._queue.append((time.monotonic() + MAXIMUM_DELAY, event))
        if len(self._queue) == 1:
            self._changed.notify_all()

    def postpone(self) -> None:
        self._send_at = time.monotonic() + DEBOUNCE_SECONDS

    async def flush(self, timeout: float) -> None:
        self._is_flushing = True
        self._changed.notify_all()
        await self._changed.wait_until(lambda: not (self._queue or self._is_sending), timeout)

    async def run(self) -> None:
        while True:
            await self._changed.wait_until(lambda: self._queue)
            delay = 0 if self._is_flushing else min(self._send_at, self._queue[0][0]) - time.monotonic()
            client = self._get_client()
            if client is None or delay > 0:
                await self._changed.wait(delay if client else DEBOUNCE_SECONDS)
                continue
            self._is_sending = True
            await self._send(client, self._queue.popleft()[1])
            self._is_sending = False
            self._changed.notify_all()

    async def _send(self, client: Client, event: dict[str, Any]) -> None:
        try:
            await client.write("POST", EVENTS.path(event["metadata"]["namespace"]), event, accept=METADATA)
            self._warnings.clear(None)
        except MkgcError as error:
            if not has_status(error, 409) and self._warnings.add(None, str(error)):
                log.warning("cannot write an Event", error=str(error))
