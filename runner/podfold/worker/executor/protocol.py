"""The length-prefixed messages between a worker and its executors."""

import struct

import msgspec

from podfold.schema.message import Message
from podfold.schema.spec import JobSpec
from podfold.schema.tasks import Stage, Task, TaskResult
from podfold.worker.shuffle.fetcher import ReduceInput
from podfold.worker.shuffle.server import StoredMapOutput

LENGTH_PREFIX = struct.Struct("Q")


class TaskRequest(Message):
    spec: JobSpec
    stage: Stage
    task: Task
    attempt_directory: str  # For the attempt's temporary files. The worker deletes it afterwards.
    reduce_input: ReduceInput


class ExecutorProgress(Message, tag=True):
    fraction: float
    progress_counter: int
    source_location: str  # The current line of user code, if `progress_counter` is unchanged.


class ExecutorResult(Message, tag=True):
    result: TaskResult
    map_output: StoredMapOutput | None = None
    is_process_reusable: bool = True  # False if the job's modules cannot be restored to their initial state.


def encode_message(message: TaskRequest | ExecutorProgress | ExecutorResult) -> bytes:
    body = msgspec.msgpack.encode(message)
    return LENGTH_PREFIX.pack(len(body)) + body
