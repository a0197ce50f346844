"""The shuffle between real servers, with synthetic map outputs."""

import asyncio
import itertools
import random
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
from aiohttp import web

from podfold.rpc import RpcClient, read_message, run_rpc_server
from podfold.schema.tasks import TaskSuccess
from podfold.schema.worker_protocol import (
    Endpoint,
    MapOutputInfo,
    MapOutputLocation,
    compute_map_output_digest,
)
from podfold.worker.scratch import ScratchDirectory
from podfold.worker.shuffle import client as client_module
from podfold.worker.shuffle import fetcher as fetcher_module
from podfold.worker.shuffle.server import (
    BLOCK_BYTES,
    SEGMENTS_PATH,
    MapOutputStore,
    SegmentsRequest,
    create_header_struct,
    send_segments,
    store_map_output,
)
from tests.polling import WAIT_TIMEOUT_SECONDS, wait_until_async


def read_file_range(file_range):
    return Path(file_range.path).read_bytes()[file_range.start : file_range.end]


class ShuffleServerHarness:
    """The part of a worker that stores and serves map outputs, with fault injection."""

    def __init__(self, directory, name):
        self.endpoint = Endpoint(name, f"uid-{name}", f"{directory}/{name}.socket", "mapper")
        self.scratch = ScratchDirectory(f"{directory}/{name}")
        self.scratch.reset()
        self.output_store = MapOutputStore(self.scratch)
        self.exit_stack = AsyncExitStack()
        self.request_count = 0
        self.is_unresponsive = False
        self.resets = []  # For the next requests: the seconds and bytes after which each is reset.

    async def handle_request(self, request):
        self.request_count += 1
        if self.is_unresponsive:
            await asyncio.Event().wait()
        if self.resets:
            return await self.send_partial_response(request, *self.resets.pop(0))
        return await send_segments(self.output_store, request)

    async def send_partial_response(self, request, seconds, byte_count):
        message = await read_message(request, SegmentsRequest)
        file_ranges = [
            self.output_store.locate_segment(attempt, message.partition) for attempt in message.map_attempts
        ]
        response = web.StreamResponse()
        await response.prepare(request)
        sizes = [file_range.end - file_range.start for file_range in file_ranges]
        await response.write(create_header_struct(len(sizes)).pack(*sizes))
        await response.write(b"".join(map(read_file_range, file_ranges))[:byte_count])
        await asyncio.sleep(seconds)
        request.transport.abort()
        return response

    def add_map_output(self, index, *partitions, checksum=1):
        file, attempt = self.scratch.create_temporary_path(), f"map-{index}-{self.endpoint.name}"
        file.write_bytes(b"".join(partitions))
        offsets = [0, *itertools.accumulate(map(len, partitions))]
        self.output_store.add(
            store_map_output(self.scratch, MapOutputInfo(1, index, attempt, TaskSuccess({})), file, offsets)
        )
        return MapOutputLocation(index, attempt, checksum, self.endpoint)


