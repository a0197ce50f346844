"""Counts one word, with a single reducer.

podfold run examples/count_word.py -i examples/data/text -o out -p word=Waterloo
"""

import re

from podfold import task

WORD = task.params.get("word", "Waterloo")


def mapper(offset, line):
    if count := re.findall(r"\w+", line).count(WORD):
        yield WORD, count


def reducer(word, counts):
    yield word, sum(counts)


combiner = reducer
partitions = 1
