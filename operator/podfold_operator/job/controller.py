"""The MapReduceJob controller: collects a job's observed state, and applies its reconcile plan."""

import asyncio
from dataclasses import dataclass, field
from datetime import UTC, datetime

from msgspec.structs import replace

from podfold.common.errors import KubernetesApiError
from podfold.schema.spec import JOB_KIND
from podfold.schema.worker_protocol import Role
from podfold_operator import metrics
from podfold_operator.config import Config
from podfold_operator.job.coordinator_client import CoordinatorClient
from podfold_operator.job.keys import derive_job_key
from podfold_operator.job.model import Job
from podfold_operator.job.pods.manifests import build_pod_manifest, build_secret_manifest
from podfold_operator.job.pods.status import Pod
from podfold_operator.job.reconcile.pending_reasons import is_waiting_for_sandbox
from podfold_operator.job.reconcile.plan import plan_reconcile
from podfold_operator.job.reconcile.rate_limits import get_remaining_backoff_seconds, is_status_update_due
from podfold_operator.job.reconcile.state import (
    CreateError,
    ObservedState,
    PodCreation,
    ReconcilePlan,
    SyncTarget,
)
from podfold_operator.kube.client import SECRETS, KubernetesClient, is_request_rejected
from podfold_operator.kube.events import fetch_unresolved_warning, post_event
from podfold_operator.kube.informer import Informer
from podfold_operator.kube.objects import ObjectKey
from podfold_operator.kube.work_queue import WorkQueue

# Volumes usually mount within this time. After it, the kubelet's Events are polled at this interval.
WARNING_POLL_INTERVAL_SECONDS = 4


@dataclass
class JobCache:
    """The in-memory state of an unfinished job. Losing it in an operator restart only causes a delay."""

    coordinator_client: CoordinatorClient | None = None
    create_errors: dict[Role, CreateError] = field(default_factory=dict)
    kubelet_warnings: dict[str, str] = field(default_factory=dict)  # By pod UID.
    warning_poll_time: datetime | None = None
    status_update_time: datetime | None = None
    has_secret: bool = False
    # The role of each live pod that the previous plan did not delete, by pod UID.
    retained_pod_roles: dict[str, Role] = field(default_factory=dict)


