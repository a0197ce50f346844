"""A local run survives the failure of its processes, and leaks none of them."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.cli_helpers import COMMAND, read_output_lines, run_cli, strip_progress_lines, write_file
from tests.polling import wait_until

# The task of the second step creates the file `blocked`, and blocks until the file `released` exists.
JOB = """
import os, pathlib, time
from podfold import Step, Sum, task

TEST_DIRECTORY = pathlib.Path(task.params["directory"])

def log_line(offset, line):
    with (TEST_DIRECTORY / "mapped").open("a") as log:
        print(line, file=log)
    yield line, 1

def wait_for_release(word, count):
    (TEST_DIRECTORY / "blocked").touch()
    while not (TEST_DIRECTORY / "released").exists():
        time.sleep(0.01)
    yield word, count

def steps():
    (TEST_DIRECTORY / "coordinator").write_text(str(os.getpid()))
    yield Step(log_line, Sum(), partitions=1)
    yield Step(wait_for_release, Sum())
"""


def get_parent_pids():
    """Return the parent PID of each live process, by PID."""
    listing = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid=,stat="], text=True)
    rows = map(str.split, listing.splitlines())
    return {int(pid): int(parent) for pid, parent, state in rows if not state.startswith("Z")}


class BlockedRun:
    """A `podfold` command with `arguments` that is blocked in the second step of JOB."""

    def __init__(self, arguments):
        self.arguments = arguments
        self.process = subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE, text=True)
        wait_until(Path("blocked").exists)
        parent_pids = get_parent_pids()
        self.coordinator_pid = int(Path("coordinator").read_text())
        self.supervisor_pid = parent_pids[self.coordinator_pid]
        child_pids = {pid for pid in parent_pids if parent_pids[pid] == self.supervisor_pid}
        self.worker_pids = child_pids - {self.coordinator_pid}
        self.process_tree = tree = {self.process.pid}
        while new_pids := {pid for pid in parent_pids if parent_pids[pid] in tree} - tree:
            tree |= new_pids

    def wait_for_exit(self):
        message = self.process.communicate()[1]
        return self.process.returncode, strip_progress_lines(message)

    def have_all_processes_exited(self):
        return self.process_tree.isdisjoint(get_parent_pids())


@pytest.fixture
def scratch_directory(tmp_path, monkeypatch):
    directory = tmp_path / ("longer-than-the-path-of-a-socket-may-be-" * 3)
    directory.mkdir()
    monkeypatch.setenv("TMPDIR", str(directory))
    return directory


@pytest.fixture
def blocked_run(tmp_path, monkeypatch, scratch_directory):
    monkeypatch.chdir(tmp_path)
    input_file = write_file("in", "a\nb\na\n")
    flags = ["-i", input_file, "-o", "out", "-p", f"directory={tmp_path}", "--workers", "1"]
    run = BlockedRun(["run", write_file("job.py", JOB), *flags])
    yield run
    Path("released").touch()
    run.process.kill()
    run.process.wait()


def test_a_killed_worker_and_a_killed_coordinator_are_replaced(blocked_run, scratch_directory):
    Path("blocked").unlink()
    os.kill(blocked_run.worker_pids.pop(), signal.SIGKILL)
    wait_until(Path("blocked").exists)
    os.kill(blocked_run.coordinator_pid, signal.SIGKILL)
    Path("released").touch()
    assert blocked_run.wait_for_exit()[0] == 0
    assert read_output_lines() == ["a\t2", "b\t1"]
    assert Path("mapped").read_text() == "a\nb\na\n"
    assert blocked_run.have_all_processes_exited()
    assert not any(scratch_directory.iterdir())


def test_after_ctrl_c_the_same_command_resumes_after_the_completed_steps(blocked_run, scratch_directory):
    blocked_run.process.send_signal(signal.SIGINT)
    assert blocked_run.wait_for_exit() == (
        130,
        "Interrupted. Run the same command to resume from the last completed step.\n",
    )
    assert blocked_run.have_all_processes_exited()
    assert not any(scratch_directory.iterdir())
    Path("released").touch()
    run_cli(*blocked_run.arguments)
    assert read_output_lines() == ["a\t2", "b\t1"]
    assert Path("mapped").read_text() == "a\nb\na\n"


@pytest.mark.parametrize("target", ["command", "supervisor"])
def test_killing_the_command_or_the_supervisor_leaks_no_process_and_no_scratch_file(
    blocked_run, scratch_directory, target
):
    os.kill(blocked_run.process.pid if target == "command" else blocked_run.supervisor_pid, signal.SIGKILL)
    assert blocked_run.wait_for_exit()[0] != 0
    wait_until(blocked_run.have_all_processes_exited)
    assert not any(scratch_directory.iterdir())


def test_a_job_file_that_kills_its_process_fails_with_the_cause(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = write_file("job.py", "import os\nos._exit(7)")
    message = run_cli("run", job, "-i", job, "-o", "out", "--workers", "1", status=1).stderr
    assert "exited with status 7" in message
