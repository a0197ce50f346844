"""Writes each key's index in KEYS, so the parts show the partition, order and grouping of the keys."""

from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

KEY_COLUMNS = [
    [None],
    [False, True],
    [0, 1, -1, 255, 2**53 + 1, 2**63 - 1, -(2**63)],
    [2**64 + 1, 10**30, -(10**30), 10**400],
    [-0.0, 1.0, 0.1, -2.5, 1e300, float("inf"), float("-inf"), float("nan")],
    [Decimal("0.1"), Decimal("-2.50"), Decimal("1e-400")],
    ["", "a", "ab", "a\x00b", "\x01", "é", "日本", "🙂", "long key " * 9],
    [b"", b"a", b"\x00\x01\xff"],
    [date(1, 1, 1), date(2026, 10, 25)],
    [datetime(1969, 12, 31, 23, 59, 59, 999999), datetime(2026, 10, 25)],
    [datetime(2026, 10, 25, tzinfo=UTC), datetime(2026, 10, 25, 2, tzinfo=timezone(timedelta(hours=2)))],
    [("a", 1), ("a", 2), ("b", -1)],
    [(), (None,), ("a", (1.5, b"x")), (date(2026, 1, 1), True)],
]
KEYS = [key for column in KEY_COLUMNS for key in column]

partitions = 7


def mapper(offset, line):
    if offset == 0:
        for index, key in enumerate(KEYS):
            yield key, index


def reducer(key, indexes):
    yield None, " ".join(map(str, sorted(indexes)))
