"""The interface between an aggregate's implementation and the shuffle.

This module imports neither numpy nor pyarrow, so a module that `podfold` exports from can import it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from podfold.job.step import Function

if TYPE_CHECKING:
    import pyarrow as pa

    from podfold.columnar.binary import IntegerArray
    from podfold.columnar.values import Column


class GroupedValues(NamedTuple):
    """A column of values with the group ID of each value's key."""

    group_ids: list[IntegerArray]  # Their concatenation is parallel to `values`.
    values: pa.Array
    counts: IntegerArray  # The number of values, by group ID.


# Returns one combined value per group ID, or None if it does not support these values.
type AggregateKernel = Callable[[GroupedValues], pa.Array | None]


def _return_unchanged(values: Column) -> Column:
    return values


@dataclass(frozen=True)
class Aggregator:
    """The implementation of an aggregate.

    Values are prepared once in the map task, combined any number of times, and finalized once in the reduce
    task. With the defaults, every pair passes through unchanged.
    """

    # The vectorized way to combine values.
    kernel: AggregateKernel | None = None
    # A combiner `(key, values)`, for the values that `kernel` does not support. Required if `kernel` can
    # return None.
    combine_function: Function | None = None
    # Returns whether `combine_function` must be called even for a key with one value, to validate it.
    needs_validation: Callable[[pa.Array], bool] | None = None
    prepare_values: Callable[[Column], Column] = _return_unchanged
    finalize_values: Callable[[Column], Column] = _return_unchanged
    # Whether `combine_function` takes the `is_ordered` argument, as those in `value_order` do.
    compares_values: bool = False
