"""The CronMapReduceJob controller: applies the plan that `plan_cron_reconcile` computes."""

from datetime import UTC, datetime

from podfold.common.errors import KubernetesApiError
from podfold.schema.spec import CRON_JOB_KIND
from podfold_operator.cron.plan import CronJob, build_stalled_status, plan_cron_reconcile
from podfold_operator.job.model import Job
from podfold_operator.job.reconcile.rate_limits import CREATE_BACKOFF
from podfold_operator.kube.client import KubernetesClient, is_request_rejected
from podfold_operator.kube.events import post_event
from podfold_operator.kube.informer import Informer
from podfold_operator.kube.objects import Event, ObjectKey
from podfold_operator.kube.work_queue import WorkQueue


class CronController:
    def __init__(
        self, client: KubernetesClient, cron_job_informer: Informer[CronJob], job_informer: Informer[Job]
    ) -> None:
        self.queue = WorkQueue(CRON_JOB_KIND, self._reconcile_cron_job)
        self._client = client
        self._cron_job_informer = cron_job_informer
        self._job_informer = job_informer

    async def _reconcile_cron_job(self, key: ObjectKey) -> float | None:
        """Reconcile the cron job `key`, and return the seconds after which to requeue it, if any.

        The status is written last: a crash after recording lastScheduleTime would otherwise skip that job.
        """
        cron_job = self._cron_job_informer.objects.get(key)
        if cron_job is None or cron_job.metadata.deletion_timestamp:
            return None
        now = datetime.now(UTC)
        plan = plan_cron_reconcile(cron_job, self._job_informer.list_by_owner(key), now)
        status, requeue_after_seconds = plan.status, plan.requeue_after_seconds
        events = []
        for job in plan.jobs_to_delete:
            await self._job_informer.delete_object(job.metadata)
        try:
            if plan.job_to_create and await self._job_informer.create_object(plan.job_to_create):
                events.append(Event("JobCreated", f"Created job {plan.job_to_create['metadata']['name']}."))
        except KubernetesApiError as error:
            if not is_request_rejected(error):
                raise
            message = f"The API server rejected the job: {error.message}"
            status = build_stalled_status(cron_job, status, "JobRefused", message, now)
            requeue_after_seconds = CREATE_BACKOFF.max_seconds
        if status != cron_job.status:
            await self._cron_job_informer.update_status(CRON_JOB_KIND, cron_job.metadata, status)
        if status.message not in ("", cron_job.status.message) and not cron_job.spec.suspend:
            events.append(Event("JobNotStarted", status.message, is_warning=True))
        for event in events:
            await post_event(self._client, CRON_JOB_KIND, cron_job.metadata, event)
        return requeue_after_seconds
