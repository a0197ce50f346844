"""The options that define a job, and their conversion to a JobSpec."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Group, Parameter, Token
from msgspec.structs import replace

from podfold.client.manifest import is_manifest, load_manifest, parse_spec
from podfold.common.errors import RefusedError
from podfold.job.bundle import split_command_words, split_side_file
from podfold.job.validation.steps import validate_spec
from podfold.schema.manifests import Manifest, merge_manifests
from podfold.schema.spec import Compression, CsvQuoting, InputFormatName, JobSpec, OutputFormatName
from podfold.storage.urls import normalize_url

# Options append to these lists of a manifest, and replace every other list.
_APPENDED_LISTS = ("files", "requirements", "env")


def parse_column_names(text: str) -> list[str]:
    """Parse the value of --columns, a CSV row in which a name that contains a comma is quoted."""
    return [name.strip() for row in csv.reader(io.StringIO(text), skipinitialspace=True) for name in row]


def _parse_columns_flag(_type: object, tokens: Sequence[Token]) -> list[str]:
    return parse_column_names(tokens[0].value)


def _parse_assignment_flags(_type: object, tokens: Sequence[Token]) -> list[tuple[str, str]]:
    """Parse the `tokens` of a repeatable NAME=VALUE flag."""
    assignments = []
    for token in tokens:
        name, separator, value = token.value.partition("=")
        if not name or not separator:
            raise RefusedError(f"Invalid {token.keyword} {token.value}: expected NAME=VALUE.")
        assignments.append((name, value))
    return assignments


_DATA = Parameter(group=Group("Input and output", sort_key=1))
_RUNTIME = Parameter(group=Group("Runtime environment", sort_key=2))
_STREAMING = Parameter(group=Group("Streaming commands, instead of JOB", sort_key=3))
_TUNING = Parameter(group=Group("Tuning", sort_key=4))
_ASSIGNMENTS = Parameter(
    metavar="NAME=VALUE", converter=_parse_assignment_flags, n_tokens=1, accepts_keys=False
)
_COLUMNS = Parameter(metavar="A,B,C", converter=_parse_columns_flag, allow_repeating=False)

# (name, value) pairs; the last value of a name takes precedence. For a dict, cyclopts expects `--flag.NAME`.
Assignments = Annotated[list[tuple[str, str]] | None, _ASSIGNMENTS]


@Parameter(name="*", show_default=False)
@dataclass(frozen=True, kw_only=True)
class JobOptions:
    # Unless Parameter(name=...) is set, a field's name is its public flag. None means unset.
    inputs: Annotated[list[str] | None, _DATA, Parameter(name="--input", alias="-i", metavar="PATH")] = None
    """Input file, directory or glob: a local path, s3:// or any fsspec URL. Repeatable."""
    output: Annotated[str | None, _DATA, Parameter(alias="-o", metavar="DIRECTORY")] = None
    """Output directory for the part files."""
    input_format: Annotated[InputFormatName | None, _DATA] = None
    """Input format. Default: inferred from each file's extension, otherwise text."""
    output_format: Annotated[OutputFormatName | None, _DATA] = None
    """Format of the part files. Default: text."""
    compression: Annotated[Compression | None, _DATA] = None
    """Compression codec of the part files."""
    encoding: Annotated[str | None, _DATA] = None
    """Character encoding of the input. Default: UTF-8."""
    delimiter: Annotated[str | None, _DATA] = None
    """CSV field delimiter. Default: a comma, or a tab in .tsv files."""
    quoting: Annotated[CsvQuoting | None, _DATA] = None
    """How CSV escapes a quote: by doubling it, with a backslash, or not at all. Default: rfc4180."""
    columns: Annotated[list[str] | None, _DATA, _COLUMNS] = None
    """Column names for CSV files without a header."""
    skip_rows: Annotated[int | None, _DATA] = None
    """Number of rows to skip before the header of each CSV file. Default: 0."""
    max_bad_records: Annotated[int | None, _DATA] = None
    """Maximum number of records to skip because parsing or the mapper failed. Default: 0."""
    overwrite: Annotated[bool | None, _DATA] = None
    """Replace existing output when the new output is committed."""

    params: Annotated[Assignments, _RUNTIME, Parameter(name="--param", alias="-p")] = None
    """Entry of task.params. Repeatable."""
    env: Annotated[Assignments, _RUNTIME] = None
    """Environment variable. Repeatable."""
    files: Annotated[list[str] | None, _RUNTIME, Parameter(name="--file", metavar="PATH")] = None
    """Side file to copy to the working directory; PATH#NAME renames it. Repeatable."""
    requirements: Annotated[
        list[str] | None, _RUNTIME, Parameter(name="--requirement", metavar="PACKAGE")
    ] = None
    """Python package or wheel to install. Repeatable."""

    mapper: Annotated[str | None, _STREAMING, Parameter(metavar="CMD")] = None
    """Shell command that maps input lines."""
    combiner: Annotated[str | None, _STREAMING, Parameter(metavar="CMD")] = None
    """Shell command that combines the sorted output of a map task."""
    reducer: Annotated[str | None, _STREAMING, Parameter(metavar="CMD")] = None
    """Shell command that reduces sorted lines. Default: identity."""
    defines: Annotated[Assignments, _STREAMING, Parameter(name="--define", alias="-D")] = None
    """Hadoop Streaming property. Repeatable."""

    partitions: Annotated[int | None, _TUNING] = None
    """Number of reduce tasks and part files; 0 makes a Streaming job map-only. Default: by input size."""
    split_size: Annotated[str | None, _TUNING, Parameter(metavar="SIZE")] = None
    """Input size per map task, such as 64Mi. Default: by input size."""
    workers: Annotated[int | None, _TUNING] = None
    """Number of concurrent tasks. Local default: one per CPU core."""
    memory: Annotated[str | None, _TUNING, Parameter(metavar="SIZE")] = None
    """Memory per worker, above which it spills to disk. Local default: 512Mi."""
    max_attempts: Annotated[int | None, _TUNING] = None
    """Number of failed attempts of one task that fails the job. Default: 4."""
    task_timeout: Annotated[int | None, _TUNING, Parameter(metavar="SECONDS")] = None
    """Maximum time that a task may run without progress. Default: 600."""
    no_speculation: Annotated[bool, _TUNING] = False
    """Disable speculative execution of slow tasks."""
    profile: Annotated[bool | None, _TUNING] = None
    """Profile the job's code; podfold report shows the result."""


