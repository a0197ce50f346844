"""Glob patterns: matching with directory pruning, and brace expansion."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import pairwise

from podfold.common.errors import JobError

_WILDCARD = re.compile(r"[*?[]")
_CHARACTER_CLASS = re.compile(r"\[([!^]?+)(.[^]]*\])")
_MAX_BRACE_EXPANSIONS = 10_000
_ANY_DEPTH = "**"
_HIDDEN_PREFIXES = ("_", ".")


class Glob:
    """A `PathFilter` for the files that match a pattern, and all files in the directories that match it.

    `components` is the pattern split at `/`. Wildcards do not match hidden names. An empty pattern selects
    every file that is not hidden.
    """

    def __init__(self, components: Sequence[str] = ()) -> None:
        self._components = (*components, _ANY_DEPTH)
        self.prefix = _WILDCARD.split(self._components[0])[0]
        # The matcher is an NFA whose state is the index of the next pattern component to match.
        self._states_by_directory = {"": self._add_empty_matches({0})}

    def may_contain_matches(self, directory: str) -> bool:
        return bool(self._get_directory_states(directory))

    def matches(self, file: str) -> bool:
        return len(self._components) in self._compute_states(file)

    def _get_directory_states(self, directory: str) -> set[int]:
        if directory not in self._states_by_directory:
            self._states_by_directory[directory] = self._compute_states(directory)
        return self._states_by_directory[directory]

    def _compute_states(self, path: str) -> set[int]:
        """Return the states that are reachable after all components of `path`."""
        directory, _, name = path.rpartition("/")
        states = set()
        components = self._components
        for index in self._get_directory_states(directory):
            if index < len(components) and _matches_component(name, components[index]):
                states.add(index if components[index] == _ANY_DEPTH else index + 1)
        return self._add_empty_matches(states)

    def _add_empty_matches(self, states: set[int]) -> set[int]:
        """Add to `states` those that are reachable if a `**` matches no component, and return it."""
        for index, component in enumerate(self._components):
            if component == _ANY_DEPTH and index in states:
                states.add(index + 1)
        return states


def split_glob(url: str) -> tuple[str, Glob] | None:
    """Split `url` into the directory above its first wildcard and a glob. Return None if it has none."""
    first_link, separator, other_links = url.partition("::")
    scheme, slashes, path = first_link.rpartition("://")
    components = path.split("/")
    for depth, component in enumerate(components):
        if _WILDCARD.search(component):
            directory = scheme + slashes + "/".join(components[:depth]) + separator + other_links
            return directory or "/", Glob(components[depth:])
    return None


def expand_braces(pattern: str) -> list[str]:
    """Return `pattern` once for each combination of the alternatives in its `{a,b}` groups.

    A group also expands to its literal text, since a directory's name may contain braces.
    """
    open_groups: list[list[int]] = []  # The indexes of each group's opening brace and commas.
    first_group: list[int] = []
    for index, character in enumerate(pattern):
        if character == "{":
            open_groups.append([index])
        elif character == "," and open_groups:
            open_groups[-1].append(index)
        elif character == "}" and open_groups and len(group := open_groups.pop()) > 1:
            first_group = min(first_group or [index], [*group, index])
    if not first_group:
        return [pattern]
    start, end = first_group[0], first_group[-1] + 1
    alternatives = [pattern[start:end]]
    for left, right in pairwise(first_group):
        alternatives += expand_braces(pattern[left + 1 : right])
    suffixes = expand_braces(pattern[end:])
    if len(alternatives) * len(suffixes) > _MAX_BRACE_EXPANSIONS:
        raise JobError(
            f"The braces in {pattern!r:.200} expand to over {_MAX_BRACE_EXPANSIONS:,} paths. "
            "Replace some of them with `*` or `[a-z]`."
        )
    return [pattern[:start] + alternative + suffix for alternative in alternatives for suffix in suffixes]


@lru_cache
def _convert_to_fnmatch(component: str) -> str:
    """Rewrite the negation `[^a]` as `[!a]`, the only syntax that fnmatch supports."""
    return _CHARACTER_CLASS.sub(lambda match: ("[!" if match[1] else "[") + match[2], component)


def _matches_component(name: str, component: str) -> bool:
    if name.startswith(_HIDDEN_PREFIXES) and not component.startswith(name[0]):
        return False
    # Also compare literally, since a name may contain brackets, particularly the working directory's.
    return component in (_ANY_DEPTH, name) or fnmatchcase(name, _convert_to_fnmatch(component))
