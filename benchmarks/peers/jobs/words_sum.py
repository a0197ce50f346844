from podfold import Sum


def mapper(offset, line):
    for word in line.split():
        yield word, 1


reducer = Sum()
