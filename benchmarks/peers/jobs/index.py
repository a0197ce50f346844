def mapper(offset, line):
    number, text = line.split("\t")
    document = int(number)
    for word in set(text.split()):
        yield word, document


def reducer(word, documents):
    yield word, sorted(documents)
