"""The Python API for local runs: `podfold.run` and `podfold.read`."""

import logging
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any, TypedDict, Unpack

from podfold.client.options import JobOptions, parse_column_names
from podfold.common.errors import RefusedError
from podfold.job.step import Pair, Step
from podfold.local.run import LocalJob
from podfold.schema.counters import Counters
from podfold.schema.spec import Compression, CsvQuoting, InputFormatName, OutputFormatName
from podfold.storage.registry import StoreRegistry
from podfold.storage.urls import normalize_url

type PathOrUrl = str | os.PathLike[str]
type Job = PathOrUrl | ModuleType | Step | Sequence[Step] | Callable[[], Iterator[Step]]


class Options(TypedDict, total=False):
    """The keyword options of `run`. Each corresponds to a flag of `podfold run`."""

    input_format: InputFormatName
    output_format: OutputFormatName
    compression: Compression
    encoding: str
    delimiter: str
    quoting: CsvQuoting
    columns: str | Iterable[str]
    skip_rows: int
    max_bad_records: int
    overwrite: bool
    params: Mapping[str, object]
    env: Mapping[str, object]
    files: Iterable[PathOrUrl]
    requirements: Iterable[str]
    partitions: int
    split_size: int | str
    workers: int
    memory: int | str
    max_attempts: int
    task_timeout: int
    speculation: bool
    profile: bool


@dataclass(frozen=True)
class Result:
    """The result of a successful job: the URL of its `output` directory, and its `counters`."""

    output: str
    counters: Counters

    @property
    def files(self) -> list[str]:
        """The URLs of the part files, in partition order."""
        from podfold.formats.results import find_parts

        return [part.file.url for part in find_parts(StoreRegistry(), self.output)]

    def pairs(self) -> Iterator[Pair]:
        """Iterate over the (key, value) pairs of the output, in partition order."""
        return read(self.output)


def run(
    job: Job, inputs: PathOrUrl | Iterable[PathOrUrl], output: PathOrUrl, **options: Unpack[Options]
) -> Result:
    """Run `job` on the local machine, in child processes, and block until it finishes.

    `job` is a path or URL, a module, a Step, a sequence of Steps, or a generator function that yields Steps.
    `inputs` are files, directories or globs, and `output` is the output directory. `options` correspond to
    the flags of `podfold run`.

    Raise `RefusedError` if the job does not start, and `JobError` with the task's traceback if it fails.
    """
    job_options = _build_job_options(inputs, output, dict(options))
    with ExitStack() as cleanup:
        if not isinstance(job, str | os.PathLike):
            from podfold.client.in_memory_job import build_python_path, write_in_memory_job

            job = write_in_memory_job(job, Path(cleanup.enter_context(tempfile.TemporaryDirectory())))
            env = [("PYTHONPATH", build_python_path()), *(job_options.env or ())]
            job_options = replace(job_options, env=env)
        local_job = LocalJob(os.fspath(job), job_options)
        report = local_job.run(lambda _: None, logging.getLogger("podfold").warning)
    return Result(local_job.spec.output.path, report.counters)


def read(output: PathOrUrl) -> Iterator[Pair]:
    """Iterate over the (key, value) pairs in the `output` directory of a finished job, in partition order."""
    from podfold.formats.results import read_output

    return read_output(StoreRegistry(), normalize_url(os.fspath(output)))


def _build_job_options(
    inputs: PathOrUrl | Iterable[PathOrUrl], output: PathOrUrl, options: dict[str, Any]
) -> JobOptions:
    """Convert the arguments of `run` to JobOptions. Modifies `options`."""
    if unknown_names := options.keys() - Options.__optional_keys__:
        valid_names = ", ".join(sorted(Options.__optional_keys__))
        raise TypeError(f"podfold.run() has no option {min(unknown_names)!r}. Valid options: {valid_names}.")
    for name in ("params", "env"):
        options[name] = [(f"{key}", f"{value}") for key, value in (options.get(name) or {}).items()]
        for key, _ in options[name]:
            if not key or (name == "env" and "=" in key):
                raise RefusedError(f"Invalid name {key!r} in `{name}`. Use a non-empty name without '='.")
    for name in ("files", "requirements"):
        options[name] = _convert_to_path_list(options.get(name) or ())
    if isinstance(columns := options.get("columns"), str):
        options["columns"] = parse_column_names(columns)
    elif columns is not None:
        options["columns"] = [str(name).strip() for name in columns]
    options["no_speculation"] = not options.pop("speculation", True)
    return JobOptions(inputs=_convert_to_path_list(inputs), output=os.fspath(output), **options)


def _convert_to_path_list(paths: PathOrUrl | Iterable[PathOrUrl]) -> list[str]:
    return [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