def build_spec(job: str | None, options: JobOptions) -> JobSpec:
    """Return the validated spec, with absolute paths, for `job` and `options`.

    `job` is the path or URL of the code, the path of a manifest, or None for Streaming commands.
    """
    spec = parse_spec(build_raw_spec(job, options))
    validate_spec(spec)
    return make_paths_absolute(spec)


def build_raw_spec(job: str | None, options: JobOptions) -> Manifest:
    """Return only the spec fields that the user set. `options` override the manifest at `job`."""
    manifest_spec = load_manifest(job).spec
    overrides = _remove_unset_fields(_build_overrides(options) | {"code": _build_code_section(job, options)})
    _validate_field_types(manifest_spec, overrides)
    spec = merge_manifests(manifest_spec, overrides, merge_lists=_merge_option_lists)
    if not (spec["input"].get("paths") and spec["output"].get("path")):
        # The cause may be a misspelled field, so report validation errors first.
        parse_spec(merge_manifests(spec, {"input": {"paths": ["-"]}, "output": {"path": "-"}}))
    if not spec["input"].get("paths"):
        raise RefusedError("The job has no input. Pass a file, directory or glob with -i (spec.input.paths).")
    if not spec["output"].get("path"):
        raise RefusedError("The job has no output. Pass a directory with -o (spec.output.path).")
    return spec


