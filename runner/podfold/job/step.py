"""`Step`, which defines one map, shuffle and reduce, and `StepResult`."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from os import PathLike
from typing import Any

from podfold.job.aggregates import Aggregate
from podfold.job.context import JobInputs
from podfold.schema.counters import Counters

type Pair = tuple[Any, Any]
type Function = Callable[..., Any]
type StepInput = str | PathLike[str] | Step | StepResult | JobInputs


@dataclass(frozen=True, eq=False)
class Step:
    """The functions of one step. docs/writing-jobs.md describes each argument."""

    mapper: Function | None = None
    reducer: Function | Aggregate | None = None
    combiner: Function | Aggregate | None = None
    _: KW_ONLY
    batch_mapper: Function | None = None
    partitioner: Function | None = None
    partition_by: Function | None = None
    partitions: int | None = None
    sort_values: Function | bool = False
    total_order: bool = False
    inputs: StepInput | Sequence[StepInput] | None = None


@dataclass(frozen=True, eq=False)
class StepResult:
    """A finished step: the value of `yield Step(...)` in a generator `steps`.

    `number` counts from 1, `counters` are the step's totals, and `pairs()` iterates over its output.
    """

    number: int
    counters: Counters
    pairs: Callable[[], Iterator[Pair]] = field(repr=False)

    def __post_init__(self) -> None:
        # A missing counter reads as 0, as in the iteration in which a job converges and counts no change.
        object.__setattr__(self, "counters", Counter(self.counters))
