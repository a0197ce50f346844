"""A reducer or combiner that makes two passes over `values` is refused, and no other one is."""

import functools
import textwrap

import pytest

import podfold
from podfold import RefusedError, Step
from tests.cli_helpers import run_job_file, write_file

MODULE_HEADER = """
import functools, heapq, itertools, math, statistics
import numpy as np
from collections import Counter
from contextlib import nullcontext, suppress
from itertools import chain, islice, tee
from statistics import mean

DEBUG = False
THRESHOLDS = [1, 2]

def count(items): return sum(1 for _ in items)
def average(items): return sum(items) / count(items)
def list_average(items):
    items = list(items)
    return average(items)
def take_first(items):
    for item in items:
        return item
def double(items):
    for item in items:
        yield 2 * item
def parse(items): return map(int, items)
def recurse(items): return 0 if next(items, None) is None else recurse(items)
def mapper(offset, line): yield "key", int(line)
"""
REMEDY = r"values = list\(values\)"


@pytest.fixture
def run_source(tmp_path):
    def run(source):
        (tmp_path / "job.py").write_text(MODULE_HEADER + source)
        return podfold.testing.run(tmp_path / "job.py", ["1", "2", "3"])

    return run


def build_reducer(body):
    return f"def reducer(key, values):\n{textwrap.indent(body, '    ')}\n    yield key, result\n"


@pytest.mark.parametrize(
    "body",
    [
        "result = sum(values), len(list(values))",
        "result = min(values), max(values, default=0)",
        "result = sorted(values), set(values)",
        "result = Counter(values), tuple(values)",
        "result = mean(values), statistics.median(values)",
        "result = math.fsum(values), heapq.nlargest(2, values)",
        "result = functools.reduce(max, values), np.fromiter(values, int)",
        "result = ','.join(map(str, values)), sum(values)",
        "result = [v for v in values], {v: 1 for v in values if v}",
        "result = sum(v for v in values) / sum(1 for _ in values)",
        "result = [*values], print(*values)",
        "result = list(enumerate(values)), list(zip(values, 'abc'))",
        "result = list(zip(itertools.count(), values)), list(filter(None, values))",
        "result = sum(values), any(v < 0 for v in values)",
        "result = [v / sum(values) for v in values]",
        "result = [sum(v > t for v in values) for t in THRESHOLDS]",
        "result = {f.__name__: f(values) for f in (min, max)}",
        "result = f'{min(values)}-{max(values)}'",
        "result = sum(values) / count(values)",
        "result = average(items=values)",
        "result = list(double(values)), sum(parse(values))",
        "first, *rest = values\nresult = sum(values)",
        "first = next(values)\nresult = sum(values), max(values)",
        "alias = iter(values)\nresult = sum(alias), list(values)",
        "squares = (v * v for v in values)\nresult = sum(values), sum(squares)",
        "copy = list(values)\nresult = sum(values)",
        "result = []\nresult.extend(values)\nresult.append(sum(values))",
        "result = sum(values)\nfor v in values:\n    yield key, v / result",
        "result = sum(values)\nyield from ((key, v) for v in values)",
        "result = sum(values)\nif result > 1:\n    result = max(values)",
        "if key:\n    result = sum(values)\nelse:\n    result = max(values)\nresult = list(values)",
        "if not key:\n    return\nresult = sum(values), list(values)",
        "for v in values:\n    if v: continue\n    for _ in 'ab':\n        break\nresult = list(values)",
        "for v in values:\n    if v < 0:\n        return\nresult = sum(values)",
        "for a in values:\n    for b in values:\n        result = a, b",
        "for _ in range(2):\n    result = sum(values)",
        "try:\n    result = sum(values) / len(list(values))\nexcept ZeroDivisionError:\n    result = 0",
        "with nullcontext():\n    result = sum(values)\nresult = list(values)",
        "from statistics import fmean\nresult = fmean(values), list(values)",
    ],
)
def test_two_passes_are_refused(run_source, body):
    with pytest.raises(RefusedError, match=REMEDY):
        run_source(build_reducer(body))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("values = list(values)\nresult = sum(values), len(list(values))", (6, 3)),
        ("values = sorted(values)\nresult = min(values), max(values)", (1, 3)),
        ("values, other = list(values), 1\nresult = sum(values) + sum(values)", 12),
        ("result = sum(values := list(values)), max(values)", (6, 3)),
        (
            "if not isinstance(values, list):\n    values = [*values]\nresult = min(values), max(values)",
            (1, 3),
        ),
        ("result = (sum(values), max(values)) if isinstance(values, list) else 0", 0),
        ("result = next(values)\nfor v in values:\n    result += v", 6),
        ("result = 0\nwhile chunk := list(islice(values, 2)):\n    result += 1", 2),
        ("result = sum(islice(values, 2)), sum(values)", (3, 3)),
        ("result = [sum(chain([first], islice(values, 1))) for first in values]", [3, 3]),
        ("result = list(zip(range(1), values)), sum(values)", ([(0, 1)], 5)),
        ("result = list(zip(values, values))", [(1, 2)]),
        ("result = list(itertools.takewhile(lambda v: v < 2, values)), sum(values)", ([1], 3)),
        ("result = any(v == 1 for v in values), 2 in values, sum(values)", (True, True, 3)),
        ("result = int(np.fromiter(values, int, count=1)[0]), sum(values)", (1, 5)),
        ("for v in values:\n    if v == 1:\n        break\nresult = sum(values)", 5),
        ("for v in values:\n    if v == 1:\n        result = sum(values)", 5),
        ("for v in values:\n    if v != 2:\n        continue\n    result = sum(values)", 3),
        ("if key:\n    result = sum(values)\nelse:\n    result = max(values)", 6),
        ("if key:\n    result = sum(values)\nif not key:\n    result = max(values)", 6),
        ("if not key:\n    yield key, max(values)\n    return\nresult = sum(values)", 6),
        ("result = sum(values) if key else max(values)", 6),
        ("result = not key and max(values) or sum(values)", 6),
        (
            "match key:\n case 'key':\n  result = sum(values)\n case _:\n  result = max(values)",
            6,
        ),
        ("for name in ('a', 'key'):\n    if name == key:\n        result = sum(values)", 6),
        ("for name in ('a', 'key'):\n    if name != key:\n        continue\n    result = sum(values)", 6),
        ("result = [sum(values) for name in ('a', 'key') if name == key]", [6]),
        ("for _ in range(3):\n    result = sum(values)\n    break", 6),
        ("for _ in range(2):\n    values = list(values)\nresult = sum(values)", 6),
        ("first, second = tee(values)\nresult = sum(first), max(second)", (6, 3)),
        ("values, copy = tee(values)\nresult = sum(values), max(copy)", (6, 3)),
        ("values = (2 * v for v in values)\nvalues = map(abs, values)\nresult = sum(values)", 12),
        ("result = sum(values)\nif False:\n    print(list(values))", 6),
        ("result = sum(values)\nif DEBUG:\n    print(list(values))", 6),
        ("result = sum(values)\nif DEBUG and key:\n    print(list(values))", 6),
        ("yield key, sum(values)\nreturn\nresult = list(values)", 6),
        ("try:\n    result = sum(values)\nexcept TypeError:\n    result = list(values)", 6),
        ("try:\n    result = sum(values)\nfinally:\n    list(values)", 6),
        ("with suppress(ZeroDivisionError):\n    sum(1 / (v - 1) for v in values)\nresult = sum(values)", 5),
        ("result = sum(values)\nassert result, list(values)", 6),
        ("result = take_first(values), sum(values)", (1, 5)),
        ("result = next(double(values)), sum(values)", (2, 5)),
        ("result = list_average(values)", 2),
        ("result = recurse(values)", 0),
        ("sum = next\nresult = sum(values), sum(values)", (1, 2)),
        ("result = [(min(values), max(values)) for values in itertools.batched(values, 3)]", [(1, 3)]),
        (
            "def load():\n nonlocal values\n values = [*values]\nload()\nresult = min(values), max(values)",
            (1, 3),
        ),
    ],
)
def test_single_pass_is_accepted(run_source, body, expected):
    assert run_source(build_reducer(body)) == [("key", expected)]


