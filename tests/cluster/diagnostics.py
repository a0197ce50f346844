"""Diagnostics of a namespace, for the report of a failed test."""

import yaml

from tests.cluster.kube import ApiError

LOG_TAIL_LINES = 25

# Every pod on the lab has events with these reasons.
_ROUTINE_EVENT_REASONS = {"Scheduled", "MissingClusterDNS", "Pulled", "Created", "Started"}


def describe_jobs(kube):
    return yaml.safe_dump({job["metadata"]["name"]: job["status"] for job in kube.list("MapReduceJob")})


def describe_events(kube):
    return "\n".join(
        f"{event['involvedObject']['name']}: {event.get('reason')}: {event.get('message')}"
        for event in kube.list("Event")
        if event.get("reason") not in _ROUTINE_EVENT_REASONS
    )


def describe_pods(kube):
    return "\n".join(_describe_pod(kube, pod) for pod in kube.list("Pod"))


def _describe_pod(kube, pod):
    name, status = pod["metadata"]["name"], pod["status"]
    states = [
        (container_status["state"], container_status["lastState"])
        for container_status in status.get("containerStatuses", [])
    ]
    container = pod["spec"]["containers"][0]["name"]
    try:
        # The timeout is short, because the test may have disconnected the pod's node.
        log = kube.read_logs(name, container=container, tailLines=LOG_TAIL_LINES, timeout="5s")
    except ApiError as error:
        log = f"(no log: {error})"
    return f"pod {name} on {pod['spec'].get('nodeName')}: {status['phase']} {states}\n{log}"