class JobController:
    def __init__(
        self,
        client: KubernetesClient,
        config: Config,
        root_key: bytes,
        job_informer: Informer[Job],
        pod_informer: Informer[Pod],
    ) -> None:
        self.queue = WorkQueue(JOB_KIND, self._reconcile_job)
        self._client = client
        self._config = config
        self._root_key = root_key
        self._job_informer = job_informer
        self._pod_informer = pod_informer
        self._job_caches: dict[ObjectKey, JobCache] = {}
        self._sync_tasks = asyncio.TaskGroup()

    async def run(self) -> None:
        async with self._sync_tasks:
            await self.queue.run()

    async def _reconcile_job(self, key: ObjectKey) -> float | None:
        """Reconcile the job `key`, and return the seconds after which to requeue it, if any."""
        job = self._job_informer.objects.get(key)
        if job is None or job.metadata.deletion_timestamp:
            if coordinator_client := self._job_caches.pop(key, JobCache()).coordinator_client:
                coordinator_client.notify_job_deleted()
            return None

        cache = self._job_caches.setdefault(key, JobCache())
        state = ObservedState(
            job,
            datetime.now(UTC),
            self._config.image,
            self._pod_informer.list_by_owner(key),
            cache.coordinator_client.connection if cache.coordinator_client else None,
            dict(cache.create_errors),
            cache.kubelet_warnings,
        )
        plan = plan_reconcile(state)
        # The status is written first: a coordinator's epoch must be persisted before its pod exists.
        await self._update_status(state, plan, cache)
        try:
            self._update_coordinator_client(job, plan.sync_target, cache)
            await self._apply_deletions(state, plan, cache)
            await self._apply_creations(state, plan, cache)
        finally:
            for event in plan.events:
                await post_event(self._client, JOB_KIND, job.metadata, event)
        if plan.status.phase in ("Pending", "Running"):
            await self._poll_kubelet_warnings(state, cache)
        else:
            del self._job_caches[key]
        return plan.requeue_after_seconds

    async def _update_status(self, state: ObservedState, plan: ReconcilePlan, cache: JobCache) -> None:
        job = state.job
        if is_status_update_due(state, plan.status, cache.status_update_time):
            await self._job_informer.update_status(JOB_KIND, job.metadata, plan.status)
            cache.status_update_time = state.now
            if job.status.phase == "Pending" and state.report and job.status.start_time:
                metrics.START_SECONDS.observe(state.get_seconds_since(job.status.start_time))

    def _update_coordinator_client(self, job: Job, target: SyncTarget | None, cache: JobCache) -> None:
        """Pass `target` to the client in `cache`, or replace that client if the coordinator has changed."""
        if cache.coordinator_client and target and cache.coordinator_client.endpoint == target.coordinator:
            cache.coordinator_client.update_request(target.request)
            return
        if cache.coordinator_client:
            cache.coordinator_client.close()
            cache.coordinator_client = None
        if target:
            cache.coordinator_client = CoordinatorClient(
                target,
                derive_job_key(self._root_key, job.metadata.uid),
                lambda: self.queue.enqueue(job.metadata.key),
            )
            self._sync_tasks.create_task(cache.coordinator_client.run())

    async def _apply_deletions(self, state: ObservedState, plan: ReconcilePlan, cache: JobCache) -> None:
        """Count the pods lost since the previous reconcile, then delete the pods or the job in `plan`."""
        causes = {pod.uid: cause for pod, cause in plan.deletions}
        retained_pod_roles = {pod.uid: pod.role for pod in state.live_pods if pod.uid not in causes}
        for uid, role in cache.retained_pod_roles.items():
            if uid not in retained_pod_roles and (cause := causes.get(uid, "deleted")) != "unneeded":
                metrics.POD_REPLACEMENTS.labels(role, cause).inc()
        cache.retained_pod_roles = retained_pod_roles
        for deletion in plan.deletions:
            await self._pod_informer.delete_object(deletion.pod.metadata)
        if plan.should_delete_job:
            await self._job_informer.delete_object(state.job.metadata)

    async def _apply_creations(self, state: ObservedState, plan: ReconcilePlan, cache: JobCache) -> None:
        """Create the pods in `plan`, and record each rejection in `cache.create_errors`.

        An error is dropped when its backoff expires, and recorded again only if the retry is rejected too.
        """
        cache.create_errors = {
            role: create_error
            for role, create_error in state.create_errors.items()
            if get_remaining_backoff_seconds(state, create_error)
        }
        job = replace(state.job, status=plan.status)
        cache.has_secret |= any(pod.has_started for pod in state.pods)
        for creation in plan.creations:
            if creation.role in cache.create_errors:
                continue
            try:
                await self._create_pod(job, creation, cache)
            except KubernetesApiError as error:
                if not is_request_rejected(error):
                    raise
                previous_error = state.create_errors.get(creation.role)
                first_failure_time = previous_error.first_failure_time if previous_error else state.now
                cache.create_errors[creation.role] = CreateError(
                    creation.ordinal, error.status_code, error.message, first_failure_time, state.now
                )
                self.queue.enqueue(job.metadata.key)

    async def _create_pod(self, job: Job, creation: PodCreation, cache: JobCache) -> None:
        # The Secret is created first, because the kubelet backs off after it fails to mount one.
        if not cache.has_secret:
            secret = build_secret_manifest(job, derive_job_key(self._root_key, job.metadata.uid))
            await self._client.create_object(SECRETS, secret)
            cache.has_secret = True
        manifest = build_pod_manifest(job, creation.role, creation.ordinal, self._config)
        await self._pod_informer.create_object(manifest)

    async def _poll_kubelet_warnings(self, state: ObservedState, cache: JobCache) -> None:
        """Store in `cache` the warning of the pod that has waited longest for its sandbox.

        Only one pod is polled, because the job's other pods are probably blocked by the same cause.
        """
        poll_time = cache.warning_poll_time
        if poll_time and state.get_seconds_since(poll_time) < WARNING_POLL_INTERVAL_SECONDS:
            return
        pod = min(
            filter(is_waiting_for_sandbox, state.live_pods),
            key=lambda pod: (pod.scheduled_time, pod.name),
            default=None,
        )
        if pod and state.get_seconds_since(pod.scheduled_time) >= WARNING_POLL_INTERVAL_SECONDS:
            cache.warning_poll_time = state.now
            cache.kubelet_warnings = {pod.uid: await fetch_unresolved_warning(self._client, pod.metadata)}
