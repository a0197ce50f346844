"""A two-step word count that records events and calls hooks. A test appends its hooks to this source."""

import os
import time
import uuid
from pathlib import Path

from podfold import Step, Sum, task


def record_event(name):
    """Record the event `name` with this process's PID, for `FaultHarness.get_event_pids`."""
    directory = Path(task.params["events"], name)
    directory.mkdir(exist_ok=True)
    (directory / f"{time.time_ns()}-{uuid.uuid4().hex}-{os.getpid()}").touch()


def is_first_call(name):
    """Return True for exactly one call with `name`, across all processes."""
    try:
        Path(task.params["events"], f"{name}.once").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def wait_at_barrier(name):
    """Record the event `name`, and block until the test releases the barrier `name`."""
    record_event(name)
    while not Path(task.params["events"], f"{name}.released").exists():
        time.sleep(0.02)


def on_map(file_index): ...
def on_reduce(word): ...
def on_step_boundary(): ...


def get_multiplier():
    return 1


def split_words(offset, line):
    task.count("lines")
    if offset == 0:
        file_index = int(Path(task.input_path).stem)
        record_event(f"map-{file_index}")
        on_map(file_index)
    for word in line.split():
        yield word, get_multiplier()


def partition_by_number(word, partition_count):
    return int(word[1:]) % partition_count


def sum_counts(word, counts):
    on_reduce(word)
    task.count("words")
    yield word, sum(counts)


def steps():
    record_event("coordinator")
    yield Step(split_words, sum_counts, partitioner=partition_by_number, partitions=3)
    on_step_boundary()
    yield Step(reducer=Sum(), partitions=1)
