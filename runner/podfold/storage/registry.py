"""Maps each URL to its store."""

import copy
import os
import threading
from pathlib import Path
from typing import Self

from podfold.common.limits import GIB
from podfold.common.quantity import parse_size
from podfold.schema.pod_template import INPUT_PREFIX, OUTPUT_PREFIX, SHARED_PREFIX
from podfold.schema.spec import JobSpec
from podfold.storage import urls
from podfold.storage.local import LocalStore
from podfold.storage.range_cache import RangeCache, RemoteStore
from podfold.storage.s3.settings import S3Settings, resolve_s3_settings
from podfold.storage.store import Store

# Cached input shares the scratch volume with map output, so it may use only a part of that volume.
_DEFAULT_CACHE_BYTES = 4 * GIB
_CACHE_FRACTION_OF_SCRATCH = 0.25

_LOCAL_STORE = LocalStore()


class StoreRegistry:
    """The stores of one process, with the S3 settings of `spec`.

    Construction is cheap: a store's library is imported when a URL first requires it.
    """

    def __init__(self, spec: JobSpec | None = None) -> None:
        self._spec = spec
        self._output_url = urls.normalize_url(spec.output.path) if spec else None
        shared_layer = (SHARED_PREFIX, spec.storage if spec else None)
        self._input_settings = resolve_s3_settings(
            [(INPUT_PREFIX, spec.input.storage if spec else None), shared_layer], os.environ
        )
        self._output_settings = resolve_s3_settings(
            [(OUTPUT_PREFIX, spec.output.storage if spec else None), shared_layer], os.environ
        )
        self._cache: RangeCache | None = None
        self._lock = threading.Lock()
        self._s3_stores: dict[S3Settings, RemoteStore] = {}

    def get_store(self, url: str) -> Store:
        if urls.is_local(url):
            return _LOCAL_STORE
        store = self._get_remote_store(urls.normalize_url(url))
        return store.copy_with_cache(self._cache) if self._cache else store

    def copy_with_cache(self, directory: Path) -> Self:
        """Return a copy of this registry whose remote stores cache their reads in `directory`."""
        registry = copy.copy(self)
        worker_specs = (self._spec.mappers, self._spec.reducers) if self._spec else ()
        byte_limits = [
            int(parse_size(worker_spec.scratch) * _CACHE_FRACTION_OF_SCRATCH)
            for worker_spec in worker_specs
            if worker_spec.scratch
        ]
        registry._cache = RangeCache(directory, min(byte_limits, default=_DEFAULT_CACHE_BYTES))
        return registry

    def _get_remote_store(self, url: str) -> RemoteStore:
        if not url.startswith("s3://"):
            from podfold.storage.fsspec_store import FsspecStore

            return FsspecStore()
        from podfold.storage.s3.store import S3Store

        is_output = self._output_url is not None and urls.is_below(self._output_url, url)
        settings = self._output_settings if is_output else self._input_settings
        with self._lock:
            if settings not in self._s3_stores:
                self._s3_stores[settings] = S3Store(settings)
            return self._s3_stores[settings]
