from podfold import Identity


def mapper(offset, line):
    yield line[:10], line[11:]


reducer = Identity()
total_order = True
