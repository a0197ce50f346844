"""Watching a MapReduceJob for status changes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from podfold.cluster.client import ApiUnreachableError, KubernetesClient
from podfold.cluster.jobs import ClusterJob
from podfold.common.errors import JobError
from podfold.common.formatting import print_message
from podfold.schema.spec import JOB_PLURAL

# Each new watch request returns the current object, so the display is refreshed even without changes.
WATCH_TIMEOUT_SECONDS = 3

# Long enough for an API server to restart, or for the client to reconnect to its network.
OUTAGE_TIMEOUT_SECONDS = 120


@contextmanager
def detach_on_interrupt(client: KubernetesClient, job: ClusterJob) -> Iterator[None]:
    """On KeyboardInterrupt, print that `job` is still running and how to reattach, and re-raise."""
    try:
        yield
    except KeyboardInterrupt:
        print_message(
            f"\nDetached; the job is still running. Reattach with "
            f"{client.options.format_command('wait', job.name)}, or stop it with "
            f"{client.options.format_command('delete', job.name)}."
        )
        raise


def watch_job(client: KubernetesClient, job: ClusterJob) -> Iterator[ClusterJob]:
    """Yield `job` immediately, after every change, and at least every WATCH_TIMEOUT_SECONDS.

    The iterator is infinite. It raises JobError if the job is deleted.
    """
    yield job
    last_response_time = time.monotonic()
    while True:
        try:
            for updated_job in _run_watch_request(client, job):
                last_response_time = time.monotonic()
                yield updated_job
        except ApiUnreachableError:
            if time.monotonic() - last_response_time > OUTAGE_TIMEOUT_SECONDS:
                raise
            time.sleep(WATCH_TIMEOUT_SECONDS)


def _run_watch_request(client: KubernetesClient, job: ClusterJob) -> Iterator[ClusterJob]:
    """Yield the versions of `job` from one watch. Without a resourceVersion, the first is the current one."""
    for line in client.stream_lines(
        JOB_PLURAL,
        watch=True,
        fieldSelector=f"metadata.name={job.name}",
        timeoutSeconds=WATCH_TIMEOUT_SECONDS,
    ):
        event = msgspec.json.decode(line)
        if event["type"] == "ERROR":
            raise ApiUnreachableError(f"The watch of job {job.name} failed: {event['object'].get('message')}")
        updated_job = ClusterJob(event["object"])
        if event["type"] == "DELETED" or updated_job.uid != job.uid:
            break
        yield updated_job
    manifest = client.find_object(JOB_PLURAL, job.name)
    if manifest is None or ClusterJob(manifest).uid != job.uid:
        raise JobError(f"Job {job.name} was deleted before it finished.")
