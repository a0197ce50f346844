"""The stable formats of `_SUCCESS` and `_logs/history.json` in an output directory."""

from typing import Literal

from podfold.schema.counters import Counters
from podfold.schema.files import LOGS_DIRECTORY
from podfold.schema.message import Message
from podfold.schema.tasks import HotKey, ProfileEntry

HISTORY_FILE = f"{LOGS_DIRECTORY}/history.json"
COORDINATOR_LOG = f"{LOGS_DIRECTORY}/coordinator.log"

type RunState = Literal["running", "succeeded", "failed", "suspended"]

# `lost`: its worker or its input became unavailable.
# `stopped`: another attempt was accepted, or the job ended.
type AttemptState = Literal["running", "done", "failed", "lost", "stopped"]


def get_task_log_path(attempt: str) -> str:
    return f"{LOGS_DIRECTORY}/{attempt}.log"


class OutputFile(Message, kw_only=True):
    name: str  # The path relative to the output directory.
    size: int
    checksum: str


class SuccessManifest(Message, kw_only=True):
    """The contents of `_SUCCESS`."""

    version: int = 1
    run: str
    files: tuple[OutputFile, ...]
    counters: Counters


class AttemptRecord(Message, kw_only=True, rename={"is_speculative": "backup"}):
    attempt: str  # "step1-map-00003-…": the prefix up to the index identifies the task.
    kind: Literal["map", "reduce"]
    index: int
    worker: str
    started: float  # Unix time.
    ended: float | None
    state: AttemptState
    is_speculative: bool = False
    message: str = ""
    has_log: bool = False
    input_records: int = 0
    input_bytes: int = 0


class StepRecord(Message, kw_only=True):
    number: int
    combines: bool  # The step has a combiner, or an aggregate that implies one.
    attempts: tuple[AttemptRecord, ...]
    counters: Counters
    hottest_keys: tuple[HotKey, ...] = ()
    profile: tuple[ProfileEntry, ...] = ()


class History(Message, kw_only=True):
    """The contents of `_logs/history.json`, which is rewritten periodically and when the job ends."""

    version: int = 1
    run: str
    job_name: str
    state: RunState
    message: str = ""
    started: float
    ended: float | None = None
    inputs: tuple[str, ...]
    output: str
    steps: tuple[StepRecord, ...]
    counters: Counters
    bad_records: tuple[str, ...] = ()
