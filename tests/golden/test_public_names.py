"""Every public name of 0.1.0 still exists."""

from tests.golden.files import load_json
from tests.golden.public_names import collect_public_names, collect_string_literals


def test_no_public_name_is_removed():
    current_names = collect_public_names() | {"string_literals": collect_string_literals()}
    for surface, expected_names in load_json("public_names.json").items():
        assert expected_names
        assert set(expected_names).difference(current_names[surface]) == set(), surface
