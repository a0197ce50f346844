"""Counts how often two words share a line, with one key for each word: fewer records, but larger ones.

podfold run examples/cooccurrence_stripes.py -i examples/data/text -o out
"""

from collections import Counter


def mapper(offset, line):
    words = line.lower().split()
    for index, word in enumerate(words):
        if neighbours := Counter(words[:index] + words[index + 1 :]):
            yield word, neighbours


def reducer(word, stripes):
    total = Counter()
    for stripe in stripes:
        total.update(stripe)
    yield word, total


combiner = reducer
