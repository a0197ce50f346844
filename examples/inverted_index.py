"""Lists the files in which each word occurs.

podfold run examples/inverted_index.py -i examples/data/text -o out
"""

from podfold import task


def mapper(offset, line):
    document = task.input_path.rpartition("/")[2]
    for word in set(line.lower().split()):
        yield word, document


def reducer(word, documents):
    yield word, sorted(set(documents))
