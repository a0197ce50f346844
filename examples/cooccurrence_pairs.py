"""Counts how often two words share a line, with one key for each pair.

podfold run examples/cooccurrence_pairs.py -i examples/data/text -o out
"""

from itertools import permutations

from podfold import Sum


def mapper(offset, line):
    for pair in permutations(line.lower().split(), 2):
        yield pair, 1


reducer = Sum()
