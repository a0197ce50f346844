"""`enter_workspace` changes a process irreversibly, so each test calls it in a subprocess."""

import subprocess
import sys

import msgspec
import pytest

from podfold.common.errors import RefusedError
from podfold.job import workspace
from podfold.job.bundle import build_bundle
from tests.job.spec_builders import build_spec
from tests.job.wheels import write_wheel

MAPPER = "def mapper(key, value): yield key, value\n"

LOAD_SCRIPT = """
import sys, msgspec, pathlib, podfold
from podfold.job import loading, workspace
from podfold.schema.spec import JobSpec
spec = msgspec.json.decode(sys.argv[1], type=JobSpec)
workspace.enter_workspace(spec, pathlib.Path(sys.argv[2]))
try:
    loading.load_program(spec)
except podfold.RefusedError as error:
    print(error)
"""


@pytest.fixture
def load_job(tmp_path, monkeypatch):
    """Return a function that prepares and loads a job, and returns its standard output."""
    monkeypatch.setenv("PIP_NO_INDEX", "1")

    def prepare_and_load(spec, remote_files=None):
        workspace.prepare_workspace(
            build_bundle(spec, (remote_files or {}).get, None), spec, tmp_path / "work"
        )
        command = [sys.executable, "-P", "-c", LOAD_SCRIPT, msgspec.json.encode(spec), tmp_path / "work"]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()

    return prepare_and_load


def test_a_job_may_have_the_name_of_a_module_that_it_imports(load_job):
    source = "import statistics, podfold\nprint(statistics.mean([1, 3]), podfold.task.params)\n" + MAPPER
    spec = build_spec({"url": "s3://b/statistics.py"}, params={"a": "1"})
    assert load_job(spec, {"s3://b/statistics.py": source.encode()}) == "2 {'a': '1'}"


def test_a_module_job_finds_its_side_files(load_job):
    spec = build_spec({"module": "tools"}, files=["s3://b/tools.py", "s3://b/x#note"])
    remote_files = {"s3://b/tools.py": f"print(open('note').read())\n{MAPPER}".encode(), "s3://b/x": b"hello"}
    assert load_job(spec, remote_files) == "hello"


def test_traceback_has_user_file_names_and_source_lines(load_job):
    remote_files = {"s3://b/my job.py": b"import util\n\nutil.parse()", "s3://b/util.py": b"import json\n"}
    remote_files["s3://b/util.py"] += b"def parse():\n    json.loads('{')"
    lines = load_job(
        build_spec({"url": "s3://b/my job.py"}, files=["s3://b/util.py"]), remote_files
    ).splitlines()
    assert [line.strip() for line in lines if line.startswith("  ") and "^" not in line] == [
        'File "my job.py", line 3, in <module>',
        "util.parse()",
        'File "util.py", line 3, in parse',
        "json.loads('{')",
    ]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = (\n", 'File "job.py", line 1\n    x = ('),
        ("import sys\nsys.exit(3)", "SystemExit: 3"),
        ("import no_such_package", "`# /// script` header"),
        ("from podfold import task\ntask.params['k']", "-p k=VALUE"),
        ("open('stop.txt')", "Add the file to it with --file"),
    ],
)
def test_a_job_that_does_not_load_is_refused(load_job, source, message):
    assert message in load_job(build_spec({"inline": source}))


def test_packages_are_installed_once_from_bundled_wheels(load_job, tmp_path):
    remote_files = {
        f"s3://b/{wheel.name}": wheel.read_bytes()
        for wheel in (write_wheel(tmp_path, "alpha", "1.5", ["numpy"]), write_wheel(tmp_path, "beta", "2.5"))
    }
    alpha, beta = remote_files
    source = "# /// script\n# dependencies = ['alpha>=1']\n# ///\nimport alpha, beta\n"
    source += "print(alpha.VERSION, beta.VERSION)\n" + MAPPER
    spec = build_spec({"inline": source}, files=[alpha], requirements=[beta])
    assert load_job(spec, remote_files) == "1.5 2.5"
    installed_module = next((tmp_path / "work").rglob("alpha.py"))
    assert not list(installed_module.parent.glob("numpy*"))
    installed_module.write_text("VERSION = 'unchanged'\n")
    assert load_job(spec, remote_files) == "unchanged 2.5"


def test_pip_is_not_started_for_satisfied_requirements(load_job, tmp_path):
    requirements = ["numpy>=2", "podfold", "pywin32; sys_platform == 'win32'"]
    assert load_job(build_spec({"inline": MAPPER}, requirements=requirements)) == ""
    assert not list((tmp_path / "work").rglob("pyvenv.cfg"))


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("dependencies = ['no-such-package']", r"(?s)pip could not install.*no-such-package"),
        ("dependencies = [", "header is not valid TOML"),
        ("dependencies = 'numpy'", "must be a list of strings"),
    ],
)
def test_invalid_or_unsatisfiable_requirements_are_refused(load_job, header, message):
    with pytest.raises(RefusedError, match=message):
        load_job(build_spec({"inline": f"# /// script\n# {header}\n# ///\n{MAPPER}"}))
