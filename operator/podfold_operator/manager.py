"""The controller manager: the informers for pods, jobs and cron jobs, and the two controllers they feed."""

import asyncio
import logging
from functools import partial
from typing import Any, NoReturn

from podfold.common.errors import KubernetesApiError
from podfold_operator.config import Config
from podfold_operator.cron.controller import CronController
from podfold_operator.cron.plan import read_cron_job
from podfold_operator.job.controller import JobController
from podfold_operator.job.pods.status import read_pod
from podfold_operator.job.resource import read_job
from podfold_operator.kube.client import CRON_JOBS, JOBS, PODS, KubernetesClient
from podfold_operator.kube.informer import Informer
from podfold_operator.kube.objects import Metadata

logger = logging.getLogger(__name__)

RELIST_INTERVAL_SECONDS = 60

# kopf reconnects an idle watch after 70 s. A watch that lags for longer than that does not recover.
MAX_WATCH_LAG_SECONDS = 90


class ControllerManager:
    """Routes the informers' changes to the controllers' work queues. Only the leader calls `run`."""

    def __init__(self, client: KubernetesClient, config: Config, root_key: bytes) -> None:
        self.job_informer = Informer(client, JOBS, partial(read_job, config=config), self._handle_job_change)
        pod_informer = Informer(client, PODS, read_pod, self._handle_pod_change)
        cron_job_informer = Informer(client, CRON_JOBS, read_cron_job, self._handle_cron_job_change)
        self.informers: list[Informer[Any]] = [pod_informer, self.job_informer, cron_job_informer]
        self._job_controller = JobController(client, config, root_key, self.job_informer, pod_informer)
        self._cron_controller = CronController(client, cron_job_informer, self.job_informer)
        self._namespaces: list[str | None] = [*config.namespaces] or [None]

    async def run(self) -> NoReturn:
        """Sync the informer caches, then run the controllers and relist periodically."""
        # A reconcile before the caches are synced would create duplicates of pods that are not listed yet.
        await self._relist_resources()
        async with asyncio.TaskGroup() as task_group:
            task_group.create_task(self._job_controller.run())
            task_group.create_task(self._cron_controller.queue.run())
            while True:
                await asyncio.sleep(RELIST_INTERVAL_SECONDS)
                try:
                    await self._relist_resources()
                except KubernetesApiError as error:
                    logger.warning("Relist failed, retrying in %s s: %s", RELIST_INTERVAL_SECONDS, error)

    def list_stalled_watches(self) -> list[str]:
        """Return the plural name of each resource whose watch lags by more than MAX_WATCH_LAG_SECONDS."""
        return [
            informer.resource.plural
            for informer in self.informers
            if informer.get_watch_lag_seconds() > MAX_WATCH_LAG_SECONDS
        ]

    async def _relist_resources(self) -> None:
        for informer in self.informers:
            await informer.relist_objects(self._namespaces)

    def _handle_job_change(self, metadata: Metadata) -> None:
        self._job_controller.queue.enqueue(metadata.key)
        if metadata.owner_key:
            self._cron_controller.queue.enqueue(metadata.owner_key)

    def _handle_pod_change(self, metadata: Metadata) -> None:
        if metadata.owner_key:
            self._job_controller.queue.enqueue(metadata.owner_key)

    def _handle_cron_job_change(self, metadata: Metadata) -> None:
        self._cron_controller.queue.enqueue(metadata.key)
