"""Serializing a job that is defined in the calling process, so that other processes can load it."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import cloudpickle

from podfold.job.loading import resolve_program
from podfold.job.module_state.aliases import AliasPickler
from podfold.job.serialization import serialize_program
from podfold.schema.spec import DEFAULT_ENTRY

_PICKLE_FILE_NAME = "steps.pickle"

_JOB_FILE_SOURCE = f"""\
import pathlib

from podfold.job.module_state.aliases import load_with_aliases

steps = load_with_aliases(pathlib.Path({_PICKLE_FILE_NAME!r}).read_bytes())
"""


def write_in_memory_job(job: object, parent_directory: Path) -> Path:
    """Write `job` as a job directory in `parent_directory`, and return its path.

    `job` is a module, a Step, a list of Steps or a generator function.
    """
    program = resolve_program(job)
    job_directory = parent_directory / "job"
    job_directory.mkdir()
    with _pickle_unimportable_modules_by_value():
        serialized = (
            serialize_program(program)
            if isinstance(program, list)
            else serialize_program(program, AliasPickler)
        )
        (job_directory / _PICKLE_FILE_NAME).write_bytes(serialized)
    (job_directory / DEFAULT_ENTRY).write_text(_JOB_FILE_SOURCE)
    return job_directory


def build_python_path() -> str:
    """Return the PYTHONPATH that gives a child process the `sys.path` of this process."""
    return os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)


@contextmanager
def _pickle_unimportable_modules_by_value() -> Iterator[None]:
    """Pickle by value the modules that another process cannot import by name.

    These are modules that were loaded from a file path, as pytest loads test files.
    """
    modules = [
        module
        for name, module in list(sys.modules.items())
        if _is_unimportable(name, module) and name not in cloudpickle.list_registry_pickle_by_value()
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _is_unimportable(name: str, module: object) -> bool:
    is_top_level = isinstance(module, ModuleType) and vars(module).get("__name__") == name and "." not in name
    return (
        is_top_level
        and name != "__main__"
        and not any(finder.find_spec(name, None) for finder in sys.meta_path)
    )
