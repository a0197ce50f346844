"""Prometheus metrics. No label contains a job name, so the cardinality is fixed."""

from collections.abc import Iterable
from typing import get_args

from prometheus_client import Counter, Gauge, Histogram

from podfold.schema.status import JobStatus, Phase

LEADER = Gauge("podfold_leader", "1 on the replica that holds the leader Lease, otherwise 0.")
JOBS = Gauge("podfold_jobs", "Number of jobs by phase. A standby replica reports 0.", ["phase"])
START_SECONDS = Histogram(
    "podfold_job_start_seconds",
    "Time from a job's start or resumption to its coordinator's first status report.",
    buckets=(1, 2, 3, 5, 10, 20, 30, 60, 120, 300, 900, 3600),
)
RECONCILE_SECONDS = Histogram(
    "podfold_reconcile_seconds", "Duration of a reconcile, including its API requests.", ["kind"]
)
RECONCILE_ERRORS = Counter("podfold_reconcile_errors", "Reconciles that failed and were requeued.", ["kind"])
POD_REPLACEMENTS = Counter("podfold_pod_replacements", "Pods lost by running jobs.", ["role", "cause"])


def update_job_counts(statuses: Iterable[JobStatus]) -> None:
    """Set the JOBS gauge from the `statuses` of all jobs. A job without a phase counts as Pending."""
    phases = [status.phase or "Pending" for status in statuses]
    for phase in get_args(Phase.__value__):
        JOBS.labels(phase).set(phases.count(phase))
