import subprocess
import sys

import pytest

from podfold.cli.app import COMMANDS, build_app
from tests.cli_helpers import WORD_COUNT, write_file

SLOW_MODULES = {"aiohttp", "boto3", "kubernetes", "numpy", "pyarrow", "yaml"}


def list_imports(*arguments):
    """Return the modules that the `podfold` command with `arguments` imports."""
    command = [sys.executable, "-X", "importtime", "-m", "podfold", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {line.rpartition("|")[2].strip() for line in log.splitlines()}


@pytest.mark.parametrize("command", [[], ["run"], ["submit"], ["cat"], ["report"]])
def test_help_imports_no_slow_library(command):
    assert list_imports(*command, "--help") & SLOW_MODULES == set()


def test_run_and_cat_of_text_import_slow_libraries_only_in_child_processes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = write_file("job.py", WORD_COUNT)
    assert list_imports("run", job, "-i", job, "-o", "out") & {"rich", *SLOW_MODULES} == set()
    assert list_imports("cat", "out") & SLOW_MODULES == set()


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)], ids=str)
def test_every_help_page_has_an_example(command, capsys):
    build_app(full_help_commands=command)([*command, "--help"])
    assert f"    podfold {''.join(command)}" in capsys.readouterr().out


def test_bash_completes_commands_flags_and_choices():
    script = build_app().generate_completion(shell="bash")
    function_name = script.split("complete -F ")[1].split()[0]

    def list_completions(*words):
        completion_command = (
            f'COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); {function_name}; echo "${{COMPREPLY[@]}}"'
        )
        return subprocess.check_output(
            ["bash", "-c", f"{script}\n{completion_command}", "-", "podfold", *words], text=True
        )

    assert list_completions("da") == "dashboard\n"
    assert list_completions("run", "--overw") == "--overwrite\n"
    assert list_completions("run", "--compression", "z") == "zstd\n"


@pytest.mark.parametrize(
    ("modules", "forbidden_modules"),
    [
        ("podfold.cli.pod, podfold.coordinator.main, podfold.storage.s3.store", {"kubernetes", "pyarrow"}),
        ("podfold.cli.cat_command", {"podfold.client", "podfold.cluster"}),
        ("podfold.cli.run_command", {"podfold.cluster"}),
        ("podfold.cli.cluster_display, podfold.cluster.packaging, podfold.report.page", {"kubernetes"}),
    ],
    ids=["coordinator", "cat", "run", "offline"],
)
def test_entry_point_imports_no_unused_package(modules, forbidden_modules):
    script = f"import sys, {modules}; print(*sys.modules)"
    assert (
        set(subprocess.check_output([sys.executable, "-c", script], text=True).split()) & forbidden_modules
        == set()
    )
