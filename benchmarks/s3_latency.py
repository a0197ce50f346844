"""Times the 200 MB word count on S3, with and without 50 ms added to each request.

    tests/lab/lab run .venv/bin/pytest benchmarks/s3_latency.py -s

This is a pytest module so that it can use the fixtures of tests/cluster.
"""

import time

import pytest

from benchmarks.datasets import ensure_dataset
from tests.cli_helpers import REPOSITORY, run_cli

pytest_plugins = ["tests.cluster.conftest"]

DELAYS_SECONDS = (0, 0.05)
ROUND_COUNT = 3


@pytest.mark.timeout(1800)
def test_latency(s3, bucket, proxy):
    s3.upload_file(ensure_dataset("words") / "words.txt", bucket.name, "in/words.txt")
    job = REPOSITORY / "examples" / "wordcount.py"
    durations_by_delay = {delay: [] for delay in DELAYS_SECONDS}
    checksums = set()
    for number, delay in enumerate(DELAYS_SECONDS * ROUND_COUNT):
        proxy.delay_seconds = delay
        start_time = time.perf_counter()
        run_cli("run", job, "-i", bucket.build_url("in"), "-o", bucket.build_url(f"out{number}"))
        durations_by_delay[delay].append(time.perf_counter() - start_time)
        checksums.add(tuple(file["checksum"] for file in bucket.read_success_marker(f"out{number}")["files"]))
    assert len(checksums) == 1

    for delay, durations in durations_by_delay.items():
        print(
            f"\n{delay * 1000:3.0f} ms added: " + ", ".join(f"{seconds:.2f} s" for seconds in durations),
            end="",
        )
    best_without_delay, best_with_delay = map(min, durations_by_delay.values())
    print(f"\nratio of the best times: {best_with_delay / best_without_delay:.2f}x")
