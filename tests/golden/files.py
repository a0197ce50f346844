"""Access to the golden files."""

import json
from pathlib import Path

JOBS_DIRECTORY = Path(__file__).parent / "jobs"
GOLDEN_DIRECTORY = Path(__file__).parent / "0.1.0"


def load_json(name):
    return json.loads((GOLDEN_DIRECTORY / name).read_bytes())


def assert_contains(actual, expected, path="$"):
    """Assert that two JSON values are equal, except that each dict in `actual` may have additional keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{path}.{key} is missing"
            assert_contains(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        # A positional struct may gain trailing fields, which are empty when decoded from a golden file.
        assert len(actual) >= len(expected), path
        assert all(value in ([], ()) for value in actual[len(expected) :]), path
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, f"{path}[{index}]")
    else:
        assert actual == expected, path
