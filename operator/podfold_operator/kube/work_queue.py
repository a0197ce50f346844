"""A deduplicating work queue with delayed requeues and per-key backoff, as client-go's workqueue."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import NoReturn

from podfold.common.backoff import Backoff
from podfold.common.errors import KubernetesApiError
from podfold_operator import metrics
from podfold_operator.kube.objects import ObjectKey

logger = logging.getLogger(__name__)

# Leaves most of the client's connection pool free, so that load cannot delay a Lease renewal.
MAX_CONCURRENT_RECONCILES = 32

RECONCILE_BACKOFF = Backoff(initial_seconds=0.25, max_seconds=30)

# These mean that the informer cache was stale. The next watch event corrects it, so they are not logged.
_STALE_CACHE_REASONS = ("Conflict", "NotFound")


class WorkQueue:
    """Calls `reconcile` for each enqueued key: serially for one key, and concurrently for different keys.

    `reconcile` returns the seconds after which to requeue its key, or None. `kind` labels logs and metrics.
    """

    def __init__(self, kind: str, reconcile: Callable[[ObjectKey], Awaitable[float | None]]) -> None:
        self._kind = kind
        self._reconcile = reconcile
        self._ready_keys: asyncio.Queue[ObjectKey] = asyncio.Queue()
        self._dirty_keys: set[ObjectKey] = set()
        self._processing_keys: set[ObjectKey] = set()
        self._requeue_timers: dict[ObjectKey, asyncio.TimerHandle] = {}
        self._failure_counts: dict[ObjectKey, int] = {}

    def enqueue(self, key: ObjectKey) -> None:
        """Schedule a reconcile of `key`. If one is in progress, the next starts after it."""
        if key not in self._dirty_keys and key not in self._processing_keys:
            self._ready_keys.put_nowait(key)
        self._dirty_keys.add(key)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as task_group:
            for _ in range(MAX_CONCURRENT_RECONCILES):
                task_group.create_task(self._run_worker())

    async def _run_worker(self) -> NoReturn:
        while True:
            key = await self._ready_keys.get()
            self._dirty_keys.remove(key)
            self._processing_keys.add(key)
            if timer := self._requeue_timers.pop(key, None):
                timer.cancel()
            requeue_after_seconds = await self._process_key(key)
            self._processing_keys.remove(key)
            if key in self._dirty_keys:
                self._ready_keys.put_nowait(key)
            elif requeue_after_seconds is not None:
                loop = asyncio.get_running_loop()
                self._requeue_timers[key] = loop.call_later(requeue_after_seconds, self.enqueue, key)
            # A reconcile without API requests never yields, and a long series of them would block the loop.
            await asyncio.sleep(0)

    async def _process_key(self, key: ObjectKey) -> float | None:
        """Reconcile `key`, and return its requeue delay in seconds. After an error, return the backoff."""
        failure_count = self._failure_counts.pop(key, 0)
        try:
            with metrics.RECONCILE_SECONDS.labels(self._kind).time():
                return await self._reconcile(key)
        except Exception as error:
            if not isinstance(error, KubernetesApiError) or error.reason not in _STALE_CACHE_REASONS:
                metrics.RECONCILE_ERRORS.labels(self._kind).inc()
                log_fields = {"kind": self._kind, "namespace": key[0], "uid": key[1]}
                is_unexpected = not isinstance(error, KubernetesApiError)
                logger.error("Reconcile failed: %s", error, extra=log_fields, exc_info=is_unexpected)
        self._failure_counts[key] = failure_count + 1
        return RECONCILE_BACKOFF.get_delay(failure_count)
