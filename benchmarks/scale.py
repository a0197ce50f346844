"""Measures time and memory by input size and worker count, and on extreme data.

python -m benchmarks.scale
"""

import contextlib
import shutil
import statistics
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.datasets import BENCHMARK_DIRECTORY, ensure_dataset
from benchmarks.peers.engines import PACKAGE_DIRECTORY, build_podfold_command

WORD_COUNT = PACKAGE_DIRECTORY / "jobs/words_sum.py"
OUTPUT_DIRECTORY = BENCHMARK_DIRECTORY / "output"
MIB = 2**20

# Title -> (job source, expected output record count). Each job runs on 20 input lines.
EXTREME_JOBS = {
    "One key with 2 GB of values": (
        "def mapper(_, line):\n for n in range(100_000): yield 'key', f'{n:01000}'\n"
        "def reducer(key, values): yield key, sum(map(len, values))",
        1,
    ),
    "20 million distinct keys": (
        "def mapper(offset, _):\n for n in range(1_000_000): yield f'{n * 7919 % 1_000_003}-{offset}', 1\n"
        "import podfold; reducer = podfold.Sum()",
        20_000_000,
    ),
    "200 values of 10 MB": (
        "def mapper(offset, _):\n for n in range(10): yield offset + n, bytes([n]) * 10_000_000\n"
        "def reducer(key, values):\n for value in values: yield key, len(value)",
        200,
    ),
    "20 million pairs from one record": (
        "def mapper(offset, _):\n for n in range(0 if offset else 20_000_000): yield n % 1000, (n, 0.5)\n"
        "def reducer(key, values): yield key, sum(1 for _ in values)",
        1000,
    ),
}


class Measurement(NamedTuple):
    seconds: float
    peak_mib: float  # Of the largest process.


def measure_job(input_path: Path, *arguments: str | Path) -> Measurement:
    """Run `podfold run` with `arguments` on `input_path`, and return its wall time and peak RSS."""
    shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)
    start_time, peak_bytes = time.perf_counter(), 0
    with psutil.Popen(build_podfold_command(input_path, OUTPUT_DIRECTORY, *arguments)) as process:
        while True:
            with contextlib.suppress(psutil.NoSuchProcess, OSError):
                peak_bytes = max([peak_bytes, *map(read_peak_rss_bytes, process.children(recursive=True))])
            with contextlib.suppress(psutil.TimeoutExpired):
                if exit_status := process.wait(0.1):
                    raise subprocess.CalledProcessError(exit_status, process.args)
                return Measurement(time.perf_counter() - start_time, peak_bytes / MIB)


def read_peak_rss_bytes(process: psutil.Process) -> int:
    """Return the kernel's VmHWM of `process`, which includes peaks between two samples."""
    fields = Path(f"/proc/{process.pid}/status").read_text().split()
    return int(fields[fields.index("VmHWM:") + 1]) * 1024 if "VmHWM:" in fields else 0


def measure_median(input_path: Path, *arguments: str | Path) -> Measurement:
    return Measurement(
        *map(statistics.median, zip(*(measure_job(input_path, *arguments) for _ in range(3)), strict=True))
    )


def print_row(title: str, measurement: Measurement) -> None:
    print(f"| {title} | {measurement.seconds:.1f} s | {measurement.peak_mib:.0f} MiB |", flush=True)


def main() -> None:
    print("| Run | Time | Largest process |\n|---|--:|--:|")
    print_row(
        "Word count, 200 MB, one worker",
        measure_median(ensure_dataset("words"), WORD_COUNT, "--workers", "1"),
    )
    print_row(
        "Word count, 200 MB, two workers",
        measure_median(ensure_dataset("words"), WORD_COUNT, "--workers", "2"),
    )
    print_row(
        "Word count, 2 GB, two workers",
        measure_job(ensure_dataset("words", 10), WORD_COUNT, "--workers", "2"),
    )

    input_path, job_path = BENCHMARK_DIRECTORY / "lines.txt", BENCHMARK_DIRECTORY / "extreme.py"
    input_path.write_text("one line of twenty\n" * 20)
    for title, (code, expected_record_count) in EXTREME_JOBS.items():
        job_path.write_text(code)
        measurement = measure_job(
            input_path, job_path, "--memory", "256Mi", "--split-size", "95", "--partitions", "2"
        )
        record_count = sum(part.read_bytes().count(b"\n") for part in OUTPUT_DIRECTORY.glob("part-*"))
        if record_count != expected_record_count:
            raise SystemExit(f"{title}: expected {expected_record_count} output records, got {record_count}.")
        print_row(f"{title}, `--memory 256Mi`", measurement)


if __name__ == "__main__":
    main()
