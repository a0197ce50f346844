"""The configuration with which a supervisor, a coordinator or a worker starts."""

from podfold.schema.message import Message
from podfold.schema.spec import JobSpec
from podfold.schema.worker_protocol import Endpoint


class CoordinatorConfig(Message):
    endpoint: Endpoint
    key: bytes | None  # The pre-shared key. None for a Unix socket, which is in a private directory.
    scratch_directory: str
    workspace_directory: str  # Shared by the processes on one disk, so requirements are installed once.
    job_name: str
    spec: JobSpec
    expected_slots: int  # Determines the split size and the partition count before any worker has started.
    # None: resume the same job's unfinished run in the output directory, or else start a new run.
    run_id: str | None = None
    epoch: int | None = None
    code_directory: str | None = None  # Where `spec.code.configMap` is mounted.
    reducers_can_map: bool = True  # If not, no mapper is fused into a reduce task.


class WorkerConfig(Message):
    endpoint: Endpoint
    key: bytes | None
    scratch_directory: str  # Exclusive to this worker.
    workspace_directory: str
    slot_count: int
    memory_bytes_per_slot: int
    is_on_cluster: bool  # Compress map output for the network, and echo task logs for `kubectl logs`.


class LocalRunConfig(Message):
    job_name: str
    spec: JobSpec
    worker_count: int
    memory_bytes_per_slot: int
    scratch_directory: str
    socket_directory: str
    code_directory: str | None
