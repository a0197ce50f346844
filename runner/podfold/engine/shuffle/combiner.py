"""Running a combiner over a sorted block."""

import functools
from collections.abc import Callable, Iterable, Iterator
from operator import length_hint
from types import GeneratorType
from typing import Any

import numpy as np
import pyarrow as pa

from podfold.columnar import binary
from podfold.columnar.argsort import argsort_stable
from podfold.columnar.key_encoding import encode_key
from podfold.columnar.values import concatenate_columns, convert_to_array, convert_to_list, narrow_integers
from podfold.common.errors import JobError
from podfold.engine.aggregates.value_order import is_totally_ordered
from podfold.engine.context import ProgressTracker
from podfold.engine.shuffle.blocks import KeyGroupBlock, iterate_groups
from podfold.engine.udf.calls import (
    CallBatch,
    UserFunction,
    convert_to_pairs,
    describe_key,
    format_repr,
    validate_pair,
)
from podfold.engine.udf.collector import collect_pairs
from podfold.job.step import Function, Pair


class Combiner:
    """Applies the combiner `function` to blocks. The other parameters are as in `Aggregator`.

    It skips a key with one value, unless `needs_validation` is true for the block's values.
    """

    def __init__(
        self,
        role: str,
        function: Function,
        progress: ProgressTracker,
        needs_validation: Callable[[pa.Array], bool] | None = None,
        *,
        compares_values: bool = False,
    ) -> None:
        self._user_function = UserFunction(role, function)
        self._progress = progress
        self._needs_validation = needs_validation
        self._compares_values = compares_values

    def combine_run(self, blocks: Iterable[KeyGroupBlock]) -> Iterator[KeyGroupBlock]:
        """Combine `blocks`, including the values of a key that spans several of them.

        A key's partial results are combined again only when their size has doubled, so the total cost is
        linear even if the result grows with the input, as a large TopK or a sum of Counters does.
        """
        partial_rows: list[KeyGroupBlock] = []
        pending_bytes = 0
        for block in map(self.combine_block, blocks):
            if partial_rows and partial_rows[0].get_encoded_key(0) == block.get_encoded_key(0):
                partial_rows.append(block.slice_rows(0, 1))
                pending_bytes += partial_rows[-1].estimated_bytes
                if pending_bytes >= partial_rows[0].estimated_bytes:
                    partial_rows, pending_bytes = [self._combine_rows(partial_rows)], 0
                if len(block) == 1:
                    continue
                block = block.slice_rows(1, len(block))
            if partial_rows:
                yield self._combine_rows(partial_rows)
            if len(block) > 1:
                yield block.slice_rows(0, len(block) - 1)
            partial_rows, pending_bytes = [block.slice_rows(len(block) - 1, len(block))], 0
        if partial_rows:
            yield self._combine_rows(partial_rows)

    def _combine_rows(self, rows: list[KeyGroupBlock]) -> KeyGroupBlock:
        """Combine single-row blocks that have the same key into one."""
        if len(rows) == 1:
            return rows[0]
        values = concatenate_columns([row.values for row in rows])
        return self.combine_block(
            KeyGroupBlock(rows[0].encoded_keys, rows[0].keys, np.array([len(values)]), values)
        )

    def combine_block(self, block: KeyGroupBlock) -> KeyGroupBlock:
        """Return `block` with each key's values combined. Drop the keys for which nothing is yielded."""
        counts = np.diff(block.offsets)
        is_called = counts > (0 if self._needs_validation and self._needs_validation(block.values) else 1)
        called_rows, skipped_rows = np.flatnonzero(is_called), np.flatnonzero(~is_called)
        if not len(called_rows):
            return block

        rows: list[binary.IntegerArray] = [skipped_rows]
        values = [block.values.take(block.offsets[skipped_rows])]
        for pair_batch in collect_pairs(
            self._user_function,
            [self._build_call_batch(block, called_rows, counts[called_rows])],
            self._progress,
        ):
            rows.append(np.array(pair_batch.keys))
            values.append(narrow_integers(convert_to_array(pair_batch.values)))

        counts = np.bincount(np.concatenate(rows), minlength=len(block))
        retained_rows = np.flatnonzero(counts)
        return KeyGroupBlock(
            block.encoded_keys.take(retained_rows),
            None if block.keys is None else block.keys.take(retained_rows),
            None if counts.max() <= 1 else counts[retained_rows],
            concatenate_columns(values).take(argsort_stable(rows)),
        )

    def _build_call_batch(
        self, block: KeyGroupBlock, rows: binary.IntegerArray, counts: binary.IntegerArray
    ) -> CallBatch:
        """Return the calls for `rows`. They yield `(row, value)`, so that no key is encoded again."""
        encoded_keys = block.encoded_keys.take(rows)
        selected_block = KeyGroupBlock(
            encoded_keys, None, counts, block.values.take(binary.expand_ranges(block.offsets[rows], counts))
        )
        keys = convert_to_list(block.get_keys().take(rows))
        function = self._user_function.function
        if self._compares_values and is_totally_ordered(selected_block.values):
            function = functools.partial(function, is_ordered=True)

        def call_combiner(row_and_key: tuple[int, Any], values: Iterator[Any]) -> Iterator[Pair]:
            row, key = row_and_key
            pairs = function(key, values)
            for pair in pairs if type(pairs) is GeneratorType else convert_to_pairs(pairs):
                if type(pair) is not tuple or len(pair) != 2:
                    validate_pair(pair)
                output_key, value = pair
                if output_key is not key and encode_key(output_key) != encode_key(key):
                    raise JobError(
                        f"The function changed the key to {format_repr(output_key)}. A combiner must yield "
                        "its input key; change keys in the mapper or the reducer."
                    )
                yield row, value

        row_indexes = iter(rows.tolist())
        arguments = iterate_groups(selected_block, zip(row_indexes, keys, strict=True))
        return CallBatch(
            arguments,
            lambda row_and_key, _: describe_key(row_and_key[1]),
            function=call_combiner,
            get_progress=lambda: length_hint(row_indexes),
        )
