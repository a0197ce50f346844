"""Aggregates: declarative reducers, which the engine can run on entire columns.

Every process imports this module, so it has only the properties that validation, planning and the engine
read. `engine/aggregates/registry.py` maps each class to its implementation.
"""

from dataclasses import dataclass
from typing import ClassVar

from podfold.common.errors import RefusedError


class Aggregate:
    """The base class of the reducers that provide their own combiner."""

    # Whether it combines values on the map side, which shrinks the shuffle.
    has_combiner: ClassVar[bool] = True
    # Whether it may be the `combiner` of a Python reducer: its output must be valid as its input.
    is_valid_combiner: ClassVar[bool] = True
    # Whether the step may set `sort_values`.
    allows_sort_values: ClassVar[bool] = False
    # Whether the shuffle must sort each key's values for it, even without `sort_values`.
    sorts_values: ClassVar[bool] = False
    # Whether it aggregates a batch_mapper's struct values as tuples. Otherwise they are converted to dicts.
    accepts_structs: ClassVar[bool] = True


@dataclass(frozen=True)
class Sum(Aggregate):
    """The sum of each key's values. Tuples are added element by element."""


@dataclass(frozen=True)
class Count(Aggregate):
    """The number of each key's values."""

    is_valid_combiner = False
    accepts_structs = False


@dataclass(frozen=True)
class Min(Aggregate):
    """The minimum of each key's values."""


@dataclass(frozen=True)
class Max(Aggregate):
    """The maximum of each key's values."""


@dataclass(frozen=True)
class Mean(Aggregate):
    """The arithmetic mean of each key's values."""

    is_valid_combiner = False


@dataclass(frozen=True)
class Distinct(Aggregate):
    """One pair for each distinct value of a key, in ascending order."""

    sorts_values = True


@dataclass(frozen=True)
class TopK(Aggregate):
    """One pair for each of a key's `n` greatest values, in descending order."""

    n: int

    def __post_init__(self) -> None:
        if not isinstance(self.n, int) or self.n < 1:
            raise RefusedError(
                f"TopK({self.n!r}): expected an int of 1 or more, the number of values per key."
            )


@dataclass(frozen=True)
class Identity(Aggregate):
    """Every pair, unchanged: the step only shuffles and sorts."""

    has_combiner = False
    is_valid_combiner = False
    allows_sort_values = True
    accepts_structs = False
