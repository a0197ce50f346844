"""Measures the time per record of every example and every format once, to reveal outliers.

python -m benchmarks.record_cost
"""

import bz2
import gzip
import json
import lzma
import shutil
from compression import zstd
from pathlib import Path

from benchmarks.datasets import BENCHMARK_DIRECTORY, ensure_dataset
from benchmarks.peers.engines import build_podfold_command, time_command

EXAMPLES = Path(__file__).parents[1] / "examples"
OUTPUT_DIRECTORY = BENCHMARK_DIRECTORY / "output"
AWK_FLAGS = [
    f"--{role}=awk -f {EXAMPLES}/awk/{name}.awk" for role, name in [("mapper", "words"), ("reducer", "sum")]
]


def measure_job(title: str, input_path: Path, *arguments: str | Path) -> None:
    """Run `podfold run` with `arguments` on `input_path`, and print its table row under `title`."""
    shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)
    seconds = time_command(*build_podfold_command(input_path, OUTPUT_DIRECTORY, *arguments))
    counters = json.loads((OUTPUT_DIRECTORY / "_SUCCESS").read_text())["counters"]
    record_count = max(counters.get(f"podfold.{name}_records", 0) for name in ("input", "map_output"))
    print(
        f"| {title} | {record_count:,} | {seconds:.2f} s | {seconds / record_count * 1e6:.2f} µs |",
        flush=True,
    )


def measure_examples() -> None:
    text, shop = ensure_dataset("words", 0.1), ensure_dataset("shop")
    for name in ("wordcount", "wordcount_batches", "inverted_index", "cooccurrence_pairs"):
        measure_job(name, text, EXAMPLES / f"{name}.py")
    for name in ("cooccurrence_stripes", "relative_frequencies"):
        measure_job(name, text, EXAMPLES / f"{name}.py")
    measure_job("awk", text, *AWK_FLAGS)
    for name in ("count_word", "total_sort"):
        measure_job(name, ensure_dataset("words"), EXAMPLES / f"{name}.py")
    measure_job("reduce_side_join", shop, EXAMPLES / "reduce_side_join.py")
    measure_job(
        "map_side_join", shop / "orders.csv", EXAMPLES / "map_side_join.py", "--file", shop / "customers.csv"
    )
    measure_job("sessions", ensure_dataset("clicks"), EXAMPLES / "sessions.py")
    measure_job("kmeans", ensure_dataset("points"), EXAMPLES / "kmeans.py")
    measure_job("pagerank", ensure_dataset("edges"), EXAMPLES / "pagerank.py")


def measure_formats() -> None:
    read_job, copy_job = BENCHMARK_DIRECTORY / "reads.py", BENCHMARK_DIRECTORY / "copies.py"
    # The mapper must use `value`, or projection would skip every field.
    read_job.write_text("def mapper(key, value): len(value)")
    copy_job.write_text("def mapper(key, value): yield None, value")
    for name in ("jsonl", "csv", "parquet"):
        measure_job(f"read {name}", ensure_dataset(f"events-{name}"), read_job)
    events = ensure_dataset("events-jsonl")
    measure_job("read text", events, read_job, "--input-format", "text")
    for extension, module, level in [("gz", gzip, 1), ("bz2", bz2, 1), ("xz", lzma, None), ("zst", zstd, 1)]:
        directory = BENCHMARK_DIRECTORY / "data" / f"events-{extension}"
        directory.mkdir(exist_ok=True)
        for path in ensure_dataset("events-jsonl", 0.1).iterdir():
            if not (compressed_path := directory / f"{path.stem}.{extension}").exists():
                compressed_path.write_bytes(module.compress(path.read_bytes() * 3, *filter(None, [level])))
        measure_job(f"read text, {extension}", directory, read_job)
    for options in ("text", "jsonl", "parquet", "jsonl --compression gzip", "jsonl --compression zstd"):
        measure_job(f"copy jsonl to {options}", events, copy_job, "--output-format", *options.split())


if __name__ == "__main__":
    print("| Job | Records or pairs | Time | Per record |\n|---|--:|--:|--:|")
    measure_examples()
    measure_formats()
