"""The protocol between a coordinator and its workers.

It is level-triggered: a HeartbeatRequest contains a worker's entire desired state, and a HeartbeatResponse
its entire actual state. Either message may therefore be lost, duplicated or delayed.
"""

from collections.abc import Iterable
from typing import Literal

import xxhash

from podfold.schema.message import Message
from podfold.schema.spec import JobSpec
from podfold.schema.tasks import Stage, Task, TaskResult, TaskSuccess

# The role `coordinator` is the single-slot worker in the coordinator's pod.
type Role = Literal["coordinator", "mapper", "reducer"]

# Increment this when these messages or the serialized steps change. Only equal versions are compatible.
PROTOCOL_VERSION = 2

# The same in every protocol version, so that registration can detect a version mismatch.
REGISTER_PATH = "/setup"
HEARTBEAT_PATH = "/heartbeat"

# The reasons for which a worker rejects a request.
STALE_EPOCH = "stale-epoch"  # A newer coordinator exists.
NOT_REGISTERED = "not-registered"  # The worker restarted or the coordinator is new: send a RegisterRequest.


class Endpoint(Message):
    """The identity and the address of a coordinator or a worker."""

    name: str
    uid: str
    address: str  # "HOST:PORT", or the absolute path of a Unix socket.
    role: Role


class RegisterRequest(Message):
    """A coordinator's first request to a worker, which it repeats after the worker restarts."""

    epoch: int
    spec: JobSpec
    bundle: bytes  # The job's working directory, from `build_bundle`.
    run_id: str  # Epochs, stage numbers and attempt IDs are unique only within a run.


class MapOutputInfo(Message):
    """A map output that a worker stores. A new coordinator recovers these instead of rerunning maps."""

    stage_number: int
    index: int
    attempt: str
    result: TaskSuccess


class RegisterResponse(Message, rename={"slot_count": "slots"}):
    incarnation: str  # Changes when the worker's process restarts, and with each new run.
    slot_count: int
    outputs: tuple[MapOutputInfo, ...]
    protocol_version: int = 1


class MapOutputLocation(Message):
    """An entry of a stage's location log. A later entry with the same `index` supersedes an earlier one."""

    index: int
    attempt: str
    checksum: int
    worker: Endpoint


class HeartbeatRequest(Message):
    """The desired state of a worker."""

    epoch: int
    incarnation: str
    sequence: int  # A worker does not apply a request with a lower number than the last that it applied.
    stage_number: int | None  # None: the worker has no tasks to run and no map output to retain.
    stage: Stage | None = None  # Sent until a response acknowledges it with its `stage_number`.
    # An attempt that is omitted is cancelled and removed. Its completed map output is retained.
    tasks: tuple[Task, ...] = ()
    # The stage's location log from index `location_offset`. The log is complete before a reduce task starts.
    location_offset: int = 0
    locations: tuple[MapOutputLocation, ...] = ()
    prefetch_partitions: tuple[int, ...] = ()  # Fetched while map tasks still run, without using a slot.
    wait_seconds: float = 0  # How long the worker delays its response while no attempt in `tasks` has ended.


class AttemptProgress(Message):
    attempt: str
    fraction: float
    progress_counter: int  # Changes with any progress of the attempt, however small.
    has_fetched_input: bool = False  # A reduce task with all of its input no longer depends on mappers.
    # The next two are set only shortly before a timeout, after which there is no AttemptCompletion.
    log: str = ""
    source_location: str = ""  # The current line of user code, if known: "job.py, line 7, in mapper".
    input_bytes: int = 0  # Set once a reduce task has fetched its input.


class AttemptCompletion(Message):
    attempt: str
    result: TaskResult
    log: str = ""


class HeartbeatResponse(Message):
    """The actual state of a worker."""

    stage_number: int | None
    location_count: int
    running: tuple[AttemptProgress, ...]
    completed: tuple[AttemptCompletion, ...]


def compute_map_output_digest(outputs: Iterable[tuple[int, int]]) -> int:
    """Return a hash of `outputs`, a set of (map index, checksum). Digests of disjoint sets combine by XOR."""
    digest = 0
    for index, checksum in outputs:
        digest ^= xxhash.xxh3_64_intdigest(checksum.to_bytes(8), seed=index)
    return digest
