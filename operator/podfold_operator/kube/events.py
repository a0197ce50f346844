"""Kubernetes Events: posting the operator's, and reading the kubelet's."""

import logging
from datetime import UTC, datetime

from podfold.common.errors import KubernetesApiError
from podfold.schema.manifests import Manifest
from podfold.schema.spec import API_VERSION
from podfold_operator.kube.client import EVENTS, KubernetesClient
from podfold_operator.kube.objects import (
    MAX_EVENT_MESSAGE_BYTES,
    Event,
    Metadata,
    build_log_fields,
    truncate_message,
    truncate_to_seconds,
)

logger = logging.getLogger(__name__)


async def post_event(client: KubernetesClient, kind: str, metadata: Metadata, event: Event) -> None:
    """Post `event` for the `kind` object with `metadata`. Events are best effort: a failure is only logged.

    The log line omits `event.message`, which may contain text from the job.
    """
    logger.info("%s %s", kind, event.reason, extra=build_log_fields(metadata) | {"reason": event.reason})
    now = truncate_to_seconds(datetime.now(UTC)).isoformat()
    reference = {"namespace": metadata.namespace, "name": metadata.name, "uid": metadata.uid}
    manifest = {
        "metadata": {"namespace": metadata.namespace, "generateName": "podfold-"},
        "involvedObject": {"apiVersion": API_VERSION, "kind": kind} | reference,
        "type": "Warning" if event.is_warning else "Normal",
        "reason": event.reason,
        "message": truncate_message(event.message, MAX_EVENT_MESSAGE_BYTES),
        "source": {"component": "podfold"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    try:
        await client.create_object(EVENTS, manifest)
    except KubernetesApiError as error:
        logger.warning("Cannot post the Event %s: %s", event.reason, error, extra=build_log_fields(metadata))


async def fetch_unresolved_warning(client: KubernetesClient, metadata: Metadata) -> str:
    """Return the message of the last failure Event of `metadata`, or "" if a Normal Event followed it."""
    pages = client.list_pages(EVENTS, metadata.namespace, fieldSelector=f"involvedObject.uid={metadata.uid}")
    events = [event async for page in pages for event in page["items"]]
    events = [event for event in events if event.get("type") == "Normal" or _is_failure(event)]
    last_event: Manifest = max(
        events, key=lambda event: int(event["metadata"]["resourceVersion"]), default={}
    )
    return str(last_event.get("message", "")) if _is_failure(last_event) else ""


def _is_failure(event: Manifest) -> bool:
    # Many kubelet warnings do not block a pod, and FailedScheduling only means a wait for capacity.
    reason = str(event.get("reason"))
    return reason.startswith(("Failed", "NetworkNotReady")) and reason != "FailedScheduling"
