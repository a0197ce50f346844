"""Serialization of steps for the workers. Module-level functions are pickled by name, closures by value."""

import dataclasses
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from podfold.common.errors import RefusedError, RetryableError
from podfold.job.module_state.pickling import StepPickler, pickle_object
from podfold.job.step import Step
from podfold.job.tracebacks import format_user_traceback


def serialize_steps(steps: Sequence[Step], module_changes: bytes = b"") -> bytes:
    """Serialize `steps` without their `inputs`. `module_changes` is from `serialize_module_changes`."""
    # Each step is pickled separately, so that fused steps share no more object state than unfused ones.
    return pickle.dumps(
        [module_changes, *(serialize_program(dataclasses.replace(step, inputs=None)) for step in steps)]
    )


def serialize_program(program: object, pickler_type: type[StepPickler] = StepPickler) -> bytes:
    """Pickle `program` with `pickler_type`. Raise RefusedError if it refers to an unpicklable object."""
    try:
        return pickle_object(program, pickler_type)
    except Exception as error:
        raise RefusedError(
            f"A step cannot be sent to the workers: {error}. Its functions may refer only to objects that "
            "can be pickled. Open files and connections inside the function, or in a class's __init__."
        ) from None


def get_module_changes(serialized_steps: bytes) -> bytes:
    """Return the `module_changes` argument of the `serialize_steps` call that returned `serialized_steps`."""
    module_changes: bytes = pickle.loads(serialized_steps)[0]
    return module_changes


def deserialize_steps(serialized_steps: bytes) -> tuple[Step, ...]:
    """Unpickle the steps in `serialized_steps`, which imports the job's modules."""
    with wrap_load_errors():
        return tuple(map(pickle.loads, pickle.loads(serialized_steps)[1:]))


@contextmanager
def wrap_load_errors() -> Iterator[None]:
    """Convert an exception from importing or unpickling the job's code on a worker to RetryableError."""
    try:
        yield
    except RefusedError:
        raise
    except (Exception, SystemExit) as error:
        raise RetryableError(
            f"The job's code failed to load on a worker:\n{format_user_traceback(error)}"
        ) from None
