"""A sampling line profiler for user code."""

import functools
import signal
import time
from collections import defaultdict
from sys import monitoring
from types import CodeType, FrameType
from typing import NamedTuple

from podfold.job.tracebacks import get_user_file_name
from podfold.schema.tasks import ProfileEntry

# A sample takes a few microseconds, which is negligible at this interval.
SAMPLE_INTERVAL_SECONDS = 0.002

# The entries are sent with each task's result. The time of any further lines is negligible.
MAX_ENTRIES = 40

# The callers of this module's frames belong to the program that started the executor, not to user code.
_EXECUTOR_MODULE = "podfold.worker.executor.process"

# An unreserved `sys.monitoring` tool ID, so that user code can still use cProfile.
_TOOL_ID = 4

_get_cached_user_file_name = functools.cache(get_user_file_name)


class SourceLocation(NamedTuple):
    function: str
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}, in {self.function}"


def find_user_location(frame: FrameType | None) -> SourceLocation | None:
    """Return the innermost line of user code on the stack that ends at `frame`, if there is one."""
    while frame and frame.f_globals.get("__name__") != _EXECUTOR_MODULE:
        code = frame.f_code
        if file_name := _get_cached_user_file_name(code.co_filename):
            return SourceLocation(code.co_qualname, file_name, frame.f_lineno or code.co_firstlineno)
        frame = frame.f_back
    return None


class Profiler:
    """Attributes wall time to the innermost line of user code, so a library call counts at its call site.

    A timer signal takes the samples, but Python handles a signal only at a call or a loop iteration. The
    time of `word in long_list` would be attributed to the code that runs next, often the engine. Monitoring
    callbacks therefore add a call to each line, return and yield of user code.
    """

    def __init__(self) -> None:
        self._seconds_by_location = defaultdict[SourceLocation, float](float)
        self._last_sample_time = 0.0
        self._last_line: tuple[CodeType | None, int] = (None, 0)

    def __enter__(self) -> None:
        events = monitoring.events
        monitoring.use_tool_id(_TOOL_ID, "podfold")
        monitoring.register_callback(_TOOL_ID, events.LINE, self._handle_line)
        monitoring.register_callback(_TOOL_ID, events.PY_RETURN, _handle_function_exit)
        monitoring.register_callback(_TOOL_ID, events.PY_YIELD, _handle_function_exit)
        monitoring.set_events(_TOOL_ID, events.LINE | events.PY_RETURN | events.PY_YIELD)
        self._last_sample_time = time.perf_counter()
        signal.signal(signal.SIGALRM, self._record_sample)
        signal.setitimer(signal.ITIMER_REAL, SAMPLE_INTERVAL_SECONDS, SAMPLE_INTERVAL_SECONDS)

    def __exit__(self, *_exception_info: object) -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)
        monitoring.free_tool_id(_TOOL_ID)

    def get_entries(self) -> tuple[ProfileEntry, ...]:
        """Return the MAX_ENTRIES lines with the most time, in descending order."""
        slowest_lines = sorted(self._seconds_by_location.items(), key=lambda item: -item[1])[:MAX_ENTRIES]
        return tuple(ProfileEntry(*location, seconds) for location, seconds in slowest_lines)

    def _handle_line(self, code: CodeType, line_number: int) -> object:
        if not _get_cached_user_file_name(code.co_filename):
            return monitoring.DISABLE
        self._last_line = code, line_number
        return None

    def _record_sample(self, _signal_number: int, frame: FrameType | None) -> None:
        # A long call into C delays the signal, so each sample counts the time since the previous one.
        now = time.perf_counter()
        elapsed_seconds, self._last_sample_time = now - self._last_sample_time, now
        if frame and (location := find_user_location(frame)):
            # A signal that is handled in the callback for a new line was raised during the previous line.
            code, line_number = self._last_line
            is_in_callback = frame.f_code is Profiler._handle_line.__code__
            if is_in_callback and frame.f_back and frame.f_back.f_code is code:
                location = location._replace(line=line_number)
            self._seconds_by_location[location] += elapsed_seconds


def _handle_function_exit(code: CodeType, _offset: int, _value: object) -> object:
    return None if _get_cached_user_file_name(code.co_filename) else monitoring.DISABLE
