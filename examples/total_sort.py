"""Sorts lines, so that the part files, concatenated in name order, are one sorted file.

podfold run examples/total_sort.py -i examples/data/text -o out --partitions 3
"""

from podfold import Identity


def mapper(offset, line):
    yield line, None


reducer = Identity()
total_order = True
