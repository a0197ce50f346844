"""Functions that run one job on one engine, and return the wall time in seconds."""

import contextlib
import functools
import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.datasets import BENCHMARK_DIRECTORY

PACKAGE_DIRECTORY = Path(__file__).parent
PEER_REQUIREMENTS = ("pyspark", "dask[bag]", "duckdb", "pyarrow")

AWK_MAPPER = r"""awk '{for (i = 1; i <= NF; i++) print $i "\t1"}'"""
AWK_REDUCER = r"""awk -F'\t' '$1 "" != key {if (NR > 1) print key "\t" n; key = $1 ""; n = 0} {n += $2}
END {if (NR) print key "\t" n}'"""


def time_command(*command: str | Path) -> float:
    start_time = time.perf_counter()
    subprocess.run(command, check=True)
    return time.perf_counter() - start_time


@functools.cache
def ensure_peer_interpreter() -> Path:
    """Return the Python of the peers' virtual environment, which is separate to avoid version conflicts."""
    directory = BENCHMARK_DIRECTORY / "peers"
    if not (directory / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", directory], check=True)
        subprocess.run(
            [directory / "bin/python", "-m", "pip", "install", "--quiet", *PEER_REQUIREMENTS], check=True
        )
        (directory / "installed").touch()
    return directory / "bin/python"


def build_podfold_command(
    input_path: Path | str, output_directory: Path | str, *arguments: str | Path
) -> list[str | Path]:
    return [
        Path(sys.executable).with_name("podfold"),
        "run",
        *arguments,
        "-i",
        input_path,
        "-o",
        output_directory,
        "--quiet",
    ]


def run_podfold(job: str, input_path: Path, output_directory: Path) -> float:
    code_arguments = (
        ["--mapper", AWK_MAPPER, "--reducer", AWK_REDUCER] if job == "awk" else [str(PACKAGE_DIRECTORY / job)]
    )
    return time_command(*build_podfold_command(input_path, output_directory, *code_arguments))


def run_peer_script(engine: str, job: str, input_path: Path, output_directory: Path) -> float:
    return time_command(
        ensure_peer_interpreter(),
        PACKAGE_DIRECTORY / f"peer_jobs/{engine}_jobs.py",
        job,
        input_path,
        output_directory,
    )


def run_pipeline(job: str, input_path: Path, output_directory: Path) -> float:
    output_directory.mkdir()
    files, part = shlex.join(map(str, input_path.iterdir())), shlex.quote(str(output_directory / "part-0"))
    return time_command("sh", "-c", f"{AWK_MAPPER} {files} | LC_ALL=C sort | {AWK_REDUCER} > {part}")


class SparkEngine:
    """Runs all jobs in one Spark session, whose start-up time is excluded from the measurements."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack = stack

    @functools.cached_property
    def _process(self) -> subprocess.Popen[str]:
        variables = {"PYSPARK_PYTHON": str(ensure_peer_interpreter()), "SPARK_LOCAL_IP": "127.0.0.1"}
        process = subprocess.Popen(
            [ensure_peer_interpreter(), PACKAGE_DIRECTORY / "peer_jobs/spark_jobs.py"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stack.enter_context((BENCHMARK_DIRECTORY / "spark.log").open("w")),
            env=os.environ | variables,
            text=True,
        )
        return self._stack.enter_context(process)

    def __call__(self, job: str, input_path: Path, output_directory: Path) -> float:
        print(json.dumps([job, str(input_path), str(output_directory)]), file=self._process.stdin, flush=True)
        if not (seconds := self._process.stdout.readline()):
            raise SystemExit(
                f"PySpark failed. It needs Java 17 or later; see {BENCHMARK_DIRECTORY / 'spark.log'}."
            )
        return float(seconds)
