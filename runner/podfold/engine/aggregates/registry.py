"""The table that maps each `Aggregate` subclass to its implementation.

To add an aggregate:

1. Write one module in this package with the `Aggregate` subclass and a function that returns its
   `Aggregator`. The coordinator imports that module, so import numpy and pyarrow inside its functions.
2. Add the two to `AGGREGATOR_FACTORIES`, and export the class from `podfold`.

tests/engine/product_aggregate.py is an example.
"""

from collections.abc import Callable
from typing import Any

from podfold.common.errors import JobError
from podfold.engine.aggregates import kernels
from podfold.engine.aggregates.aggregator import Aggregator
from podfold.job.aggregates import Aggregate, Count, Distinct, Identity, Max, Mean, Min, Sum, TopK

# Each factory takes an instance of its class.
AGGREGATOR_FACTORIES: dict[type[Aggregate], Callable[[Any], Aggregator]] = {
    Count: kernels.create_count_aggregator,
    Distinct: kernels.create_distinct_aggregator,
    Identity: kernels.create_identity_aggregator,
    Max: kernels.create_max_aggregator,
    Mean: kernels.create_mean_aggregator,
    Min: kernels.create_min_aggregator,
    Sum: kernels.create_sum_aggregator,
    TopK: kernels.create_top_k_aggregator,
}


def create_aggregator(aggregate: Aggregate) -> Aggregator:
    """Return the implementation of `aggregate`. Raise JobError unless its class or a base is registered."""
    for aggregate_class in type(aggregate).__mro__:
        if factory := AGGREGATOR_FACTORIES.get(aggregate_class):
            return factory(aggregate)
    registered_names = ", ".join(sorted(aggregate_class.__name__ for aggregate_class in AGGREGATOR_FACTORIES))
    raise JobError(
        f"The aggregate {type(aggregate).__name__} has no implementation. "
        f"Expected a function or one of {registered_names}."
    )
