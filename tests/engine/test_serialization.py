"""The serialization of values, and their snapshot when they are yielded."""

from collections import OrderedDict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from podfold import Identity, Step
from podfold.columnar.serialization import deserialize_values, serialize_values
from tests.engine.stage_harness import StageHarness
from tests.engine.strategies import deterministic_settings, nested_values


@deterministic_settings
@given(st.lists(nested_values, min_size=1, max_size=4), st.integers(0, 3))
def test_serialization_round_trip(values, start):
    assert repr(deserialize_values(serialize_values(values)[start:])) == repr(values[start:])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: inner,
        lambda inner: (1.5, inner),
        lambda inner: (1, 2, 3, 4, inner),
        lambda inner: [inner, "a"],
        lambda inner: {"a": 1, "b": inner},
        lambda inner: {1: inner},
        lambda inner: ("a", {"b": inner}),
        lambda inner: ((((inner,),),),),
        lambda inner: [0] * 40 + [inner],
        lambda inner: OrderedDict(a=inner),
    ],
)
@pytest.mark.parametrize("inner", [[], ["a"] * 5, [1] * 50, bytearray(), np.zeros(1)], ids=repr)
def test_mutable_value_is_snapshotted_at_any_depth(tmp_path, wrap, inner):
    def iterate_mutations():
        mutable_item = inner.copy()
        value = wrap(mutable_item)
        for _ in range(3):
            yield value
            mutable_item += bytearray(b"x") if isinstance(mutable_item, bytearray) else [1]

    harness = StageHarness(tmp_path, [Step(lambda *_: enumerate(iterate_mutations()), Identity())])
    assert [repr(value) for _, value in harness.run("x")[0]] == [repr(value) for value in iterate_mutations()]


def test_cyclic_value_round_trip():
    value = []
    value.append(value)
    [restored] = deserialize_values(serialize_values([value]))
    assert restored[0] is restored
