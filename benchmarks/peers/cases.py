"""The benchmark cases, each of which is a row of the result table."""

from typing import NamedTuple


class Peer(NamedTuple):
    engine: str
    job: str
    goal: float  # The target speed-up of podfold over this peer.


class Case(NamedTuple):
    name: str
    title: str
    dataset: str
    job: str
    peers: list[Peer]
    comparison: str = "lines"


RDD, DATAFRAME, DASK, DUCKDB, PIPELINE = (
    "PySpark RDD",
    "PySpark DataFrame",
    "Dask bag",
    "DuckDB",
    "awk, sort, awk",
)


def _build_spark_and_dask_peers(job: str, dask_job: str | None = None) -> list[Peer]:
    return [Peer(RDD, job, 2), Peer(DASK, dask_job or job, 2)]


SUM_JOB = "jobs/words_sum.py"
CASES = [
    Case(
        "words",
        "Word count, Python reducer",
        "words",
        "jobs/words_reducer.py",
        _build_spark_and_dask_peers("count_words", "count_words_foldby"),
    ),
    Case("sum", "Word count, `Sum()`", "words", SUM_JOB, _build_spark_and_dask_peers("count_words")),
    Case("index", "Inverted index", "documents", "jobs/index.py", _build_spark_and_dask_peers("build_index")),
    Case(
        "jsonl",
        "Sums by user, JSON Lines",
        "events-jsonl",
        "jobs/sums.py",
        _build_spark_and_dask_peers("sum_jsonl"),
    ),
    Case("csv", "Sums by user, CSV", "events-csv", "jobs/sums.py", _build_spark_and_dask_peers("sum_csv")),
    Case(
        "parquet",
        "Sums by user, Parquet",
        "events-parquet",
        "jobs/sums.py",
        _build_spark_and_dask_peers("sum_parquet"),
    ),
    Case("sort", "Total sort", "records", "jobs/sort.py", [Peer(RDD, "sort_records", 5)], "ordered"),
    Case("join", "Join", "orders", "jobs/join.py", [Peer(RDD, "join_orders", 2)]),
    Case("pagerank", "PageRank", "graph", "jobs/pagerank.py", [Peer(RDD, "compute_pagerank", 2)], "floats"),
    Case(
        "batches",
        "Word count, `batch_mapper`",
        "words",
        "jobs/words_batches.py",
        [Peer(DATAFRAME, "count_words_dataframe", 2), Peer(DUCKDB, "count_words", 0.5)],
    ),
    Case("awk", "Word count, Streaming with awk", "words", "awk", [Peer(PIPELINE, "count_words", 1)]),
    Case(
        "files", "10,000 small files", "small-files", SUM_JOB, [Peer(DASK, "count_words_in_small_files", 2)]
    ),
    Case("tiny", "A 1 KB job", "tiny", SUM_JOB, [Peer(DASK, "count_words", 1 / 1.5)]),
]
