"""The contract between the operator and a job's pods: command, labels, ports, mounts and variables."""

from podfold.schema.message import Message
from podfold.schema.spec import JobSpec

COMMAND = ("python", "-m", "podfold.cli.pod")  # The pod's role is its only argument.

CONTAINER_NAME = "podfold"

# The exit status after SIGTERM. With 0, a kubelet reports an evicted pod as Succeeded, with no reason.
TERMINATED_EXIT_STATUS = 143

JOB_LABEL = "podfold.dev/job"  # The value is from `build_job_label`.
JOB_UID_LABEL = "podfold.dev/job-uid"
ROLE_LABEL = "podfold.dev/role"

# Kubernetes' limit for a label's value, and for a host name.
MAX_LABEL_CHARS = 63

# The field of a job's spec that configures each role's pods, for use in messages.
SPEC_FIELD_BY_ROLE = {"coordinator": "spec.coordinator", "mapper": "spec.mappers", "reducer": "spec.reducers"}

COORDINATOR_PORT = 7410
WORKER_PORT = 7411

SCRATCH_DIRECTORY = "/scratch"
CODE_DIRECTORY = "/etc/podfold/code"
FILES_DIRECTORY = "/etc/podfold/files"  # For side files of `podfold submit` that are not packaged with code.

# The mount path and the keys of the job's Secret.
SECRET_DIRECTORY = "/etc/podfold/job"
KEY_FILE = "key"
JOB_FILE = "job.json"

NAME_VARIABLE = "PODFOLD_POD_NAME"
UID_VARIABLE = "PODFOLD_POD_UID"
EPOCH_VARIABLE = "PODFOLD_EPOCH"
SLOTS_VARIABLE = "PODFOLD_SLOTS"
MEMORY_VARIABLE = "PODFOLD_MEMORY_BYTES"  # The total for all slots and the worker's server.


class PodJobConfig(Message, rename={"run_id": "run"}):
    """The content of JOB_FILE."""

    name: str
    run_id: str
    spec: JobSpec  # As of the start of the job. Only the operator acts on the mutable fields.
    expected_slots: int
    reducers_can_map: bool = True  # Whether reducer pods have all resources that map tasks require.


def build_job_label(name: str) -> str:
    """Return the job `name` as a label value: truncated, with a hash suffix, if it is too long."""
    if len(name) <= MAX_LABEL_CHARS:
        return name
    suffix = f"-{compute_short_hash(name)}"
    return name[: MAX_LABEL_CHARS - len(suffix)] + suffix


def compute_short_hash(text: str) -> str:
    import hashlib  # Loads OpenSSL, which the `podfold run` command does not otherwise need.

    return hashlib.sha256(text.encode()).hexdigest()[:8]
