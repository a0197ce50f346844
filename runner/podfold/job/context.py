"""`podfold.task`: the interface between user code and the running task."""

import enum
import math
import numbers

from podfold.common.errors import JobError
from podfold.common.limits import MAX_COUNTER_NAME_CHARS
from podfold.schema.counters import BUILT_IN_PREFIX, Counters, check_counter_count


class JobInputs(enum.Enum):
    """A sentinel for the job's input paths in a step's `inputs`."""

    ALL = "task.inputs"


class TaskContext:
    """The parameters, input path and counters of the running task.

    `params` is the dict of the job's parameters, and `input_path` is the file that is being mapped. `inputs`
    denotes the job's own inputs in `Step.inputs`.

    There is one instance per process, since a process runs one task at a time.
    """

    inputs = JobInputs.ALL

    def __init__(self) -> None:
        self.params: dict[str, str] = {}
        self.input_path: str | None = None
        self.counters: Counters = {}

    def count(self, name: str, amount: float = 1) -> None:
        """Add `amount` to the counter `name`. Only the accepted attempt of each task is counted."""
        if type(amount) is not int:
            amount = _convert_amount(name, amount)
        try:
            self.counters[name] += amount
        except KeyError, TypeError:
            _validate_counter_name(name)
            self.counters[name] = amount
            check_counter_count(self.counters)

    def __reduce__(self) -> str:
        # Pickle by name: a closure that is pickled by value must update the worker's context, not a copy.
        return "task"


def _convert_amount(name: str, amount: object) -> int | float:
    if isinstance(amount, numbers.Integral):
        return int(amount)
    if isinstance(amount, numbers.Real) and math.isfinite(amount):
        return float(amount)
    raise JobError(f"task.count({name!r}, {amount!r}): the amount must be an int or a finite float.")


def _validate_counter_name(name: object) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_COUNTER_NAME_CHARS:
        raise JobError(
            f"task.count({name!r:.80}): the name must be a str of 1 to {MAX_COUNTER_NAME_CHARS} characters."
        )
    if name.startswith(BUILT_IN_PREFIX):
        raise JobError(
            f"task.count({name!r}): the prefix {BUILT_IN_PREFIX!r} is reserved for podfold's own counters."
        )


task = TaskContext()
