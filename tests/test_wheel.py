import subprocess
import sys
import sysconfig
import venv
from collections import Counter

from tests.cli_helpers import REPOSITORY, read_output_lines


def test_the_wheel_counts_words_outside_the_checkout(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    offline_flags = ["--no-deps", "--no-index"]
    subprocess.check_call([*pip, "wheel", *offline_flags, "--no-build-isolation", "-w", tmp_path, REPOSITORY])
    venv.create(tmp_path / "venv", symlinks=True)
    python_flags = ["--python", tmp_path / "venv/bin/python"]
    subprocess.check_call(
        [*pip, *python_flags, "install", *offline_flags, "--no-compile", *tmp_path.glob("*.whl")]
    )
    # Reuse this environment's dependencies. That does not expose the checkout: it is on sys.path only through
    # a .pth file in that directory, and Python does not process .pth files recursively.
    (site_packages,) = tmp_path.glob("venv/lib/python*/site-packages")
    (site_packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))

    job_path, input_directory = REPOSITORY / "examples/wordcount.py", REPOSITORY / "examples/data/text"
    subprocess.check_call(
        [tmp_path / "venv/bin/podfold", "run", job_path, "-i", input_directory, "-o", "out"], cwd=tmp_path
    )
    counts = Counter(word for path in input_directory.iterdir() for word in path.read_text().split())
    assert read_output_lines(tmp_path / "out") == sorted(f"{word}\t{count}" for word, count in counts.items())
    assert {path.suffix for path in (site_packages / "podfold/report").rglob("*")} >= {".py", ".html"}
