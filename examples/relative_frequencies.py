"""Order inversion: the relative frequency with which each word follows another.

podfold run examples/relative_frequencies.py -i examples/data/text -o out
"""

from itertools import pairwise

from podfold import Sum


def mapper(offset, line):
    for word, next_word in pairwise(line.lower().split()):
        yield (word, next_word), 1
        yield (word, None), 1  # None sorts first, so a word's total is reduced before its pairs.


def partition_by(pair):
    return pair[0]


class RelativeFrequencyReducer:
    def __call__(self, pair, counts):
        if pair[1] is None:
            self.total = sum(counts)
        else:
            yield pair, sum(counts) / self.total


combiner = Sum()
reducer = RelativeFrequencyReducer
