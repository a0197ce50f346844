"""The operator's in-memory representation of a MapReduceJob."""

from podfold.schema.spec import JobSpec
from podfold.schema.status import JobStatus
from podfold_operator.kube.objects import KubernetesObject


class Job(KubernetesObject):
    spec: JobSpec  # Merged over the operator's `jobDefaults`.
    status: JobStatus
    validation_error: str = ""  # If set, no pod may be created for this job.


def is_finished(status: JobStatus) -> bool:
    return status.phase in ("Succeeded", "Failed")
