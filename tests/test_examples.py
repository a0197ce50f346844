"""Runs each example with the command in its header, and compares it with a reference implementation."""

import csv
import json
import re
import shlex
from collections import Counter, defaultdict
from datetime import datetime
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from tests.cli_helpers import REPOSITORY, read_parts, run_cli

EXAMPLES = REPOSITORY / "examples"
TEXTS = {path.name: path.read_text() for path in (EXAMPLES / "data/text").iterdir()}
WORD_COUNTS = Counter(" ".join(TEXTS.values()).split())
LINES = [line for text in TEXTS.values() for line in text.splitlines()]
SENTENCES = [line.lower().split() for line in LINES]


@pytest.fixture(autouse=True)
def _link_examples_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(EXAMPLES)


def run_example(name):
    """Run the example `name` and return its output pairs, with unparsed keys and JSON-decoded values."""
    header = re.sub(r"\\\n#?", " ", (EXAMPLES / name).read_text())
    run_cli(*shlex.split(re.search(r"podfold (run .*)", header)[1]))
    rows = [line.partition("\t") for text in read_parts().values() for line in text.splitlines()]
    return [(key, json.loads(value or "null")) for key, _, value in rows]


def parse_tuple_keys(pairs):
    return {tuple(json.loads(key)): value for key, value in pairs}


def read_csv_rows(name):
    return list(csv.DictReader((EXAMPLES / "data" / name).read_text("utf-8").splitlines()))


def count_cooccurrences():
    return Counter(
        (word, neighbour)
        for words in SENTENCES
        for i, word in enumerate(words)
        for j, neighbour in enumerate(words)
        if i != j
    )


@pytest.mark.parametrize("name", ["wordcount.py", "wordcount_batches.py", "awk/words.awk"])
def test_word_count(name):
    assert sorted(run_example(name)) == sorted(WORD_COUNTS.items())


def test_count_word():
    assert run_example("count_word.py") == [("Waterloo", WORD_COUNTS["Waterloo"])]
    assert list(read_parts()) == ["part-00000"]


def test_inverted_index():
    words = {word.lower() for word in WORD_COUNTS}
    index = {word: sorted(name for name in TEXTS if word in TEXTS[name].lower().split()) for word in words}
    assert dict(run_example("inverted_index.py")) == index


@pytest.mark.parametrize("name", ["reduce_side_join.py", "map_side_join.py"])
def test_join(name):
    assert dict(run_example(name)) == {
        order["order"]: {"name": customer["name"], "amount": float(order["amount"])}
        for order in read_csv_rows("shop/orders.csv")
        for customer in read_csv_rows("shop/customers.csv")
        if order["customer"] == customer["customer"]
    }


def test_sessions():
    clicks = map(json.loads, (EXAMPLES / "data/clicks.jsonl").read_text().splitlines())
    times = defaultdict(list)
    for click in sorted(clicks, key=lambda click: click["time"]):
        times[click["user"]].append(click["time"])
    expected = []
    for user, user_times in sorted(times.items()):
        seconds = np.array(
            [(datetime.fromisoformat(time) - datetime.min).total_seconds() for time in user_times]
        )
        for session in np.split(user_times, np.flatnonzero(np.diff(seconds) > 1800) + 1):
            expected.append((user, {"start": session[0], "end": session[-1], "clicks": len(session)}))
    assert sorted(run_example("sessions.py"), key=lambda pair: pair[0]) == expected


def test_total_sort():
    assert [line for line, _ in run_example("total_sort.py")] == sorted(LINES)
    assert sum(map(bool, read_parts().values())) == 3


def test_cooccurrence_by_pairs():
    assert parse_tuple_keys(run_example("cooccurrence_pairs.py")) == count_cooccurrences()


def test_cooccurrence_by_stripes():
    stripes = run_example("cooccurrence_stripes.py")
    assert {
        (word, neighbour): count for word, stripe in stripes for neighbour, count in stripe.items()
    } == count_cooccurrences()


def test_relative_frequencies():
    bigrams = [pair for words in SENTENCES for pair in pairwise(words)]
    first_word_counts = Counter(word for word, _ in bigrams)
    frequencies = {pair: count / first_word_counts[pair[0]] for pair, count in Counter(bigrams).items()}
    assert parse_tuple_keys(run_example("relative_frequencies.py")) == pytest.approx(frequencies)


def test_pagerank():
    links = [line.split() for line in (EXAMPLES / "data/links.txt").read_text().splitlines()]
    pages = sorted({page for link in links for page in link})
    transitions = np.array([[float([source, target] in links) for target in pages] for source in pages])
    transitions[transitions.sum(axis=1) == 0] = 1
    transitions = 0.85 * transitions / transitions.sum(axis=1, keepdims=True) + 0.15 / len(pages)
    ranks = np.full(len(pages), 1 / len(pages)) @ np.linalg.matrix_power(transitions, 10)
    assert dict(run_example("pagerank.py")) == pytest.approx(dict(zip(pages, ranks, strict=True)))


def test_kmeans_ends_with_each_centroid_at_the_mean_of_its_points():
    points = np.array([[float(row["x"]), float(row["y"])] for row in read_csv_rows("points.csv")])
    centroids = np.array([centroid for _, centroid in run_example("kmeans.py")])
    nearest = np.linalg.norm(points[:, None] - centroids, axis=2).argmin(axis=1)
    assert centroids == pytest.approx(
        np.array([points[nearest == cluster].mean(axis=0) for cluster in range(3)])
    )
    assert Counter(nearest) == {0: 12, 1: 12, 2: 12}
