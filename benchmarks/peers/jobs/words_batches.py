import pyarrow as pa
import pyarrow.compute as pc

from podfold import Count


def batch_mapper(batch):
    words = pc.split_pattern(batch["line"], " ").flatten()
    return pa.table({"key": words, "value": pa.nulls(len(words))})


reducer = Count()
