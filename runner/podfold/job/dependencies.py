"""What a local job's code reads from outside its bundle: variables, modules and other files.

An interrupted run may be resumed only while all of these are unchanged. Every process that runs the job's
code appends each first read to one log, before the result that depends on it is reported. The coordinator
copies the log into the journal.
"""

import builtins
import functools
import inspect
import io
import os
import re
import resource
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from podfold.common.limits import MAX_TRACKED_FILES
from podfold.job.bundle import split_command_words
from podfold.schema.journal import Dependency, DependencyKind
from podfold.schema.spec import JobSpec

# The interpreter and the C library read these without `os.environ`.
_IMPLICIT_VARIABLES = ("LANG", "LC_ALL", "PYTHONPATH", "TZ")

# Variables that differ between two terminals, or that contain credentials which are renewed.
_VOLATILE_VARIABLE = re.compile(
    r"_|SHLVL|OLDPWD|COLUMNS|LINES|DISPLAY|WINDOWID|STY|GPG_TTY|PYTEST_CURRENT_TEST"
    r"|(TERM|ITERM|TMUX|SSH|XDG_SESSION|VSCODE|DBUS|GNOME_TERMINAL|KITTY|WT)(_.*)?"
    r"|(PODFOLD_\w+_)?AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|SESSION_TOKEN|CREDENTIAL_EXPIRATION)"
)

# Modules whose reads do not affect a result. urllib scans every variable for proxy settings.
_IGNORED_READERS = ("podfold.", "urllib.request", "botocore.", "linecache", "tokenize", "tempfile")
_MAPPING_MODULES = (__name__, "os", "collections.abc", "pathlib")

_SYSTEM_DIRECTORIES = ("/proc/", "/sys/", "/dev/")
_UNTRACKED_PACKAGES = sys.stdlib_module_names | {"podfold", "__main__"}
_NEVER_EQUAL = "unknown"


def find_changed_dependency(dependencies: Iterable[Dependency]) -> Dependency | None:
    """Return the first of `dependencies` that differs now. Call this before any job code has run."""
    for dependency in dependencies:
        if dependency.digest != _compute_digest(dependency.kind, dependency.name, os.environ):
            return dependency
    return None


