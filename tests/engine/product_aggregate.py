"""An example aggregate, complete in one module. `test_aggregate_registry.py` registers it."""

import math
from dataclasses import dataclass

from podfold.engine.aggregates.aggregator import Aggregator
from podfold.job.aggregates import Aggregate


@dataclass(frozen=True)
class Product(Aggregate):
    """The product of each key's values."""


def create_product_aggregator(_):
    return Aggregator(_compute_float_products, lambda key, values: [(key, math.prod(values))])


def _compute_float_products(grouped):
    import numpy as np
    import pyarrow as pa

    from podfold.engine.aggregates.kernels import accumulate_groups

    if not pa.types.is_floating(grouped.values.type):
        return None
    return accumulate_groups(np.multiply, np.ones(len(grouped.counts)), grouped)