@pytest.fixture
async def servers(monkeypatch):
    monkeypatch.setattr(fetcher_module, "FETCH_RETRY_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(client_module, "READ_TIMEOUT_SECONDS", WAIT_TIMEOUT_SECONDS)
    async with AsyncExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        servers = [ShuffleServerHarness(directory, name) for name in ("local", "a", "b")]
        for server in servers:
            await stack.enter_async_context(server.exit_stack)
            await server.exit_stack.enter_async_context(
                run_rpc_server(server.endpoint, None, {SEGMENTS_PATH: server.handle_request})
            )
        yield servers
        await asyncio.get_running_loop().shutdown_default_executor()


@pytest.fixture
async def fetcher(servers):
    local_server = servers[0]
    async with RpcClient(None) as client:
        fetcher = fetcher_module.ShuffleFetcher(
            local_server.endpoint.uid,
            local_server.scratch,
            local_server.output_store,
            client_module.ShuffleClient(client),
        )
        yield fetcher
        fetcher.close()


def read_segments(reduce_input):
    return [Path(path).read_bytes()[start:end] for _, path, start, end in reduce_input.segments]


async def test_segments_of_every_size_arrive_in_map_order(servers, fetcher):
    rng = random.Random(0)
    sizes = [0, 1, BLOCK_BYTES, 3 * BLOCK_BYTES + 7, 0, *(rng.randrange(100_000) for _ in range(40))]
    segments = [rng.randbytes(size) for size in sizes]
    locations = [
        rng.choice(servers).add_map_output(index, b"x", segment, b"y")
        for index, segment in enumerate(segments)
    ]
    fetcher.add_locations(0, rng.sample(locations, len(locations)))
    reduce_input = await fetcher.fetch_partition(1)
    assert read_segments(reduce_input) == segments
    assert reduce_input.digest == compute_map_output_digest((index, 1) for index in range(len(segments)))
    assert [server.request_count for server in servers] == [0, 1, 1]


async def test_partition_with_only_empty_segments_is_fetched(servers, fetcher):
    fetcher.add_locations(0, [servers[1].add_map_output(0, b"", b"x")])
    assert read_segments(await fetcher.fetch_partition(0)) == [b""]


async def test_local_output_is_read_without_a_copy(servers, fetcher):
    local_server = servers[0]
    fetcher.add_locations(0, [location := local_server.add_map_output(0, b"ab", b"cd")])
    assert (await fetcher.fetch_partition(1)).segments == (
        (location.attempt, local_server.output_store.get(location.attempt).path, 2, 4),
    )


async def test_prefetched_data_outlives_its_worker(servers, fetcher):
    _, server_a, server_b = servers
    fetcher.set_prefetch_partitions([0, 1])
    fetcher.add_locations(0, [first_location := server_a.add_map_output(0, b"a0", b"a1")])
    await wait_until_async(lambda: server_a.request_count == 2)
    fetcher.add_locations(0, [first_location, server_b.add_map_output(1, b"b0", b"b1")])
    await wait_until_async(lambda: sum(len(file.segments) for file in fetcher._partition_files.values()) == 4)
    await server_a.exit_stack.aclose()
    assert read_segments(await fetcher.fetch_partition(1)) == [b"a1", b"b1"]
    assert (server_a.request_count, server_b.request_count) == (2, 2)


@pytest.mark.parametrize(("checksum", "content", "request_count"), [(1, b"old", 0), (2, b"new", 1)])
async def test_rerun_map_is_fetched_again_only_if_it_differs(
    servers, fetcher, checksum, content, request_count
):
    _, server_a, server_b = servers
    fetcher.add_locations(0, [server_a.add_map_output(0, b"old")])
    await fetcher.fetch_partition(0)
    fetcher.add_locations(1, [server_b.add_map_output(0, b"new", checksum=checksum)])
    reduce_input = await fetcher.fetch_partition(0)
    assert (read_segments(reduce_input), reduce_input.digest, server_b.request_count) == (
        [content],
        compute_map_output_digest([(0, checksum)]),
        request_count,
    )


async def test_corrupt_segment_is_fetched_again(servers, fetcher):
    fetcher.add_locations(0, [location := servers[1].add_map_output(0, b"data")])
    await asyncio.to_thread(Path((await fetcher.fetch_partition(0)).segments[0][1]).write_bytes, b"junk")
    fetcher.invalidate_segments(0, [location.attempt])
    assert read_segments(await fetcher.fetch_partition(0)) == [b"data"]


async def test_fetch_failure_lists_only_the_unavailable_outputs(servers, fetcher):
    local_server, server_a, server_b = servers
    locations = [
        server.add_map_output(index, b"data")
        for index, server in enumerate([server_a, server_a, server_b, server_b, server_b, local_server])
    ]
    await server_a.exit_stack.aclose()
    await asyncio.to_thread(Path(server_b.output_store.get("map-3-b").path).write_bytes, b"da")
    await asyncio.to_thread(Path(server_b.output_store.get("map-4-b").path).unlink)
    local_server.output_store.retain_stage(2)
    fetcher.add_locations(0, locations)
    failure = await fetcher.fetch_partition(0)
    assert failure.map_attempts == ("map-0-a", "map-1-a", "map-3-b", "map-4-b", "map-5-local")
    assert failure.message == "Could not fetch the output of map-0-a from a: cannot connect."


async def test_queued_requests_to_an_unresponsive_worker_fail_fast(servers, fetcher, monkeypatch):
    monkeypatch.setattr(client_module, "READ_TIMEOUT_SECONDS", 0.2)
    servers[1].is_unresponsive = True
    fetcher.add_locations(0, [servers[1].add_map_output(0, *[b"x"] * 20)])
    failures = await asyncio.gather(*map(fetcher.fetch_partition, range(20)))
    assert all("read timed out" in failure.message for failure in failures)
    assert servers[1].request_count <= client_module.MAX_CONCURRENT_REQUESTS_PER_WORKER


async def test_locations_after_a_gap_are_ignored(servers, fetcher):
    fetcher.add_locations(1, [servers[1].add_map_output(1, b"x")])
    assert fetcher.location_count == 0


async def test_released_partition_is_deleted_and_not_fetched_again(servers, fetcher):
    local_server, server_a, _ = servers
    fetcher.add_locations(0, [server_a.add_map_output(0, b"x")])
    await fetcher.fetch_partition(0)
    fetcher.release_partition(0)
    fetcher.set_prefetch_partitions([0])
    await wait_until_async(lambda: not any(local_server.scratch.temporary_directory.iterdir()))
    assert server_a.request_count == 1


@pytest.mark.parametrize("resets", [[(0.7, 10)], [(0.7, BLOCK_BYTES)] * 3])
async def test_the_retry_timeout_starts_at_the_failure(servers, fetcher, monkeypatch, resets):
    monkeypatch.setattr(fetcher_module, "FETCH_RETRY_TIMEOUT_SECONDS", 0.5)
    data = b"x" * (2 * BLOCK_BYTES)
    fetcher.add_locations(0, [servers[1].add_map_output(0, data)])
    servers[1].resets = list(resets)
    assert read_segments(await fetcher.fetch_partition(0)) == [data]


async def test_segments_that_arrived_before_a_reset_are_kept(servers, fetcher, monkeypatch):
    monkeypatch.setattr(fetcher_module, "FETCH_RETRY_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(fetcher_module, "MAX_INTERRUPTED_FETCHES", 2)
    segments = [bytes([index]) * BLOCK_BYTES for index in range(4)]
    fetcher.add_locations(0, [servers[1].add_map_output(index, data) for index, data in enumerate(segments)])
    servers[1].resets = [(0.2, BLOCK_BYTES)] * 100
    assert read_segments(await fetcher.fetch_partition(0)) == segments


async def test_a_transfer_that_is_always_interrupted_fails(servers, fetcher, monkeypatch):
    monkeypatch.setattr(fetcher_module, "FETCH_RETRY_TIMEOUT_SECONDS", 0.5)
    location = servers[1].add_map_output(0, b"x" * (2 * BLOCK_BYTES))
    fetcher.add_locations(0, [location])
    servers[1].resets = [(0.05, BLOCK_BYTES)] * 100
    assert (await fetcher.fetch_partition(0)).map_attempts == (location.attempt,)
