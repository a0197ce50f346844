"""Heartbeats, epochs and restarts, tested against a real worker process."""

import asyncio
import os

import psutil
import pytest
from msgspec.structs import replace

from podfold import Step, Sum
from podfold.rpc import RejectedError
from podfold.schema.spec import Code
from podfold.schema.tasks import ReduceTask, TaskSuccess
from podfold.schema.worker_protocol import (
    NOT_REGISTERED,
    STALE_EPOCH,
    MapOutputLocation,
    compute_map_output_digest,
)
from podfold.storage.registry import StoreRegistry
from tests.polling import WAIT_TIMEOUT_SECONDS, wait_until_async

WORD_COUNT = Step(lambda _, line: [(word, 1) for word in line.split()], Sum())


async def test_map_output_is_reduced_after_a_process_restart(worker):
    worker.set_stage(WORD_COUNT)
    map_result = (await worker.run_task(worker.create_map_task())).result
    worker.process.kill()
    worker.process.wait()
    previous_registration = worker.registration
    worker.start()
    (output_info,) = (await worker.register()).outputs
    assert (output_info.attempt, output_info.result) == ("map", map_result)
    with pytest.raises(RejectedError, match=NOT_REGISTERED):
        await worker.send_heartbeat(incarnation=previous_registration.incarnation)

    locations = (MapOutputLocation(0, "map", map_result.checksum, worker.endpoint),)
    reduce_result = (await worker.run_task(ReduceTask("reduce", 0), locations=locations)).result
    assert reduce_result.checksum == compute_map_output_digest([(0, map_result.checksum)])
    StoreRegistry().get_store(reduce_result.file.url).complete(reduce_result.file)
    assert (worker.directory / "out/part-00000").read_text() == "a\t2\nb\t1\n"

    worker.set_stage(WORD_COUNT, number=2)
    await worker.send_heartbeat()
    assert (await worker.register()).outputs == ()
    scratch = worker.directory / "scratch"
    await wait_until_async(
        lambda: {path.name for path in scratch.rglob("*") if path.is_file()} == {"epoch", "bundle.zip"}
    )


async def test_older_coordinator_is_fenced_even_after_a_restart(worker):
    worker.set_stage(WORD_COUNT)
    await worker.run_task(
        worker.create_map_task(), locations=(MapOutputLocation(1, "other", 0, worker.endpoint),)
    )
    with pytest.raises(RejectedError, match=NOT_REGISTERED):
        await worker.send_heartbeat(epoch=2)
    assert len((await worker.register(epoch=2)).outputs) == 1
    with pytest.raises(RejectedError, match=STALE_EPOCH):
        await worker.send_heartbeat(epoch=1)
    response = await worker.send_heartbeat(sequence=0, stage=None)
    assert (response.stage_number, response.location_count, response.completed) == (None, 0, ())

    assert worker.stop() == 0
    worker.start()
    with pytest.raises(RejectedError, match=STALE_EPOCH):
        await worker.register(epoch=1)


async def test_heartbeats_may_be_duplicated_delayed_or_have_a_location_gap(worker):
    worker.set_stage(WORD_COUNT)
    completion = await worker.run_task(task := worker.create_map_task())
    assert await worker.run_task(task) == completion
    assert (await worker.send_heartbeat()).completed == ()
    delayed_response = await worker.send_heartbeat(task, sequence=0)
    assert delayed_response.running == delayed_response.completed == ()
    gap_response = await worker.send_heartbeat(ReduceTask("reduce", 0), location_offset=1)
    assert gap_response.running == gap_response.completed == ()


async def test_long_poll_returns_when_an_attempt_completes(worker):
    worker.set_stage(WORD_COUNT)
    task = worker.create_map_task()
    response = await asyncio.wait_for(worker.send_heartbeat(task, wait_seconds=10**6), WAIT_TIMEOUT_SECONDS)
    assert isinstance(response.completed[0].result, TaskSuccess)


async def test_corrupt_map_output_is_a_fetch_failure(worker):
    worker.set_stage(WORD_COUNT)
    map_result = (await worker.run_task(worker.create_map_task())).result
    (data_file,) = (worker.directory / "scratch/outputs").rglob("*.data")
    data = bytearray(data_file.read_bytes())
    data[len(data) // 2] ^= 1
    data_file.write_bytes(data)
    completion = await worker.run_task(
        ReduceTask("reduce", 0),
        locations=(MapOutputLocation(0, "map", map_result.checksum, worker.endpoint),),
    )
    assert completion.result.map_attempts == ("map",)


async def test_worker_in_the_coordinator_pod_imports_the_engine_on_first_use(unstarted_worker):
    worker = unstarted_worker
    worker.config = replace(worker.config, endpoint=replace(worker.endpoint, role="coordinator"))
    worker.start()
    await worker.register()
    (fork_server,) = psutil.Process(worker.process.pid).children()
    assert not any("/pyarrow/" in memory_map.path for memory_map in fork_server.memory_maps())
    worker.set_stage(WORD_COUNT)
    assert isinstance((await worker.run_task(worker.create_map_task())).result, TaskSuccess)
    assert fork_server.num_threads() == 1


@pytest.mark.parametrize("should_restart", [False, True])
async def test_another_run_discards_the_map_output_and_the_epoch(worker, should_restart):
    await worker.register(epoch=2)
    worker.set_stage(WORD_COUNT)
    await worker.run_task(worker.create_map_task())
    if should_restart:
        worker.stop()
        worker.start()
    previous_incarnation = worker.registration.incarnation
    registration = await worker.register(epoch=1, run_id="another run")
    assert (registration.outputs, (await worker.send_heartbeat()).completed) == ((), ())
    with pytest.raises(RejectedError, match=NOT_REGISTERED):
        await worker.send_heartbeat(incarnation=previous_incarnation)


async def test_a_bundle_that_does_not_fit_the_scratch_space_fails_each_attempt(unstarted_worker):
    code = f"mapper = None  # {os.urandom(2**16).hex()}"
    unstarted_worker.spec = replace(unstarted_worker.spec, code=Code(inline=code))
    unstarted_worker.start("prlimit", f"--fsize={2**15}")
    await unstarted_worker.register()
    unstarted_worker.set_stage(WORD_COUNT)
    completion = await unstarted_worker.run_task(unstarted_worker.create_map_task())
    assert "scratch space of worker is full" in completion.result.message
