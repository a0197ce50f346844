"""Runs the manual's code blocks and checks its links.

A page's blocks run in order, in one directory with a copy of `examples/`. A directive precedes a block:
`<!-- run -->` runs it, and for a `console` block compares its stdout; `<!-- file: NAME -->` saves it.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli_helpers import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
CODE_BLOCK_PATTERN = re.compile(
    r"(?ms)^(?:<!-- (?P<directive>run|file: \S+) -->\n)?```(?P<language>\w*)\n(?P<text>.*?)^```$"
)


def run_command(*command):
    """Run `command`, assert that it succeeds, and return its stdout."""
    result = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stderr
    return result.stdout


def check_block(page, directive, language, text):
    if language == "python":
        compile(text, page.name, "exec")
    if directive.startswith("file: "):
        Path(directive.removeprefix("file: ")).write_text(text, encoding="utf-8")
    elif directive and language == "console":
        for command, expected in re.findall(r"(?m)^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", text):
            assert run_command("sh", "-ec", command).split() == expected.split(), command
    elif directive:
        run_command(*([sys.executable, "-c"] if language == "python" else ["sh", "-ec"]), text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_resolve(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    shutil.copytree(REPOSITORY / "examples", "examples")
    text = page.read_text("utf-8")
    for block in CODE_BLOCK_PATTERN.findall(text):
        check_block(page, *block)
    links = re.findall(r"\]\((?!\w+:)([^)#]+)", CODE_BLOCK_PATTERN.sub("", text))
    assert [link for link in links if not (page.parent / link).exists()] == []
