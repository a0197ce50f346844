"""`fork_process`, each time in a new interpreter, because the test process may have threads."""

import os
import subprocess
import sys


def test_traceback_of_a_child_is_redacted():
    script = """
import os
from podfold.common.processes import fork_process
os.waitpid(fork_process(lambda: int(os.environ["API_TOKEN"])), 0)
"""
    variables = os.environ | {"API_TOKEN": "example-token"}
    result = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, text=True)
    assert result.stderr.endswith("ValueError: invalid literal for int() with base 10: '<API_TOKEN>'\n")


def test_sigterm_is_blocked_during_the_fork():
    script = """
import os, signal, sys
from podfold.common.processes import fork_process
blocked = []
os.register_at_fork(after_in_child=lambda: blocked.extend(signal.pthread_sigmask(signal.SIG_BLOCK, [])))
def run_child():
    assert blocked == [signal.SIGTERM]
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
sys.exit(os.waitstatus_to_exitcode(os.waitpid(fork_process(run_child), 0)[1]))
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
