"""The `PartValidator` of Parquet. Each task infers a schema from its own records, but all parts need one."""

from collections.abc import Sequence
from functools import reduce

from podfold.formats.base import PartValidation


def validate_parts(writer_states: Sequence[bytes]) -> PartValidation:
    """Merge the encoded schemas `writer_states`, and find those that already have all merged columns."""
    if len(writer_states) == 1:
        return PartValidation(writer_states[0], writer_states)

    # This imports pyarrow, which the coordinator does not need if all parts have the same schema.
    from podfold.formats.parquet.schema import RowType

    row_types = {state: RowType.decode(state) for state in writer_states}
    merged_type = reduce(RowType.merge, row_types.values())
    # Readers resolve columns by name, so a different column order does not require a rewrite.
    valid_states = {state for state, row_type in row_types.items() if row_type.merge(merged_type) == row_type}
    return PartValidation(merged_type.encode(), valid_states)