@pytest.mark.parametrize(
    "source",
    [
        "reducer = lambda key, values: [(key, (sum(values), max(values)))]",
        "def reducer(key, values):\n total = sum(values)\n return ((key, v / total) for v in values)",
        "def combiner(key, values): yield key, average(values)\nreducer = lambda k, v: [(k, sum(v))]",
        "def scale(n, key, values): yield key, n * average(values)\nreducer = functools.partial(scale, 2)",
        "class reducer:\n def __call__(self, key, values): yield key, average(values)",
        "class Mean:\n def __call__(self, key, values): yield key, self.compute(values)\n"
        " def compute(self, items): return average(items)\nreducer = Mean()",
        "def trace(function):\n def wrapper(*args, **kwargs): yield from function(*args, **kwargs)\n"
        " return wrapper\n@trace\ndef reducer(key, values): yield key, average(values)",
        "from podfold import Step\ndef steps():\n def inner(key, values): yield key, average(values)\n"
        " yield Step(mapper, inner)",
    ],
)
def test_every_kind_of_callable_is_checked(run_source, source):
    with pytest.raises(RefusedError, match=REMEDY):
        run_source(source)


def test_decorator_that_passes_a_list_is_accepted(run_source):
    source = """
def with_list(function):
    return functools.wraps(function)(lambda key, values: function(key, list(values)))
@with_list
def reducer(key, values): yield key, average(values)
"""
    assert run_source(source) == [("key", 2)]


def test_lambdas_on_one_line_are_distinguished():
    valid, invalid = (lambda k, v: [(k, sum(v))]), (lambda k, v: [(k, sum(v) + max(v))])
    assert podfold.testing.run(Step(reducer=valid), [("a", 1)]) == [("a", 1)]
    with pytest.raises(RefusedError, match=r"`v = list\(v\)`"):
        podfold.testing.run(Step(reducer=functools.partial(invalid)), [("a", 1)])


def test_command_and_api_refuse_before_any_task(tmp_path, monkeypatch):
    def reducer(key, values):
        yield key, (sum(values), len(list(values)))

    monkeypatch.chdir(tmp_path)
    write_file("in", "1\n2\n3\n")
    with pytest.raises(RefusedError, match=REMEDY):
        podfold.run(Step(reducer=reducer), "in", "out")
    message = run_job_file("def reducer(key, values):\n n = sum(values)\n yield n, list(values)", status=2)
    assert "mine.py, line 3: `reducer` iterates over `values` a second time" in message
    assert "the first pass is at mine.py, line 2" in message
