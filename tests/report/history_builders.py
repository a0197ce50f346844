"""Builders of synthetic run histories."""

import random

import msgspec

from podfold.schema.counters import REDUCE_KEYS, SHUFFLE_RECORDS
from podfold.schema.history import HISTORY_FILE, AttemptRecord, History, StepRecord, get_task_log_path
from podfold.schema.tasks import HotKey, ProfileEntry

START_TIME = 1_800_000_000.0


def build_attempt(kind="map", index=0, start_offset=0, seconds=1, *, number=1, **fields):
    """Build an attempt that starts `start_offset` seconds into the run. With `seconds=None` it has no end."""
    defaults = {"attempt": f"step1-{kind}-{index:05}-{number}", "worker": "worker-1", "state": "done"}
    start_time = START_TIME + start_offset
    times = {"started": start_time, "ended": None if seconds is None else start_time + seconds}
    return AttemptRecord(kind=kind, index=index, **defaults | times | fields)


def build_step(*attempts, shuffled_records=0, key_count=0, **fields):
    counters = {SHUFFLE_RECORDS: shuffled_records, REDUCE_KEYS: key_count}
    return StepRecord(attempts=attempts, counters=counters, **{"number": 1, "combines": False} | fields)


def build_history(*steps, **fields):
    defaults = {"run": "r1", "job_name": "job", "state": "succeeded", "counters": {}}
    paths = {"inputs": ("/in",), "output": "/out"}
    return History(started=START_TIME, steps=steps, **defaults | paths | fields)


def build_saturated_step(task_count, worker_count, slots_per_worker=4, seed=0):
    """Build a step with five maps per reduce, no idle slots, and a few failed and speculative attempts."""
    rng = random.Random(seed)
    idle_times = dict.fromkeys(range(worker_count * slots_per_worker), 0.0)
    map_count = task_count * 5 // 6
    attempts = []
    for kind, count in (("map", map_count), ("reduce", task_count - map_count)):
        idle_times = dict.fromkeys(idle_times, max(idle_times.values()))
        for index in range(count):
            for number, state in enumerate(["failed", "done"] if rng.random() < 0.003 else ["done"]):
                slot = min(idle_times, key=idle_times.get)
                seconds = rng.randrange(32, 96) / 8
                fields = {
                    "state": state,
                    "is_speculative": rng.random() < 0.003,
                    "input_bytes": int(seconds * 1e7),
                    "worker": f"job-1a2b3c4d-mapper-{slot // slots_per_worker}",
                }
                attempts.append(
                    build_attempt(kind, index, idle_times[slot], seconds, number=number, **fields)
                )
                idle_times[slot] += seconds
    return build_step(*attempts)


def write_history(history, output_directory, logs=None):
    """Write `history` and `logs` (text by attempt name) as a coordinator does. Return the directory."""
    (output_directory / HISTORY_FILE).parent.mkdir(parents=True)
    (output_directory / HISTORY_FILE).write_bytes(msgspec.json.encode(history))
    for name, text in (logs or {}).items():
        (output_directory / get_task_log_path(name)).write_text(text)
    return str(output_directory)


def write_history_with_text(text, output_directory):
    """Write a history that has `text` in every user-controlled field. Return the directory's path."""
    failed_attempt = build_attempt(state="failed", message=text, worker=text, has_log=True)
    step = build_step(
        failed_attempt,
        build_attempt("reduce", start_offset=1, attempt=text, worker=text),
        shuffled_records=2000,
        hottest_keys=(HotKey(text, 1900),),
        profile=(ProfileEntry(text, text, 1, 5.0),),
    )
    fields = dict.fromkeys(["run", "job_name", "message", "output"], text)
    history = build_history(
        step, state="failed", inputs=(text,), bad_records=(text,), counters={text: 1}, **fields
    )
    return write_history(history, output_directory, {failed_attempt.attempt: text, "coordinator": text})
