"""Running a shell command over blocks of lines."""

import collections
import contextlib
import functools
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO

from podfold.common.concurrency import run_in_background
from podfold.common.errors import CommandError, JobError
from podfold.common.limits import KIB, MAX_RECORD_BYTES, MIB
from podfold.engine.context import ProgressTracker
from podfold.formats.lines import normalize_line_endings
from podfold.job.context import task

_BLOCK_BYTES = 256 * KIB
_MAX_STDERR_LINE_BYTES = 8 * KIB
_STDERR_TAIL_LINES = 20

_COUNTER_PREFIX = "reporter:counter:"
_COUNTER_PATTERN = re.compile(rf"{_COUNTER_PREFIX}([^,]*),([^,]*),\s*([-+]?\d+)\s*")


@dataclass(frozen=True)
class CommandRunner:
    """Runs the shell commands of one task, with `settings` as environment variables."""

    settings: Mapping[str, str]
    checks_exit_status: bool
    progress: ProgressTracker

    def run(
        self, role: str, command: str, blocks: Iterable[bytes], url: str | None = None
    ) -> Iterator[bytes]:
        """Pipe `blocks` through `command`, and yield its output in blocks of complete lines.

        `role` names the command in errors, and `url` is the input file of a mapper. Raise CommandError if
        the command fails and `checks_exit_status` is set.
        """
        settings = {
            **self.settings,
            **({"mapreduce.map.input.file": url, "map.input.file": url} if url else {}),
        }
        variables = {re.sub(r"[^A-Za-z0-9]", "_", name): value for name, value in settings.items()}
        search_path = os.pathsep.join([os.getcwd(), *os.get_exec_path()])  # noqa: PTH109
        stderr_tail: collections.deque[str] = collections.deque(maxlen=_STDERR_TAIL_LINES)
        process = subprocess.Popen(
            ["/bin/sh", "-c", command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**os.environ, **variables, "PATH": search_path},
        )
        assert process.stdin and process.stdout and process.stderr  # noqa: PT018
        try:
            stdin_future = run_in_background(functools.partial(self._write_stdin, process.stdin, blocks))
            stderr_future = run_in_background(
                functools.partial(self._read_stderr, process.stderr, stderr_tail)
            )
            with process.stdout:
                yield from self._read_stdout(process.stdout.fileno(), role)
            stdin_future.result()
            stderr_future.result()
            exit_status = process.wait()
        finally:
            process.kill()
            process.wait()
        if exit_status and self.checks_exit_status:
            exit_description = (
                f"exited with status {exit_status}"
                if exit_status > 0
                else f"was killed by signal {-exit_status}"
            )
            hint = "It wrote nothing to stderr. If this status is expected, as with grep, append `|| true`."
            raise CommandError(
                f"The {role} `{command}` {exit_description}{f' on {url}' if url else ''}.\n"
                + ("".join(stderr_tail).removesuffix("\n") or hint),
                exit_status,
                stderr_tail[-1] if stderr_tail else "",
            )

    def _write_stdin(self, stdin: IO[bytes], blocks: Iterable[bytes]) -> None:
        # A command may stop reading, as `head` does. The input is still consumed, so that counters are exact.
        with contextlib.suppress(BrokenPipeError), stdin:
            for block in blocks:
                with contextlib.suppress(BrokenPipeError):
                    stdin.write(block)
                self.progress.advance()

    def _read_stderr(self, stderr: IO[bytes], stderr_tail: collections.deque[str]) -> None:
        """Apply the counter updates in `stderr`. Copy its other lines to the log and to `stderr_tail`."""
        with stderr:
            while raw_line := stderr.readline(_MAX_STDERR_LINE_BYTES):
                self.progress.advance()
                line = raw_line.decode(errors="replace").rstrip("\r\n")
                if counter_match := _COUNTER_PATTERN.fullmatch(line):
                    task.count(f"{counter_match[1]}.{counter_match[2]}", int(counter_match[3]))
                    continue
                if line.startswith(_COUNTER_PREFIX):
                    line += f"  (not counted: write {_COUNTER_PREFIX}GROUP,NAME,INTEGER)"
                # A newline within a long line could split a secret, which redaction would then miss.
                if raw_line.endswith(b"\n") or len(raw_line) < _MAX_STDERR_LINE_BYTES:
                    line += "\n"
                sys.stderr.write(line)
                stderr_tail.append(line)

    def _read_stdout(self, stdout_descriptor: int, role: str) -> Iterator[bytes]:
        pending = bytearray()
        complete_bytes = 0
        while data := os.read(stdout_descriptor, _BLOCK_BYTES):
            self.progress.advance()
            if (last_newline_offset := data.rfind(b"\n")) >= 0:
                complete_bytes = len(pending) + last_newline_offset + 1
            pending += data
            if len(pending) - complete_bytes > MAX_RECORD_BYTES:
                raise JobError(
                    f"The {role} wrote a line of over {MAX_RECORD_BYTES // MIB} MiB. "
                    "Terminate each record with a newline."
                )
            if complete_bytes >= _BLOCK_BYTES:
                yield normalize_line_endings(bytes(pending[:complete_bytes]))
                del pending[:complete_bytes]
                complete_bytes = 0
        if pending:
            yield normalize_line_endings(bytes(pending).removesuffix(b"\n") + b"\n")
