"""Running kubectl, Helm and the repository's scripts."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_command(*command, input=None, check=True):  # noqa: A002 - the name that subprocess uses
    """Run `command` in the repository root and return its CompletedProcess. With `check`, assert success."""
    result = subprocess.run(command, cwd=ROOT, input=input, capture_output=True, text=True)
    assert not check or result.returncode == 0, f"{command} failed:\n{result.stdout}{result.stderr}"
    return result
