"""Support for user code that uses `multiprocessing` and `ProcessPoolExecutor` with any start method.

A child that is not forked from the executor first runs its parent's main module. An executor declares this
module as its main module, so that the child enters the job's workspace before it unpickles a job function.
"""

import multiprocessing
import os
import pickle
import sys
import uuid
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from types import FunctionType

import cloudpickle

from podfold.job import workspace
from podfold.job.module_state.changes import apply_module_changes

_WORKSPACE_VARIABLE = "PODFOLD_WORKSPACE"
_CHANGES_VARIABLE = "PODFOLD_MODULE_CHANGES"


def configure_multiprocessing(workspace_directory: Path, socket_directory: Path | None) -> None:
    """Prepare this executor, which has entered `workspace_directory`, for child processes.

    `socket_directory`, if given, receives the sockets of `multiprocessing`, whose own temporary directory
    would outlive a killed executor.
    """
    os.environ[_WORKSPACE_VARIABLE] = str(workspace_directory)
    # The path is fixed, because a fork server keeps the environment that it was started with.
    os.environ[_CHANGES_VARIABLE] = str(workspace_directory / f"module-changes-{uuid.uuid4().hex}")
    sys.modules["__main__"].__spec__ = __spec__
    ForkingPickler.reducer_override = _reduce_by_value  # type: ignore[method-assign, assignment]
    if socket_directory:
        multiprocessing.current_process()._config["tempdir"] = str(socket_directory)  # type: ignore[attr-defined]


def publish_module_changes(module_changes: bytes) -> None:
    """Make the `module_changes` of a generator `steps` visible to children that are started from now on."""
    path = Path(os.environ[_CHANGES_VARIABLE])
    if module_changes:
        path.write_bytes(module_changes)
    else:
        path.unlink(missing_ok=True)


def _reduce_by_value(_pickler: pickle.Pickler, value: object) -> object:
    """Pickle `value` by value if it is a function or class without an importable name, as in a notebook."""
    if isinstance(value, FunctionType | type):
        try:
            pickle.dumps(value)
        except pickle.PicklingError:
            return pickle.loads, (cloudpickle.dumps(value),)
    return NotImplemented


def _enter_workspace() -> None:
    working_directory, workspace_directory = Path.cwd(), Path(os.environ[_WORKSPACE_VARIABLE])
    workspace.enter_workspace(workspace.read_workspace_spec(workspace_directory), workspace_directory)
    if (changes_path := Path(os.environ[_CHANGES_VARIABLE])).exists():
        apply_module_changes(changes_path.read_bytes())
    os.chdir(working_directory)
    ForkingPickler.reducer_override = _reduce_by_value  # type: ignore[method-assign, assignment]


if __name__ == "__mp_main__":
    _enter_workspace()
