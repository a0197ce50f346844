from podfold import Step


def parse_links(offset, line):
    page, *links = map(int, line.split())
    yield page, (1.0, links)


def distribute_rank(page, state):
    rank, links = state
    yield page, links
    for link in links:
        yield link, rank / len(links)


def sum_contributions(page, values):
    total = 0.0
    for value in values:
        if isinstance(value, list):
            links = value
        else:
            total += value
    yield page, (0.15 + 0.85 * total, links)


def extract_rank(page, state):
    yield page, state[0]


steps = [
    Step(parse_links),
    *(Step(distribute_rank, sum_contributions) for _ in range(10)),
    Step(extract_rank),
]
