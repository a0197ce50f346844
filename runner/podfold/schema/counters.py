"""Counters: the built-in names, summation and limits."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

from podfold.common.errors import JobError
from podfold.common.limits import MAX_COUNTERS, MAX_INTEGER_COUNT

type Counters = dict[str, int | float]

BUILT_IN_PREFIX = "podfold."

# The input and output counters cover the job's files, not the intermediate data between its steps.
INPUT_RECORDS = "podfold.input_records"
INPUT_BYTES = "podfold.input_bytes"
BAD_RECORDS = "podfold.bad_records"
MAP_OUTPUT_RECORDS = "podfold.map_output_records"
SHUFFLE_RECORDS = "podfold.shuffle_records"
SHUFFLE_BYTES = "podfold.shuffle_bytes"
REDUCE_KEYS = "podfold.reduce_keys"
OUTPUT_RECORDS = "podfold.output_records"
OUTPUT_BYTES = "podfold.output_bytes"


def sum_counters(counter_sets: Iterable[Mapping[str, int | float]]) -> Counters:
    """Sum `counter_sets` by name, independently of their order. `check_counter_limits` checks the result."""
    amounts_by_name: defaultdict[str, list[int | float]] = defaultdict(list)
    for counters in counter_sets:
        for name, amount in counters.items():
            amounts_by_name[name].append(amount)
    return {name: _sum_amounts(amounts) for name, amounts in sorted(amounts_by_name.items())}


def _sum_amounts(amounts: list[int | float]) -> int | float:
    try:
        return math.fsum(amounts) if float in map(type, amounts) else sum(amounts)
    except OverflowError:
        return math.copysign(math.inf, sum(amounts))


def check_counter_count(names: Iterable[str]) -> None:
    """Raise JobError if `names` has more than MAX_COUNTERS user-defined counters."""
    if sum(not name.startswith(BUILT_IN_PREFIX) for name in names) > MAX_COUNTERS:
        raise JobError(
            f"The job has more than {MAX_COUNTERS} counters. "
            "To count by a value from the data, yield it as a key instead."
        )


def check_counter_limits(counters: Counters) -> None:
    """Raise JobError if there are too many `counters`, or if one of them overflows."""
    check_counter_count(counters)
    for name, amount in counters.items():
        if is_counter_overflow(amount):
            raise JobError(
                f"The counter {name!r} overflows 64 bits: its value is {amount}. "
                "Pass floats or larger units to task.count."
            )


def is_counter_overflow(amount: float) -> bool:
    """Return whether `amount` is outside the range of a 64-bit integer or float."""
    return abs(amount) > MAX_INTEGER_COUNT if isinstance(amount, int) else math.isinf(amount)
