"""The jobs in Dask bag: `dask_jobs.py JOB INPUT OUTPUT`."""

import csv
import json
import os
import sys
from operator import add, itemgetter
from pathlib import Path

import dask
import dask.bag as db


def read_lines(directory):
    """Read one block per core, which is faster than two or four. Dask distributes the remaining bytes."""
    [path] = directory.iterdir()
    return db.read_text(path, blocksize=max(path.stat().st_size // os.process_cpu_count(), 2**20))


def count_words_foldby(directory):
    return read_lines(directory).map(str.split).flatten().foldby(str, lambda total, _: total + 1, 0, add, 0)


def count_words(directory):
    return read_lines(directory).map(str.split).flatten().frequencies()


def count_words_in_small_files(directory):
    return db.read_text(directory / "*", files_per_partition=2500).map(str.split).flatten().frequencies()


def build_index(directory):
    def emit_postings(line):
        number, text = line.split("\t")
        document = int(number)
        return [(word, document) for word in set(text.split())]

    def group_postings(pairs):
        documents = {}
        for word, document in pairs:
            documents.setdefault(word, []).append(document)
        return documents

    def merge_postings(parts):
        documents = {}
        for part in parts:
            for word, partition_documents in part.items():
                documents.setdefault(word, []).extend(partition_documents)
        return [(word, sorted(document_ids)) for word, document_ids in documents.items()]

    return (
        read_lines(directory)
        .map(emit_postings)
        .flatten()
        .reduction(group_postings, merge_postings, split_every=False)
    )


def sum_bytes_by_user(events):
    return events.foldby(itemgetter("user"), lambda total, event: total + int(event["bytes"]), 0, add, 0)


def sum_jsonl(directory):
    return sum_bytes_by_user(db.read_text(directory / "*").map(json.loads))


def sum_csv(directory):
    return sum_bytes_by_user(db.read_text(directory / "*").map_partitions(csv.DictReader))


def sum_parquet(directory):
    def read_rows(path):
        import pyarrow.parquet

        return pyarrow.parquet.ParquetFile(path).read().to_pylist()

    return sum_bytes_by_user(
        db.from_sequence(sorted(directory.iterdir()), partition_size=1).map(read_rows).flatten()
    )


if __name__ == "__main__":
    job, input_directory, output_directory = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    # By default a worker takes six partitions at once, which would leave the other cores idle.
    with dask.config.set(chunksize=1):
        pairs = globals()[job](input_directory).compute()
    output_directory.mkdir()
    (output_directory / "part-0").write_text("".join(f"{key}\t{value}\n" for key, value in pairs))
