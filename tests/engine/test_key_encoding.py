"""The encoding, hashing, sorting and grouping of keys."""

import datetime as dt
import enum
import functools
import random
from collections import namedtuple
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from podfold.columnar import key_table
from podfold.columnar.argsort import argsort_encoded_keys
from podfold.columnar.key_encoding import decode_string_keys, encode_key, encode_keys
from podfold.columnar.key_table import KeyTable, compute_fingerprints, hash_partitions
from podfold.columnar.values import concatenate_columns, convert_to_array, convert_to_list, narrow_integers
from podfold.common.errors import JobError
from tests.engine import strategies
from tests.engine.strategies import (
    any_keys,
    decimals,
    floats,
    get_reference_sort_key,
    ints,
    key_strategies,
    value_strategies,
)

deterministic_settings = settings(strategies.deterministic_settings, max_examples=300)


def build_list_strategy(item_strategies):
    return item_strategies.flatmap(lambda item_strategy: st.lists(item_strategy, min_size=1, max_size=12))


@deterministic_settings
@given(st.one_of(st.lists(any_keys, max_size=8), st.lists(ints | floats | decimals, max_size=12)))
def test_encoded_keys_compare_in_the_documented_order(keys):
    for left in keys:
        for right in keys:
            assert (encode_key(left) < encode_key(right)) == (
                get_reference_sort_key(left) < get_reference_sort_key(right)
            )
            assert encode_key(left).startswith(encode_key(right)) == (
                get_reference_sort_key(left) == get_reference_sort_key(right)
            )


@deterministic_settings
@given(build_list_strategy(key_strategies))
def test_columnar_encoding_equals_single_key_encoding(keys):
    for column in (keys, convert_to_array(keys)):
        encoded_keys, original_keys = encode_keys(column)
        assert encoded_keys.to_pylist() == list(map(encode_key, keys))
        assert list(
            map(
                get_reference_sort_key,
                convert_to_list(decode_string_keys(encoded_keys) if original_keys is None else original_keys),
            )
        ) == list(map(get_reference_sort_key, keys))


@deterministic_settings
@given(build_list_strategy(value_strategies), build_list_strategy(value_strategies))
def test_concatenated_columns_round_trip(first, second):
    arrays = [narrow_integers(convert_to_array(values)) for values in (first, second)]
    assert repr(convert_to_list(concatenate_columns(arrays))) == repr(first + second)


@pytest.mark.parametrize(
    ("key", "equal_key"),
    [
        (np.int64(3), 3),
        (np.float32(0.5), 0.5),
        (np.float64(2), 2),
        (np.bool_(True), 1),
        (np.str_("a"), "a"),
        (np.datetime64("2020-01-02"), dt.date(2020, 1, 2)),
        (np.datetime64("2020-01-02T03", "ns"), dt.datetime(2020, 1, 2, 3)),
        (enum.StrEnum("Colour", "red").red, "red"),
        (namedtuple("Point", "x y")(1, 2), (1.0, Decimal(2))),
        (Decimal("sNaN"), float("nan")),
    ],
)
def test_equal_keys_of_different_types_have_one_encoding(key, equal_key):
    assert encode_keys([key]).encoded_keys.to_pylist() == [encode_key(equal_key)]


@pytest.mark.parametrize(
    ("key", "expected_message"),
    [
        (["a"], "A list cannot be a key"),
        (("a", {"b": 1}), "A dict cannot be a key"),
        (frozenset(), "A frozenset cannot be a key"),
        (dt.timedelta(1), "A timedelta cannot be a key"),
        (np.timedelta64(1, "D"), "A timedelta64 cannot be a key"),
        (functools.reduce(lambda inner, _: (inner,), range(40)), "nested more than 32 deep"),
        ("x" * 2**21, "larger than the limit of 1 MiB"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_key_is_refused(key, expected_message):
    with pytest.raises(JobError, match=expected_message):
        encode_keys(["valid", key])


def test_default_partitioner_is_stable():
    keys = ["a", "twenty bytes of text", "x" * 100, 7, 2.5, None, ("a", 1), b"\xff"]
    assert hash_partitions(encode_keys(keys).encoded_keys, 1000).tolist() == [
        151,
        994,
        504,
        733,
        859,
        113,
        53,
        925,
    ]


@pytest.mark.parametrize(
    "key", [int, float, str, "https://example.org/a/long/way/{}/end".format, lambda n: (n, n)]
)
def test_default_partitions_are_balanced(key):
    sizes = np.bincount(hash_partitions(encode_keys([key(n * 1024) for n in range(16_000)]).encoded_keys, 16))
    assert 850 < sizes.min() <= sizes.max() < 1150


def generate_encoded_keys(seed, count):
    rng = random.Random(seed)
    prefixes = ["".join(rng.choices("ab", k=rng.randrange(60))) for _ in range(rng.choice([1, 5, 500]))]
    return encode_keys([rng.choice(prefixes) + str(rng.randrange(3000)) for _ in range(count)]).encoded_keys


@pytest.mark.parametrize("seed", range(12))
def test_argsort_of_encoded_keys_is_stable(seed):
    encoded_keys = generate_encoded_keys(seed, 5000)
    if seed % 2:  # As in a merge.
        encoded_keys = pa.concat_arrays(
            [encoded_keys[start : start + 1000].unique().sort() for start in range(0, 5000, 500)]
        )
    items = encoded_keys.to_pylist()
    rows, is_first = argsort_encoded_keys(encoded_keys)
    assert rows.tolist() == sorted(range(len(items)), key=items.__getitem__)
    assert encoded_keys.take(rows[is_first]).to_pylist() == sorted(set(items))


@pytest.mark.parametrize("has_collisions", [False, True])
def test_key_table_assigns_one_group_id_per_distinct_key(monkeypatch, has_collisions):
    def compute_colliding_fingerprints(encoded_keys):
        fingerprints, hashed_rows = compute_fingerprints(encoded_keys)
        fingerprints[hashed_rows] &= np.array([0xFF, 0xFFF00], np.uint64)
        return fingerprints, hashed_rows

    if has_collisions:
        monkeypatch.setattr(key_table, "compute_fingerprints", compute_colliding_fingerprints)
    table, inserted_columns = KeyTable(), []
    for seed in range(6):
        encoded_keys, previous_key_count = generate_encoded_keys(seed % 4, 2000), len(table)
        group_ids, new_rows = table.assign_group_ids(encoded_keys)
        assert table.get_encoded_keys().take(group_ids) == encoded_keys
        assert table.get_encoded_keys()[previous_key_count:] == encoded_keys.take(new_rows)
        inserted_columns.append(encoded_keys)
    assert len(table) == len(pa.concat_arrays(inserted_columns).unique())


def test_large_keys_are_sorted_and_hashed_like_small_keys():
    large_keys = ["x" * 9000 + suffix for suffix in "bacab"] + ["a"]
    encoded_keys = encode_keys(large_keys).encoded_keys
    rows, is_first = argsort_encoded_keys(encoded_keys)
    assert rows.tolist() == [5, 1, 3, 0, 4, 2]
    assert is_first.tolist() == [True, True, False, True, False, True]
    mixed_size_keys = encode_keys(large_keys + ["a"] * 100).encoded_keys
    assert hash_partitions(encoded_keys, 1000).tolist() == hash_partitions(mixed_size_keys, 1000)[:6].tolist()
