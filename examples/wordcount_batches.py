"""Counts each word, with vectorized operations on Arrow record batches.

podfold run examples/wordcount_batches.py -i examples/data/text -o out
"""

import pyarrow as pa
import pyarrow.compute as pc

from podfold import Sum


def batch_mapper(batch):
    words = pc.utf8_split_whitespace(batch["line"]).flatten()
    counts = words.filter(pc.not_equal(words, "")).value_counts()
    return pa.table({"key": counts.field("values"), "value": counts.field("counts")})


reducer = Sum()
