"""An in-memory object store, and a coordinator's connection to it, which injects faults between requests."""

import itertools
from dataclasses import dataclass

import xxhash

from podfold.common.errors import RetryableError
from podfold.schema.files import FileInfo, PendingFile
from podfold.storage.store import Store, create_file_modified_error, create_upload_lost_error
from tests.simulation.event_loop import sleep

STORE_ERROR = "The store is unavailable."


@dataclass
class Upload:
    url: str
    owner: object = None
    data: bytes = b""
    is_after_cleanup: bool = False  # It began after `abort_all` had been called for its URL.


class MemoryStore(Store):
    """Like some real stores, it ignores conditional writes, and lists uploads only by their exact key."""

    def __init__(self):
        self.files = {}
        self.uploads = {}
        self._aborted_locations = set()
        self._ids = map(str, itertools.count())

    def stat(self, url):
        return self.files[url][0] if url in self.files else None

    def walk(self, directory):
        return [info for url, (info, _) in self.files.items() if url.startswith(f"{directory}/")]

    def read(self, file, start, end):
        if self.stat(file.url) != file:
            raise create_file_modified_error(file)
        return self.get(file.url)[start:end]

    def get(self, url):
        return self.files[url][1] if url in self.files else None

    def put(self, url, data, *, size=None):
        self.files[url] = FileInfo(url, size or len(data), next(self._ids)), data

    def delete(self, urls):
        for url in urls:
            self.files.pop(url, None)

    def begin_write(self, url, staging, owner=None):
        """Start an upload to `url` for `owner`, and return its ID for `finish`."""
        handle = next(self._ids)
        self.uploads[handle] = Upload(url, owner, is_after_cleanup=(url, staging) in self._aborted_locations)
        return handle

    def finish(self, handle, url, data):
        if handle in self.uploads:
            self.uploads[handle].data = data
        return PendingFile(url, handle, len(data), compute_checksum(data))

    def can_complete(self, file):
        return file.handle in self.uploads or self.stat(file.url) == _get_completed_info(file)

    def complete(self, file):
        if upload := self.uploads.pop(file.handle, None):
            self.files[file.url] = _get_completed_info(file), upload.data
        if self.stat(file.url) != _get_completed_info(file):
            raise create_upload_lost_error(file)
        return _get_completed_info(file)

    def abort(self, file):
        self.uploads.pop(file.handle, None)

    def abort_all(self, urls, staging):
        aborted_urls = set(urls)
        self._aborted_locations.update((url, staging) for url in urls)
        self.uploads = {
            handle: upload for handle, upload in self.uploads.items() if upload.url not in aborted_urls
        }


def compute_checksum(data):
    return xxhash.xxh3_64_hexdigest(data)


def _get_completed_info(file):
    return FileInfo(file.url, file.size, file.handle)


class StoreConnection:
    """The store registry and the store of `coordinator`. Requests have latency and trigger faults."""

    def __init__(self, coordinator):
        self._coordinator = coordinator
        self._cluster = coordinator.job.cluster
        self._loop = self._cluster.loop
        self._skips_latency = False

    def get_store(self, url):
        return self

    def map_parallel(self, request, items):
        """Call `request` for `items` in random order, because concurrent requests have no defined order."""
        items = list(items)
        shuffled_indexes = self._loop.rng.sample(range(len(items)), len(items))
        responses = {}
        for request_number, index in enumerate(shuffled_indexes):
            self._skips_latency = request_number % self._cluster.store_concurrency > 0
            responses[index] = request(items[index])
        return [responses[index] for index in range(len(items))]

    def delete(self, urls):
        """Delete `urls` non-atomically: a crash may occur between any two files."""
        for index, url in enumerate(urls):
            self._skips_latency = index % self._cluster.store_concurrency > 0
            self._send_request("delete", [url])

    def __getattr__(self, method):
        return lambda *arguments: self._send_request(method, *arguments)

    def _send_request(self, method, *arguments):
        coordinator, cluster = self._coordinator, self._cluster
        fault = cluster.pop_store_fault()
        if not self._skips_latency:
            sleep(self._loop.rng.uniform(*cluster.store_latency_range_seconds))
        self._skips_latency = False
        if fault:
            self._loop.log("FAULT", fault.__name__, coordinator)
            fault(coordinator)
        self._raise_injected_error("before")
        self._loop.log(coordinator, method, arguments[0])
        with cluster.checker.check_request(coordinator, method, arguments[0]):
            response = getattr(cluster.store, method)(*arguments)
        self._raise_injected_error("after")
        return response

    def _raise_injected_error(self, phase):
        if self._coordinator.store_error_phase == phase:
            self._coordinator.store_error_phase = None
            raise RetryableError(STORE_ERROR)
