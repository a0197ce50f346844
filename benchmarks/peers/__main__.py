"""Times each case on podfold and its peers in turn, compares their output, and prints a Markdown table."""

import argparse
import contextlib
import functools
import hashlib
import math
import shutil
import statistics
from collections.abc import Callable
from pathlib import Path

from benchmarks.datasets import BENCHMARK_DIRECTORY, ensure_dataset
from benchmarks.peers import cases, engines
from benchmarks.peers.cases import CASES, Case

type Engine = Callable[[str, Path, Path], float]

# Every engine first runs each job on this fraction of the data, to warm up Spark's JVM and the caches.
WARM_UP_SCALE = 0.1


def summarize_output(output_directory: Path, comparison: str) -> object:
    """Return a comparable summary of the part files in `output_directory`, in the mode `comparison`."""
    text = b"".join(path.read_bytes() for path in sorted(output_directory.glob("part-*")))
    if comparison == "floats":
        return {key: float(value) for key, value in map(bytes.split, text.splitlines())}
    if comparison == "lines":
        # Python's repr of a list has a space after each comma, and compact JSON does not.
        text = b"\n".join(sorted(text.replace(b", ", b",").splitlines()))
    return hashlib.sha256(text).digest()


def are_summaries_equal(left: object, right: object) -> bool:
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(math.isclose(left[key], right[key]) for key in left)
    return left == right


def measure_case(case: Case, engine_jobs: list[tuple[Engine, str]], run_count: int) -> list[float]:
    """Return the median seconds of each of `engine_jobs` over `run_count` runs. Exit if outputs differ."""
    output_directory = BENCHMARK_DIRECTORY / "output"
    durations: list[list[float]] = [[] for _ in engine_jobs]
    for scale in [WARM_UP_SCALE] + [1] * run_count:
        input_path, summaries = ensure_dataset(case.dataset, scale), []
        for engine_durations, (engine, job) in zip(durations, engine_jobs, strict=True):
            shutil.rmtree(output_directory, ignore_errors=True)
            engine_durations.append(engine(job, input_path, output_directory))
            summaries.append(summarize_output(output_directory, case.comparison))
        if not all(are_summaries_equal(summaries[0], summary) for summary in summaries):
            raise SystemExit(f"{case.title}: the engines' outputs differ.")
    return [statistics.median(engine_durations[1:]) for engine_durations in durations]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("only", nargs="*", choices=[case.name for case in CASES], help="default: every case")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()

    print("| Job | podfold | Peer | Peer time | Speed-up | Goal |\n|---|--:|---|--:|--:|---|")
    with contextlib.ExitStack() as stack:
        spark = engines.SparkEngine(stack)
        peers: dict[str, Engine] = {
            cases.RDD: spark,
            cases.DATAFRAME: spark,
            cases.DASK: functools.partial(engines.run_peer_script, "dask"),
            cases.DUCKDB: functools.partial(engines.run_peer_script, "duckdb"),
            cases.PIPELINE: engines.run_pipeline,
        }
        for case in (case for case in CASES if case.name in options.only or not options.only):
            engine_jobs = [
                (engines.run_podfold, case.job),
                *((peers[peer.engine], peer.job) for peer in case.peers),
            ]
            podfold_seconds, *peer_seconds = measure_case(case, engine_jobs, options.runs)
            for peer, seconds in zip(case.peers, peer_seconds, strict=True):
                goal_status = "met" if seconds / podfold_seconds >= peer.goal else "**missed**"
                print(
                    f"| {case.title} | {podfold_seconds:.2f} s | {peer.engine} | {seconds:.2f} s "
                    f"| {seconds / podfold_seconds:.2f}x | {peer.goal:.2g}x, {goal_status} |",
                    flush=True,
                )


main()
