"""Resolves the job's code and input files, and compares them with those of an interrupted run."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
import xxhash

from podfold.common.errors import RefusedError
from podfold.formats.csv.dialect import validate_csv_options
from podfold.job.bundle import build_bundle, check_bundle_size
from podfold.job.dependencies import compute_file_digest, find_changed_dependency
from podfold.job.validation.steps import validate_spec
from podfold.schema.files import FileInfo
from podfold.schema.journal import Dependency, InputFingerprint, RunInputs, StagePlan
from podfold.schema.process_config import CoordinatorConfig
from podfold.storage import urls
from podfold.storage.listing import find_files
from podfold.storage.registry import StoreRegistry


class InputResolver:
    """Lists and fingerprints what the job in `config` reads."""

    def __init__(self, config: CoordinatorConfig, stores: StoreRegistry) -> None:
        self._config = config
        self._stores = stores
        self._output_url = urls.normalize_url(config.spec.output.path)
        self._initial_directory = Path.cwd()  # Loading the job's code changes the working directory.
        self._run_inputs: RunInputs | None = None

    def get_run_inputs(self) -> RunInputs:
        """Validate the spec, build the bundle and list the input. The result is cached."""
        if self._run_inputs is None:
            spec = self._config.spec
            validate_spec(spec)
            bundle = build_bundle(spec, partial(_read_bundle_file, self._stores), self._config.code_directory)
            files = self.list_files(spec.input.paths)
            validate_csv_options(spec, files)
            self._run_inputs = RunInputs(
                _compute_fingerprint((spec, bundle, _list_file_identities(files))),
                bundle,
                tuple(files),
                self._compute_status_digest(files),
            )
        return self._run_inputs

    def list_files(self, paths: Iterable[str]) -> list[FileInfo]:
        """Return the files that `paths` match. Raise RefusedError for a path in the output directory."""
        absolute_paths = list(map(self._make_absolute, paths))
        for path in absolute_paths:
            if urls.contains_url(self._output_url, path):
                raise RefusedError(
                    f"The output directory {self._output_url} contains the input {path}. "
                    "Change --output (spec.output.path)."
                )
        return find_files(self._stores, absolute_paths, exclude=self._output_url)

    def compute_input_fingerprint(self, path: str, files: Sequence[FileInfo]) -> InputFingerprint:
        """Return the fingerprint of `files`, the listing of a step's input `path`."""
        fingerprint = _compute_fingerprint(_list_file_identities(files))
        return InputFingerprint(path, fingerprint, self._compute_status_digest(files))

    def describe_change(
        self, run_inputs: RunInputs, plans: Iterable[StagePlan], dependencies: Iterable[Dependency]
    ) -> str | None:
        """Return what has changed since the run that recorded `run_inputs`, `plans` and `dependencies`."""
        if self._config.spec.code.module:
            return "the code is an installed module, which is not compared"
        if run_inputs.bundle != self.get_run_inputs().bundle:
            return "the job's code or a side file has changed"
        if not _is_unchanged(run_inputs, self.get_run_inputs()):
            return "an option or an input file has changed"
        for fingerprint in {fingerprint for plan in plans for fingerprint in plan.input_fingerprints}:
            path = fingerprint.path
            with suppress(RefusedError):
                if _is_unchanged(fingerprint, self.compute_input_fingerprint(path, self.list_files([path]))):
                    continue
            return f"the input {path} has changed"
        dependency = find_changed_dependency(dependencies)
        return dependency.describe_change() if dependency else None

    def _compute_status_digest(self, files: Iterable[FileInfo]) -> str:
        """Digest the status of the local `files`, to detect a rewrite that preserves size and mtime."""
        if self._config.run_id is not None:
            return ""
        return _compute_fingerprint(
            [compute_file_digest(file.url) for file in files if urls.is_local(file.url)]
        )

    def _make_absolute(self, path: str) -> str:
        is_relative = "://" not in path and not path.startswith(("/", "~"))
        return urls.join_url(str(self._initial_directory), path) if is_relative else path


def _list_file_identities(files: Iterable[FileInfo]) -> list[tuple[object, ...]]:
    """Return the values of `files` that the journal's fingerprints cover."""
    return [(file.url, file.size, file.version, *file.partition_columns) for file in files]


def _is_unchanged[T: (RunInputs, InputFingerprint)](stored: T, current: T) -> bool:
    """Compare `stored` with `current`. `status_digest` is optional in the journal."""
    return stored.fingerprint == current.fingerprint and stored.status_digest in ("", current.status_digest)


def _read_bundle_file(stores: StoreRegistry, path: str) -> bytes:
    url = urls.normalize_url(path)
    store = stores.get_store(url)
    if not (file := store.stat(url)):
        raise RefusedError(f"The job's code or side file {path} does not exist.")
    check_bundle_size(file.size, path)
    return store.read(file, 0, file.size)


def _compute_fingerprint(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(value, order="deterministic"))
