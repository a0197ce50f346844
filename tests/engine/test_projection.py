"""The inference of the fields that a mapper reads, and its use by the input formats."""

import functools
import json
import re

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from podfold import Step
from podfold.engine.udf.projection import infer_used_fields
from tests.engine.stage_harness import StageHarness


def compile_mapper(body):
    namespace = {}
    exec(f"def mapper(key, row, other=None):\n    {body}", namespace)
    return namespace["mapper"]


@pytest.mark.parametrize(
    ("body", "fields"),
    [
        ("yield 1, 1", ""),
        ("yield key, row['a']", "a"),
        ("yield row['a'], int(row['b'][0])", "a b"),
        ("yield row.get('a'), row.get('b', 0) + row.get('c', '')", "a b c"),
        ("x = row['a']; yield x, row['b']", "a b"),
        ("if row['a']: yield f'{row[\"b\"]}', [row['c'] for _ in other]", "a b c"),
        ("yield (other if key else row)['a'], 1", "a"),
        ("; ".join(f"row['f{n}']" for n in range(300)), " ".join(f"f{n}" for n in range(300))),
    ],
)
def test_fields_that_are_read_by_name(body, fields):
    assert infer_used_fields(compile_mapper(body)) == set(fields.split())


@pytest.mark.parametrize(
    "body",
    [
        "yield key, row",
        "yield row, key['a']",
        "yield row['a'], row",
        "yield row[other], 1",
        "yield row['a' if key else 'b'], 1",
        "yield row['a' + other], 1",
        "yield row.get('a' + other), 1",
        "yield row.get('a'.upper()), 1",
        "yield row.get('a' and other), 1",
        "yield (row if key else other)['a'], 1",
        "yield (row or other)['a'], 1",
        "yield len(row), 'a' in row",
        "yield from row.items()",
        "yield from ((row[name], 1) for name in other)",
        "yield from (row['a'] for _ in other)",
        "alias = row; yield alias['a'], alias['b']",
        "row['a'] = 1",
        "row['a'] += 1",
        "del row['a']",
        "row = other; yield row['a'], 1",
        "yield [row['a'] for row in other], 1",
        "yield '{row}'.format(**locals()), 1",
        "yield eval('row'), 1",
        "breakpoint()",
        "match row:\n        case {'a': a}: yield a, 1",
    ],
)
def test_any_other_use_needs_the_full_record(body):
    assert infer_used_fields(compile_mapper(body)) is None


def test_only_the_called_function_is_analyzed():
    def read_field(key, row):
        yield row["a"], 1

    @functools.wraps(read_field)
    def wrapped(*arguments):
        yield from read_field(*arguments)
        yield arguments[1]["b"], 1

    class Mapper:
        def __call__(self, key, row):
            yield key["x"], row["a"]

    class Static:
        __call__ = staticmethod(read_field)

    class Factory(Mapper):
        def __new__(cls):
            return wrapped

    assert [infer_used_fields(mapper) for mapper in (Mapper, Mapper(), Mapper().__call__)] == [{"a"}] * 3
    for opaque_mapper in (None, wrapped, functools.partial(read_field), print, Static, Factory):
        assert infer_used_fields(opaque_mapper) is None


ROWS = [{"id": f"id-{n}", "a.b": str(n % 7), "note": "x,\n" * 9, "n": str(n)} for n in range(3000)]


@pytest.fixture(params=["csv", "jsonl", "parquet"])
def run_mapper(request, tmp_path):
    sink = pa.BufferOutputStream()
    if request.param == "jsonl":
        sink.write("".join(f"{json.dumps(row)}\n" for row in ROWS).encode())
    elif request.param == "csv":
        pyarrow.csv.write_csv(pa.Table.from_pylist(ROWS), sink)
    else:
        pq.write_table(pa.Table.from_pylist(ROWS), sink, row_group_size=1000)
    content = sink.getvalue().to_pybytes()

    def run_mapper(mapper, **options):
        harness = StageHarness(
            tmp_path, [Step(mapper)], 0, input_options={"format": request.param, **options}
        )
        return harness, *harness.run(content)

    return run_mapper


def test_a_mapper_gets_the_fields_that_it_reads(run_mapper):
    _, pairs = run_mapper(lambda _, row: [(row["a.b"], (row["n"], row.get("absent")))])
    assert pairs == [(row["a.b"], (row["n"], None)) for row in ROWS]


def test_a_mapper_that_reads_no_field_gets_every_record(run_mapper):
    assert run_mapper(lambda _, row: [(None, row.get("absent"))])[1] == [(None, None)] * len(ROWS)


def test_bad_record_is_reported_with_all_fields(run_mapper):
    harness, pairs = run_mapper(lambda _, row: [(row["n"], 1 / (int(row["n"]) % 1300))], max_bad_records=3)
    assert [key for key, _ in pairs] == [row["n"] for row in ROWS if int(row["n"]) % 1300]
    reported_ids = [
        re.search("'id': '(.*?)'", description)[1] for description in harness.results[0].bad_records
    ]
    assert reported_ids == ["id-0", "id-1300", "id-2600"]


def test_projection_does_not_change_the_handling_of_non_object_or_malformed_json(tmp_path):
    lines = [
        '{"a": 1, "b": NaN}',
        "[2]",
        '{"a": 3, "b": tru}',
        '{"a": 4, "b": "\\x"}',
        '{"a": 0, "\\u0061": 5}',
    ]
    options = {"format": "jsonl", "max_bad_records": 3}
    harness = StageHarness(tmp_path, [Step(lambda _, row: [(None, row["a"])])], 0, input_options=options)
    assert harness.run(*lines) == [[(None, 1), (None, 5)]]
    assert harness.counters["podfold.bad_records"] == 3