def compute_file_digest(path: str) -> str:
    """Return a digest of the status of `path`. It uses the change time, which a program cannot set."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return ""
    return f"{status.st_ino}-{status.st_size}-{status.st_ctime_ns}"


def _compute_digest(kind: str, name: str, environment: Mapping[str, str]) -> str:
    match kind:
        case "variable":
            return _hash_value(environment.get(name))
        case "environment":
            return _hash_value(
                sorted(item for item in environment.items() if not _VOLATILE_VARIABLE.fullmatch(item[0]))
            )
        case "file":
            return compute_file_digest(name)
    return ""


def _hash_value(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(value).encode())


class DependencyLog:
    """The file to which the processes of a run append, one JSON array on each line."""

    def __init__(self, workspace_root: str) -> None:
        self._path = Path(workspace_root, "dependencies.jsonl")
        self._read_offset = 0

    def append(self, dependency: Dependency) -> None:
        descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            os.write(descriptor, msgspec.json.encode(dependency) + b"\n")
        finally:
            os.close(descriptor)

    def read_new_dependencies(self) -> list[Dependency]:
        """Return the entries that were appended since the last call."""
        try:
            with self._path.open("rb") as file:
                file.seek(self._read_offset)
                data = file.read()
        except FileNotFoundError:
            return []
        data = data[: data.rfind(b"\n") + 1]
        self._read_offset += len(data)
        return msgspec.json.Decoder(Dependency).decode_lines(data)


class DependencyRecorder:
    """Records this process's reads from its creation on. Files below `ignored_directories` are left out."""

    def __init__(self, log: DependencyLog, ignored_directories: Iterable[str]) -> None:
        self._log = log
        self._ignored_prefixes = (
            *(f"{directory}/" for directory in ignored_directories),
            *_SYSTEM_DIRECTORIES,
        )
        self._initial_environment = dict(os.environ)
        self._start_time_ns = time.time_ns()
        self._child_usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        self.variables: set[str] = set()
        self._paths: set[str] = set()
        self._has_read_environment = False
        # Upgrading a package rewrites its top-level module, which therefore represents those loaded earlier.
        self._module_names = {name for name in list(sys.modules) if "." in name}
        for name in _IMPLICIT_VARIABLES:
            self.record_variable(name)
        _intercept_environment(self)
        builtins.open = io.open = _RecordingOpen(builtins.open, self)

    def record_variable(self, name: str) -> None:
        if name not in self.variables and not _VOLATILE_VARIABLE.fullmatch(name):
            self.variables.add(name)
            self._append_dependency(
                "variable", name, _compute_digest("variable", name, self._initial_environment)
            )

    def record_environment(self) -> None:
        if not self._has_read_environment:
            self._has_read_environment = True
            self.variables.update(self._initial_environment)
            self._append_dependency(
                "environment", "", _compute_digest("environment", "", self._initial_environment)
            )

    def record_file(self, path: str, *, is_read_now: bool = True) -> None:
        """Record `path`. Unless `is_read_now`, it was read at some time since this recorder was created."""
        if (
            path in self._paths
            or len(self._paths) > MAX_TRACKED_FILES
            or path.startswith(self._ignored_prefixes)
        ):
            return
        self._paths.add(path)
        if len(self._paths) > MAX_TRACKED_FILES:
            self._append_dependency("limit", "", _NEVER_EQUAL)
            return
        digest = compute_file_digest(path)
        with suppress(OSError):
            status = os.stat(path)  # noqa: PTH116
            if not stat.S_ISREG(status.st_mode):
                return
            if not is_read_now and status.st_ctime_ns > self._start_time_ns:
                digest = _NEVER_EQUAL
        self._append_dependency("file", path, digest)

    def record_imports(self) -> None:
        """Record the modules that were imported since the last call, and whether a child process has run."""
        for name in sys.modules.keys() - self._module_names:
            self._module_names.add(name)
            # Attribute access would load a lazy module.
            path = inspect.getattr_static(sys.modules.get(name), "__file__", None)
            if isinstance(path, str) and name.partition(".")[0] not in _UNTRACKED_PACKAGES:
                self.record_file(path, is_read_now=False)
        if resource.getrusage(resource.RUSAGE_CHILDREN) != self._child_usage:
            self.record_environment()

    def _append_dependency(self, kind: DependencyKind, name: str, digest: str) -> None:
        # A name that is not valid UTF-8 is stored escaped, and so never compares equal.
        self._log.append(Dependency(kind, name.encode(errors="backslashreplace").decode(), digest))


def start_recording(spec: JobSpec, workspace_root: str) -> DependencyRecorder:
    """Record this process's reads from now on. The bundle's own files are compared by their content."""
    recorder = DependencyRecorder(
        DependencyLog(workspace_root), [workspace_root, os.path.realpath(workspace_root)]
    )
    for word in split_command_words(spec.code.streaming):
        if word.startswith("/"):
            recorder.record_file(word)
    return recorder


def _is_reader_ignored() -> bool:
    """Return whether the code that called `os.environ` or `open` is in _IGNORED_READERS."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__") in _MAPPING_MODULES:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).startswith(_IGNORED_READERS)


def _intercept_environment(recorder: DependencyRecorder) -> None:
    """Change the class of `os.environ`, so that references taken earlier are intercepted too."""
    base: Any = type(os.environ)

    class RecordingEnvironment(base):  # type: ignore[misc]
        def __getitem__(self, name: str) -> Any:
            if isinstance(name, str) and name not in recorder.variables and not _is_reader_ignored():
                recorder.record_variable(name)
            return base.__getitem__(self, name)

        def __iter__(self) -> Iterator[str]:
            if not _is_reader_ignored():
                recorder.record_environment()
            names: Iterator[str] = base.__iter__(self)
            return names

    os.environ.__class__ = RecordingEnvironment


class _RecordingOpen:
    """Replaces `open`. Like the built-in function, it does not bind as a method and is pickled by name.

    An audit hook would see more, but would also be called for every value that the engine marshals.
    """

    def __init__(self, original_open: Callable[..., Any], recorder: DependencyRecorder) -> None:
        functools.update_wrapper(self, original_open)
        self.__module__ = "builtins"
        self._open = original_open
        self._recorder = recorder

    def __call__(self, file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        is_read_only = mode in ("r", "rb", "rt")
        if is_read_only and isinstance(file, str | bytes | os.PathLike) and not _is_reader_ignored():
            self._recorder.record_file(os.path.abspath(os.fsdecode(file)))  # noqa: PTH100
        return self._open(file, mode, *arguments, **options)

    def __reduce__(self) -> str:
        return "open"
