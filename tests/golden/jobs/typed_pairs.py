"""Step 1 writes one `.pairs` file for each entry of PARTS, so each file has its own column types."""

import enum
from collections import Counter, namedtuple
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np

from podfold import Step, Sum

Point = namedtuple("Point", ["x", "y"])


@dataclass
class Visit:
    page: str
    seconds: float


class Color(enum.Enum):
    RED = 1


PARTS = [
    [(None, None), (None, None)],
    [(False, True), (True, False)],
    [(-(2**63), 2**63 - 1), (7, 0)],
    [(10**30, -(10**30))],
    [(-0.0, float("nan")), (2.5, float("inf"))],
    [("", "a\x00b"), ("日本", "🙂")],
    [(b"", b"\x00\xff")],
    [(Decimal("1.50"), Decimal("-0.001"))],
    [(date(2026, 10, 25), date(1, 1, 1))],
    [(datetime(2026, 10, 25, 1, 2, 3, 4), datetime(1969, 12, 31))],
    [(datetime(2026, 10, 25, tzinfo=UTC), datetime(2026, 10, 25, 2, fold=1, tzinfo=ZoneInfo("Europe/Oslo")))],
    [(("a", 1), (2.5, b"x")), (("b", 2), (0.5, b"y"))],
    [(("a", (1, None)), ())],
    [("list", [1, "a", [None]]), ("dict", {"a": {1: 2.5}}), ("set", {1, 2}), ("frozen", frozenset({3}))],
    [(1, "a"), ("a", 1), (None, 1.0), ((1,), 2j), (b"b", bytearray(b"b"))],
    [(1, time(1, 2)), (2, timedelta(1, 2)), (3, Fraction(1, 3)), (4, UUID(int=5)), (5, Counter("aab"))],
    [(1, np.array([[200, 10]], np.uint8)), (2, np.array([0.5], np.float32))],
    [(Point(1, 2), Visit("home", 1.5)), (Point(3, 4), Color.RED)],
]


def emit_part_indexes(offset, line):
    if offset == 0:
        yield from dict.fromkeys(range(len(PARTS))).items()


def emit_part(index, values):
    yield from PARTS[index]


def count_key_type(key, value):
    yield type(key).__name__, 1


def steps():
    yield Step(emit_part_indexes, emit_part, partitions=len(PARTS), partitioner=lambda index, _: index)
    yield Step(count_key_type, Sum(), partitions=2, total_order=True)
