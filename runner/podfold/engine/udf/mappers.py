"""Running a chain of mappers and batch mappers."""

import functools
from collections.abc import Callable, Iterable, Iterator
from operator import length_hint

from podfold.columnar.values import (
    PairBatch,
    convert_to_list,
)
from podfold.engine.context import BadRecordTracker, ProgressTracker
from podfold.engine.udf.batch_mapper import apply_batch_mapper
from podfold.engine.udf.calls import CallBatch, UserFunction, format_repr
from podfold.engine.udf.collector import collect_pairs, validate_batch_keys
from podfold.formats.base import Records
from podfold.job.step import Step

type MapInput = Records | PairBatch


def apply_mappers(
    steps: Iterable[Step],
    inputs: Iterable[MapInput],
    bad_records: BadRecordTracker,
    progress: ProgressTracker,
) -> Iterator[PairBatch]:
    """Run the mappers of `steps` as a chain over `inputs`, and yield the non-empty output batches."""
    for step in steps:
        if step.batch_mapper is not None:
            pair_batches = apply_batch_mapper(step.batch_mapper, step.reducer, inputs, progress)
        elif step.mapper is not None:
            pair_batches = collect_pairs(
                UserFunction("mapper", step.mapper, bad_records), map(_build_call_batch, inputs), progress
            )
        else:
            continue
        inputs = validate_batch_keys(pair_batches) if step.reducer is None else pair_batches
    for source in inputs:
        pair_batch = (
            source if isinstance(source, PairBatch) else PairBatch(list(source.keys()), list(source.values()))
        )
        if len(pair_batch.keys):
            yield pair_batch


def _build_call_batch(source: MapInput) -> CallBatch:
    values: Iterable[object]
    describe_call: Callable[[object, object], str]
    if isinstance(source, PairBatch):
        keys, values = iter(convert_to_list(source.keys)), convert_to_list(source.values)
        describe_call, url = _describe_pair, None
    else:
        keys, values = iter(source.keys()), source.values()
        describe_call, url = functools.partial(_describe_record, source), source.url
    return CallBatch(
        zip(keys, values, strict=True), describe_call, url, get_progress=lambda: length_hint(keys)
    )


def _describe_pair(key: object, value: object) -> str:
    return f"on the pair {format_repr((key, value))}"


def _describe_record(records: Records, key: object, value: object) -> str:
    location, record = records.describe_location(key), records.get_full_value(key, value)
    return f"at {location} of {records.url}, on the record {format_repr(record)}"
