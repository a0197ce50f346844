"""Reading the logs of a cluster job from its pods and from its output directory."""

import queue
import re
import threading
import time
from collections.abc import Iterator
from http import HTTPStatus

from podfold.client.history_reader import COORDINATOR_SOURCE, LogLine, is_task_match, split_log_lines
from podfold.cluster.client import ApiUnreachableError, KubernetesClient
from podfold.cluster.jobs import ClusterJob, get_job
from podfold.cluster.output_access import open_job_history
from podfold.common.errors import JobError, KubernetesApiError, RefusedError
from podfold.common.formatting import print_message
from podfold.schema.manifests import Manifest
from podfold.schema.pod_contract import CONTAINER_NAME, JOB_UID_LABEL, ROLE_LABEL

# The maximum delay before a new pod or the job's completion is detected.
POLL_INTERVAL_SECONDS = 1

# At this limit, a slow consumer applies backpressure to the streams, which bounds memory use.
MAX_QUEUED_LINES = 10_000

# After the job finishes, its pods exit immediately, but a stream from an unreachable node stays open.
DRAIN_TIMEOUT_SECONDS = 5

_ATTEMPT_LINE_PATTERN = re.compile(r"\[(step\d+-[\w-]+)\] (.*)", re.DOTALL)


def read_job_logs(
    client: KubernetesClient, job_name: str, task_filter: str | None, *, follow: bool
) -> Iterator[LogLine]:
    """Yield the log lines of the job `job_name` whose source matches `task_filter`.

    Pod logs come first; with `follow`, they are streamed until the job finishes. The stored logs of the
    remaining sources come next.
    """
    job = get_job(client, job_name)
    seen_sources: set[str] = set()
    if not job.is_finished:
        for line in (_follow_pod_logs if follow else _read_pod_logs)(client, job):
            if is_task_match(line.source, task_filter):
                seen_sources.add(line.source)
                yield line
        job = get_job(client, job_name)
    # Idle pods are deleted early, so even a running job has logs that exist only in its output directory.
    try:
        yield from open_job_history(client, job).read_log_lines(
            lambda source: is_task_match(source, task_filter) and source not in seen_sources
        )
    except RefusedError as error:
        if job.phase == "Succeeded" and not seen_sources:
            raise
        if job.status.progress and job.phase not in {"Pending", "Running"}:
            print_message(str(error))
    if task_filter is None and job.phase != "Succeeded":
        yield from split_log_lines(job.phase.lower(), job.message)


def _read_pod_logs(client: KubernetesClient, job: ClusterJob) -> Iterator[LogLine]:
    """Yield the current log of each pod of `job`, preceded by that of its previous container, if any."""
    for pod in _list_pods(client, job):
        if _get_container_status(pod).get("restartCount"):
            yield from _stream_pod_log(client, pod, previous=True)
        yield from _stream_pod_log(client, pod)


def _follow_pod_logs(client: KubernetesClient, job: ClusterJob) -> Iterator[LogLine]:
    """Yield the lines of all pods of `job` as they arrive, until the job finishes."""
    multiplexer = _StreamMultiplexer()
    while not get_job(client, job.name).is_finished:
        for pod in _list_pods(client, job):
            # A stream ends when its container exits, so each restart needs a new stream.
            if container_id := _get_container_status(pod).get("containerID"):
                multiplexer.add_stream(container_id, _stream_pod_log(client, pod, follow=True))
        deadline = time.monotonic() + POLL_INTERVAL_SECONDS
        while (remaining_seconds := deadline - time.monotonic()) > 0:
            if line := multiplexer.poll_line(remaining_seconds):
                yield line
    last_line_time = time.monotonic()
    while multiplexer.has_open_streams and time.monotonic() - last_line_time < DRAIN_TIMEOUT_SECONDS:
        if line := multiplexer.poll_line(POLL_INTERVAL_SECONDS):
            yield line
            last_line_time = time.monotonic()


class _StreamMultiplexer:
    """Merges blocking iterators, with one reader thread per iterator."""

    def __init__(self) -> None:
        # None marks the end of a stream.
        self._queue: queue.Queue[LogLine | JobError | None] = queue.Queue(MAX_QUEUED_LINES)
        self._stream_ids: set[str] = set()
        self._closed_count = 0

    @property
    def has_open_streams(self) -> bool:
        return self._closed_count < len(self._stream_ids)

    def add_stream(self, stream_id: str, lines: Iterator[LogLine]) -> None:
        """Start reading `lines`, unless `stream_id` was already added."""
        if stream_id not in self._stream_ids:
            self._stream_ids.add(stream_id)
            threading.Thread(target=self._read_stream, args=[lines], daemon=True).start()

    def poll_line(self, timeout_seconds: float) -> LogLine | None:
        """Return the next line, or None if a stream ends or `timeout_seconds` elapse first."""
        try:
            item = self._queue.get(timeout=timeout_seconds)
        except queue.Empty:
            return None
        if isinstance(item, JobError):
            raise item
        self._closed_count += item is None
        return item

    def _read_stream(self, lines: Iterator[LogLine]) -> None:
        try:
            for line in lines:
                self._queue.put(line)
        except JobError as error:
            self._queue.put(error)
        self._queue.put(None)


def _list_pods(client: KubernetesClient, job: ClusterJob) -> list[Manifest]:
    return client.list_objects("pods", labelSelector=f"{JOB_UID_LABEL}={job.uid}")


def _get_container_status(pod: Manifest) -> Manifest:
    statuses = pod.get("status", {}).get("containerStatuses", ())
    return next((status for status in statuses if status["name"] == CONTAINER_NAME), {})


def _stream_pod_log(client: KubernetesClient, pod: Manifest, **query: bool) -> Iterator[LogLine]:
    """Yield the log of `pod`. A line that starts with an attempt name gets that attempt as its source."""
    pod_name = pod["metadata"]["name"]
    is_coordinator = pod["metadata"]["labels"].get(ROLE_LABEL) == "coordinator"
    default_source = COORDINATOR_SOURCE if is_coordinator else pod_name
    try:
        for text in client.stream_lines("pods", pod_name, "log", container=CONTAINER_NAME, **query):
            match = _ATTEMPT_LINE_PATTERN.match(text)
            yield LogLine(*match.groups()) if match else LogLine(default_source, text)
    except ApiUnreachableError as error:
        yield LogLine(pod_name, f"(The rest of this pod's log is unavailable. {error})")
    except KubernetesApiError as error:
        # 400: the container has not started yet. 404: the pod was deleted.
        if error.status_code not in {HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND}:
            raise
