"""Reading, listing and deleting MapReduceJob objects."""

import difflib
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING

import msgspec

from podfold.client.manifest import parse_spec
from podfold.common.errors import RefusedError
from podfold.schema.manifests import Manifest
from podfold.schema.spec import JOB_PLURAL, JobSpec
from podfold.schema.status import JobStatus

if TYPE_CHECKING:
    from podfold.cluster.client import KubernetesClient


@dataclass(frozen=True)
class ClusterJob:
    """A typed view of a MapReduceJob `manifest` that the API server returned."""

    manifest: Manifest

    @property
    def metadata(self) -> Manifest:
        return dict(self.manifest["metadata"])

    @property
    def name(self) -> str:
        return str(self.metadata["name"])

    @property
    def uid(self) -> str:
        return str(self.metadata["uid"])

    @property
    def creation_time(self) -> datetime:
        return datetime.fromisoformat(self.metadata["creationTimestamp"])

    @property
    def output_path(self) -> str:
        return str(self.manifest["spec"]["output"]["path"])

    @cached_property
    def spec(self) -> JobSpec:
        return parse_spec(self.manifest["spec"])

    @cached_property
    def status(self) -> JobStatus:
        return msgspec.convert(self.manifest.get("status", {}), JobStatus)

    @property
    def phase(self) -> str:
        return self.status.phase or "Pending"

    @property
    def message(self) -> str:
        return self.status.message if self.status.phase else "The operator has not reconciled the job yet."

    @property
    def is_finished(self) -> bool:
        return self.phase in {"Succeeded", "Failed"}

    @property
    def is_refused(self) -> bool:
        conditions = self.status.conditions
        return any((condition.type, condition.reason) == ("Failed", "Refused") for condition in conditions)

    def compute_duration_seconds(self, now: datetime) -> float:
        """Return the time from creation to completion, or to `now` if the job is unfinished.

        The result is clamped to 0, because the API server's clock may be ahead of the local clock.
        """
        return max(((self.status.completion_time or now) - self.creation_time).total_seconds(), 0)


def list_cluster_jobs(client: KubernetesClient, *, all_namespaces: bool = False) -> list[ClusterJob]:
    """Return the jobs in the namespace of `client`, or in `all_namespaces`, newest first."""
    jobs = map(ClusterJob, client.list_objects(JOB_PLURAL, all_namespaces=all_namespaces))
    return sorted(jobs, key=lambda job: job.creation_time, reverse=True)


def get_job(client: KubernetesClient, name: str) -> ClusterJob:
    """Return the job `name`. If it does not exist, raise RefusedError with the most similar name."""
    if manifest := client.find_object(JOB_PLURAL, name):
        return ClusterJob(manifest)
    if similar_names := difflib.get_close_matches(name, [job.name for job in list_cluster_jobs(client)], n=1):
        hint = f"Did you mean {similar_names[0]}?"
    else:
        hint = f"List its jobs with {client.options.format_command('list')}."
    raise RefusedError(f"Namespace {client.namespace} has no job named {name}. {hint}")


def delete_job(client: KubernetesClient, job: ClusterJob) -> None:
    """Delete `job`. A UID precondition protects a newer job with the same name."""
    delete_options = {"propagationPolicy": "Background", "preconditions": {"uid": job.uid}}
    client.request("DELETE", JOB_PLURAL, job.name, body=delete_options)
