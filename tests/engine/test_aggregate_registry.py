"""Adding an aggregate takes one module and one registry entry."""

import math
import subprocess
import sys
from pathlib import Path

import pytest

import podfold
from podfold import JobError, Step, Sum, testing
from podfold.engine.aggregates.registry import AGGREGATOR_FACTORIES
from podfold.job.aggregates import Aggregate
from tests.engine.product_aggregate import Product, create_product_aggregator
from tests.engine.stage_harness import StageHarness


@pytest.fixture
def registered_product(monkeypatch):
    monkeypatch.setitem(AGGREGATOR_FACTORIES, Product, create_product_aggregator)


@pytest.mark.usefixtures("registered_product")
@pytest.mark.parametrize("value_type", [float, int], ids=["kernel", "combine_function"])
def test_new_aggregate_combines_and_reduces(tmp_path, value_type):
    step = Step(lambda _, line: [(line[0], value_type(digit)) for digit in line[1:]], Product())
    harness = StageHarness(tmp_path, [step], input_options={"split_size": 4})
    expected = [("a", value_type(120)), ("b", value_type(7))]
    assert repr(harness.run("a23\na45\nb7\n")) == repr([expected])
    assert harness.counters["podfold.shuffle_records"] < harness.counters["podfold.map_output_records"]


@pytest.mark.usefixtures("registered_product")
def test_new_aggregate_is_a_valid_combiner():
    step = Step(None, lambda key, values: [(key, -math.prod(values))], Product())
    assert testing.run(step, [("a", 2), ("a", 3), ("b", 5)]) == [("a", -6), ("b", -5)]


def test_unregistered_aggregate_is_refused():
    with pytest.raises(JobError, match=r"Product has no implementation.*Count, Distinct"):
        testing.run(Step(reducer=Product()), [("a", 2)])


def test_subclass_inherits_the_implementation():
    class Total(Sum):
        pass

    assert testing.run(Step(reducer=Total()), [("a", 2), ("a", 3)]) == [("a", 5)]


def test_exported_aggregates_equal_the_registered_aggregates():
    exports = [getattr(podfold, name) for name in podfold.__all__]
    exported_classes = {
        export for export in exports if isinstance(export, type) and issubclass(export, Aggregate)
    }
    assert exported_classes == set(AGGREGATOR_FACTORIES)


def test_declaring_an_aggregate_imports_neither_numpy_nor_pyarrow():
    script = "import sys, podfold, tests.engine.product_aggregate; print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2], text=True)
    assert {"numpy", "pyarrow"}.isdisjoint(output.split())