def _build_code_section(job: str | None, options: JobOptions) -> Manifest:
    streaming = {
        "mapper": options.mapper,
        "combiner": options.combiner,
        "reducer": options.reducer,
        "options": dict(options.defines or ()) or None,
    }
    has_streaming_options = any(value is not None for value in streaming.values())
    if job is None and options.mapper is None:
        raise RefusedError("No job was specified. Pass a job file, a manifest, or a command with --mapper.")
    if job is None or is_manifest(job):
        return {"streaming": streaming} if has_streaming_options else {}
    if has_streaming_options:
        raise RefusedError(f"The job {job} cannot be used with --mapper, --combiner, --reducer or -D.")
    if "://" not in job and not Path(job).exists():
        raise RefusedError(
            f"Job {job} does not exist. Expected a .py file, a directory or zip with job.py, or a manifest."
        )
    return {"url": job}


def _build_overrides(options: JobOptions) -> Manifest:
    return {
        "input": {
            "paths": options.inputs,
            "format": options.input_format,
            "encoding": options.encoding,
            "delimiter": options.delimiter,
            "quoting": options.quoting,
            "columns": options.columns,
            "skipRows": options.skip_rows,
            "splitSize": options.split_size,
            "maxBadRecords": options.max_bad_records,
        },
        "output": {
            "path": options.output,
            "format": options.output_format,
            "compression": options.compression,
            "overwrite": options.overwrite,
        },
        "params": dict(options.params or ()) or None,
        "env": [{"name": name, "value": value} for name, value in dict(options.env or ()).items()],
        "files": options.files or [],
        "requirements": options.requirements or [],
        "partitions": options.partitions,
        "maxAttempts": options.max_attempts,
        "taskTimeoutSeconds": options.task_timeout,
        "speculation": False if options.no_speculation else None,
        "profile": options.profile,
    }


def _remove_unset_fields(section: Manifest) -> Manifest:
    return {
        name: _remove_unset_fields(value) if isinstance(value, dict) else value
        for name, value in section.items()
        if value is not None
    }


def _validate_field_types(section: Manifest, overrides: Manifest) -> None:
    """Raise RefusedError for a field of `section` that `overrides` would replace instead of extend."""
    for name, override in overrides.items():
        if not (value := section.get(name)):
            continue
        if isinstance(override, dict):
            if not isinstance(value, dict):
                raise RefusedError(f"In the manifest, `{name}` must be a mapping, not {value!r:.80}.")
            _validate_field_types(value, override)
        elif name in _APPENDED_LISTS and isinstance(override, list) and not isinstance(value, list):
            raise RefusedError(f"In the manifest, `{name}` must be a list, not {value!r:.80}.")


def _merge_option_lists(field_name: str, base: list[Any], override: list[Any]) -> list[Any]:
    return base + override if field_name in _APPENDED_LISTS else override


def make_paths_absolute(spec: JobSpec) -> JobSpec:
    """Return `spec` with absolute paths, and with the scripts of its Streaming commands as side files."""
    side_file_names = {name for _, name in map(split_side_file, spec.files)}
    scripts = [
        f"{word}#{word}"
        for word in sorted(split_command_words(spec.code.streaming) - side_file_names)
        if _is_file_in_working_directory(word)
    ]
    return replace(
        spec,
        code=replace(spec.code, url=spec.code.url and normalize_url(spec.code.url)),
        input=replace(spec.input, paths=[normalize_url(path) for path in spec.input.paths]),
        output=replace(spec.output, path=normalize_url(spec.output.path)),
        files=[_normalize_side_file(entry) for entry in (*spec.files, *scripts)],
        requirements=[_normalize_requirement(requirement) for requirement in spec.requirements],
    )


def _normalize_side_file(entry: str) -> str:
    """Make the path in `entry` absolute, and omit its #NAME suffix if that is the default."""
    path, name = split_side_file(entry)
    url = normalize_url(path)
    return url if url.endswith(f"/{name}") and "/" not in name and "#" not in url else f"{url}#{name}"


def _normalize_requirement(requirement: str) -> str:
    is_local_wheel = requirement.endswith(".whl") and Path(requirement).is_file()
    return normalize_url(requirement) if is_local_wheel else requirement


def _is_file_in_working_directory(word: str) -> bool:
    path = Path(word)
    return not path.is_absolute() and ".." not in path.parts and path.is_file()
