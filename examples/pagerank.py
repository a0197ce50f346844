"""PageRank, from lines of `source target`.

podfold run examples/pagerank.py -i examples/data/links.txt -o out -p rounds=10
"""

from podfold import Step, task

DAMPING = 0.85


def read_link(offset, line):
    source, target = line.split()
    yield source, target
    yield target, None  # Include pages that have no outgoing links.


def collect_links(page, targets):
    task.count("pages")
    yield from emit_node(page, 1.0, tuple(target for target in targets if target is not None))


def emit_node(page, rank, links):
    if not links:
        task.count("stranded rank", rank)
    yield page, (rank, links)


def distribute_rank(page, node):
    rank, links = node
    yield page, links
    for target in links:
        yield target, rank / len(links)


def create_rank_reducer(dangling_rank_per_page):
    def sum_contributions(page, values):
        total, links = dangling_rank_per_page, ()
        for value in values:
            if isinstance(value, tuple):
                links = value
            else:
                total += value
        yield from emit_node(page, 1 - DAMPING + DAMPING * total, links)

    return sum_contributions


def steps():
    result = yield Step(read_link, collect_links)
    page_count = result.counters.get("pages", 1)
    for _ in range(int(task.params.get("rounds", 10))):
        # The rank of dangling pages, which have no outgoing links, is distributed evenly over all pages.
        dangling_rank = result.counters.get("stranded rank", 0)
        result = yield Step(distribute_rank, create_rank_reducer(dangling_rank / page_count))
    yield Step(lambda page, node: [(page, node[0] / page_count)])
