"""Counts each word.

podfold run examples/wordcount.py -i examples/data/text -o out
"""

from podfold import Sum


def mapper(offset, line):
    for word in line.split():
        yield word, 1


reducer = Sum()
