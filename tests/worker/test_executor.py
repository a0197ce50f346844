"""The effects of user code on an executor, tested against a real worker process."""

import itertools
import os
import signal
import subprocess
import sys
import time
import weakref

import psutil
import pyarrow as pa
import pytest
from msgspec.structs import replace

from podfold import Step
from podfold.schema.tasks import TaskSuccess
from tests.polling import wait_until_async
from tests.worker.worker_harness import has_exited

_stage_numbers = itertools.count(1)


async def run_mapper(worker, mapper):
    worker.set_stage(Step(mapper), number := next(_stage_numbers))
    return await worker.run_task(worker.create_map_task(f"map-{number}"))


async def start_hanging_task(worker, *, ignores_sigterm=False):
    """Start a task that hangs, and return the PIDs of its executor and of the executor's child."""
    pid_file = worker.directory / "pids"

    def mapper(_key, _line):
        if ignores_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        child = subprocess.Popen(["sleep", "600"])
        pid_file.write_text(f"{os.getpid()} {child.pid}")
        child.wait()

    pid_file.write_text("")
    worker.set_stage(Step(mapper), number := next(_stage_numbers))
    await worker.send_heartbeat(worker.create_map_task(f"map-{number}"))
    return [int(pid) for pid in await wait_until_async(lambda: pid_file.read_text().split())]


async def test_executor_is_reused_and_inherits_no_sockets_or_input(worker):
    def mapper(_key, _line):
        print(os.getpid(), pa.cpu_count(), repr(sys.stdin.read()))

    first_fields, second_fields = [(await run_mapper(worker, mapper)).log.split() for _ in range(2)]
    assert first_fields == second_fields
    assert first_fields[1:] == ["1", "''"]
    assert len(psutil.Process(int(first_fields[0])).net_connections("all")) == 1

    os.kill(int(first_fields[0]), signal.SIGKILL)
    await wait_until_async(lambda: has_exited(int(first_fields[0])))
    await worker.send_heartbeat()
    assert isinstance((await run_mapper(worker, mapper)).result, TaskSuccess)


async def test_log_captures_all_output(worker):
    def mapper(_key, _line):
        print("print")
        os.write(2, b"descriptor\n")
        subprocess.run(["echo", "child"], check=True)
        print("unfinished", end="")

    assert (await run_mapper(worker, mapper)).log == "print\ndescriptor\nchild\nunfinished\n"


async def test_worker_diagnoses_and_survives_every_executor_crash(worker):
    def exit_with_orphan():
        if not os.fork():
            time.sleep(600)
        os._exit(4)

    crashes = {
        "status 3": lambda: os._exit(3),
        "status 4": exit_with_orphan,
        "--memory": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "SystemExit": sys.exit,
        "ZeroDivisionError": lambda: 1 / 0,
    }
    for expected_text, crash in crashes.items():
        completion = await run_mapper(
            worker, lambda _key, _line, crash=crash: print("before the crash") or crash()
        )
        assert completion.result.is_retryable
        assert expected_text in completion.result.message
        assert completion.log == "before the crash\n"
    assert isinstance((await run_mapper(worker, lambda _key, _line: None)).result, TaskSuccess)


async def test_cancelled_attempt_aborts_its_file_and_kills_its_children(worker):
    pids = await start_hanging_task(worker)
    await worker.send_heartbeats_until(lambda response: not response.running)
    await wait_until_async(lambda: all(map(has_exited, pids)))
    assert not [path for path in (worker.directory / "out").rglob("*") if path.is_file()]


async def test_attempt_that_ignores_cancellation_is_killed(worker):
    pids = await start_hanging_task(worker, ignores_sigterm=True)
    assert (await worker.send_heartbeats_until(lambda response: not response.running)).completed == ()
    assert has_exited(pids[0])


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
async def test_executors_exit_with_their_worker(worker, signal_number):
    pids = await start_hanging_task(worker)
    worker.process.send_signal(signal_number)
    await wait_until_async(lambda: all(map(has_exited, [worker.process.pid, *pids])))


async def test_worker_exits_with_its_supervisor(unstarted_worker):
    unstarted_worker.start("sh", "-c", '"$@"; exit', "sh")
    await unstarted_worker.register()
    await start_hanging_task(unstarted_worker)
    descendants = psutil.Process(unstarted_worker.process.pid).children(recursive=True)
    assert len(descendants) == 4
    unstarted_worker.process.kill()
    await wait_until_async(lambda: all(has_exited(process.pid) for process in descendants))


async def test_slow_task_reports_progress(worker):
    start_marker = worker.directory / "start-marker"

    def mapper(offset, _line):
        if offset > 100:
            start_marker.touch()
        time.sleep(0.01)

    (worker.directory / "in").write_text("line\n" * 20_000)
    worker.set_stage(Step(mapper))
    progress_counters = set()

    def has_progressed(response):
        progress_counters.update(
            progress.progress_counter for progress in response.running if start_marker.exists()
        )
        return len(progress_counters) > 5

    response = await worker.send_heartbeats_until(has_progressed, worker.create_map_task())
    assert response.completed == ()


async def test_attempt_about_to_time_out_reports_its_source_location(unstarted_worker):
    def mapper(_key, _line):
        print("calling")
        time.sleep(600)

    unstarted_worker.spec = replace(unstarted_worker.spec, task_timeout_seconds=1)
    unstarted_worker.start()
    await unstarted_worker.register()
    unstarted_worker.set_stage(Step(mapper))
    expected_location = f"{__file__}, line {mapper.__code__.co_firstlineno + 2}, in {mapper.__qualname__}"
    response = await unstarted_worker.send_heartbeats_until(
        lambda response: response.running[0].source_location == expected_location,
        unstarted_worker.create_map_task(),
    )
    assert response.running[0].log == "calling\n"


async def test_cyclic_garbage_is_freed_while_a_task_runs(worker):
    def mapper(_key, _line):
        def get_cycle():
            return get_cycle

        reference = weakref.ref(get_cycle)
        get_cycle.self_reference, get_cycle = get_cycle, None
        while reference():
            time.sleep(0.01)

    assert isinstance((await run_mapper(worker, mapper)).result, TaskSuccess)


async def test_profile_attributes_time_to_a_slow_line_without_calls(unstarted_worker):
    words = [str(number) for number in range(100_000)]

    def mapper(_key, line):
        is_known_word = line in words
        yield line, is_known_word

    (unstarted_worker.directory / "in").write_text("line\n" * 500)
    unstarted_worker.spec = replace(unstarted_worker.spec, profile=True)
    unstarted_worker.start()
    await unstarted_worker.register()
    slowest_entry = (await run_mapper(unstarted_worker, mapper)).result.profile[0]
    assert (slowest_entry.file, slowest_entry.line) == (__file__, mapper.__code__.co_firstlineno + 1)
