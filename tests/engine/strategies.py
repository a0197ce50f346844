"""Hypothesis strategies for keys and values, and a reference implementation of the key order."""

import datetime as dt
from collections import Counter
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

deterministic_settings = settings(
    derandomize=True, deadline=None, database=None, max_examples=120, suppress_health_check=list(HealthCheck)
)

INTEGER_BOUNDARIES = [2**53, 2**63, 2**64, 10**30, 10**400]
ints = st.one_of(
    st.integers(-3, 3),
    st.integers(-(2**63), 2**63 - 1),
    st.builds(
        lambda boundary, sign, offset: sign * boundary + offset,
        st.sampled_from(INTEGER_BOUNDARIES),
        st.sampled_from([1, -1]),
        st.integers(-3, 3),
    ),
)
floats = st.one_of(st.floats(), st.sampled_from([0.0, -0.0, 1.0, 2.0**53, 2.0**63, -(2.0**63), 0.1]))
decimals = st.one_of(
    st.decimals(allow_nan=False),
    st.sampled_from(["0.1", "1.00", "NaN", "1e-400", "-1e-400", "1e400", "-1e400", "9007199254740993.5"]).map(
        Decimal
    ),
)
texts = st.one_of(
    st.text("ab\0\1\2", max_size=4),
    st.text(st.characters(), max_size=3),
    st.builds(lambda size, suffix: "x" * size + suffix, st.integers(10, 40), st.text("ab", max_size=2)),
)
blobs = st.lists(st.sampled_from([0, 1, 2, 97, 255]), max_size=4).map(bytes)
zones = st.sampled_from([None, dt.UTC, dt.timezone(dt.timedelta(hours=2))])
fixed_offset_datetimes = st.datetimes(dt.datetime(2000, 1, 1), dt.datetime(2000, 1, 3), timezones=zones)

# Instants around the end of daylight saving time in Oslo, where 02:00 to 03:00 occurs twice.
OSLO = ZoneInfo("Europe/Oslo")
TRANSITION_TIME = dt.datetime(2026, 10, 25, 1, tzinfo=dt.UTC)
zoned_datetimes = st.builds(
    lambda minutes, zone: (TRANSITION_TIME + dt.timedelta(minutes=minutes)).astimezone(zone),
    st.sampled_from([-110, -50, -10, 10, 50, 70]),
    st.sampled_from([OSLO, OSLO, ZoneInfo("Europe/London"), dt.UTC]),
)
naive_datetimes = zoned_datetimes.map(lambda value: value.replace(tzinfo=None, fold=0))
pandas_timestamps = st.builds(
    lambda value, nanoseconds: pd.Timestamp(value).as_unit("ns") + pd.Timedelta(nanoseconds, "ns"),
    zoned_datetimes | naive_datetimes,
    st.sampled_from([0, 1, 2, 999, 1000]),
)
numpy_numbers = st.one_of(
    st.integers(0, 255).map(np.uint8),
    st.integers(-(2**63), 2**63 - 1).map(np.int64),
    st.sampled_from([2**53 + 1, 2**64 - 1]).map(np.uint64),
    st.floats(width=32).map(np.float32),
    st.floats(width=16).map(np.float16),
    st.booleans().map(np.bool_),
)
numpy_datetimes = st.builds(np.datetime64, naive_datetimes, st.sampled_from(["D", "s", "us", "ns"]))
scalar_strategies = [
    st.none(),
    st.booleans(),
    ints,
    floats,
    decimals,
    texts,
    blobs,
    st.dates(),
    st.datetimes(),
    fixed_offset_datetimes,
    zoned_datetimes,
    pandas_timestamps,
    numpy_numbers,
    numpy_datetimes,
]

any_keys = st.recursive(
    st.one_of(scalar_strategies), lambda inner: st.lists(inner, max_size=3).map(tuple), max_leaves=4
)

# A column of one type takes the columnar encoder, and a mixed column takes the fallback.
uniform_strategies = st.one_of(
    st.sampled_from(scalar_strategies),
    st.lists(st.sampled_from(scalar_strategies), min_size=1, max_size=3).map(
        lambda field_strategies: st.tuples(*field_strategies)
    ),
)
key_strategies = st.one_of(
    uniform_strategies, st.sampled_from([any_keys, st.tuples(texts, st.none() | texts | ints)])
)
nested_values = st.recursive(
    st.one_of(
        *scalar_strategies, st.sampled_from([np.float64(0.5), np.str_("s"), bytearray(b"b"), Counter("a")])
    ),
    lambda inner: st.one_of(
        st.lists(inner, max_size=5),
        st.lists(inner, max_size=5).map(tuple),
        st.dictionaries(texts | ints | st.just(np.str_("s")), inner, max_size=2),
    ),
    max_leaves=6,
)
value_strategies = st.one_of(
    key_strategies,
    st.just(nested_values),
    st.just(st.one_of(floats, st.lists(ints, max_size=5), st.dictionaries(texts, floats, max_size=2))),
)


def get_reference_sort_key(key):
    """Return a sort key that gives the documented order of keys, and is equal for equal keys."""
    match key:
        case np.datetime64() if key.dtype == "datetime64[ns]":
            return get_reference_sort_key(key.astype("datetime64[us]"))
        case np.generic():
            return get_reference_sort_key(key.item())
        case pd.Timestamp():
            tag, instant, _, awareness = get_reference_sort_key(key.to_pydatetime(warn=False))
            return (tag, instant, key.nanosecond, awareness)
        case None:
            return (0,)
        case int() | float() | Decimal():
            return (1, 1) if key != key else (1, 0, key)
        case str():
            return (2, key)
        case bytes():
            return (3, key)
        case dt.datetime() if key.tzinfo:
            return (4, key.astimezone(dt.UTC).replace(tzinfo=None), 0, 2)
        case dt.datetime():
            return (4, key, 0, 1)
        case dt.date():
            return (4, dt.datetime.combine(key, dt.time()), 0, 0)
    return (5, tuple(map(get_reference_sort_key, key)))
