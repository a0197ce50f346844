"""Loads a job's code and resolves its program: a list of steps, or a generator function of steps."""

import importlib
import inspect
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import chdir, contextmanager
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from podfold.common.errors import JobError, RefusedError
from podfold.job.importer import JOB_MODULE, JobImporter
from podfold.job.step import Step, StepResult
from podfold.job.tracebacks import format_user_traceback
from podfold.job.validation.job_file import STEP_ARGUMENTS, lint_job_source
from podfold.job.validation.steps import check_arguments, get_step_inputs, validate_step
from podfold.schema.spec import DEFAULT_ENTRY, JobSpec

type Program = list[Step] | Callable[[], Generator[Step, StepResult]]


def load_program(spec: JobSpec) -> Program:
    """Import the job of `spec` and return its validated program. Call `enter_workspace` first."""
    if spec.code.streaming:
        from podfold.job.streaming import build_streaming_step

        return [build_streaming_step(spec.code.streaming, spec.partitions)]
    name = spec.code.module or JOB_MODULE
    try:
        module = importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise RefusedError(f"The job's code failed to load:\n{format_user_traceback(error)}") from None
    return resolve_program(module)


@contextmanager
def import_job_in_process(path: Path) -> Iterator[ModuleType]:
    """Import the job file or directory `path` in this process, with its sibling modules importable.

    On exit the siblings are removed from `sys.modules`, since the next job may have others of the same names.
    """
    entry_path = (path / DEFAULT_ENTRY if path.is_dir() else path).absolute()
    importer, initial_modules = JobImporter(entry_path, entry_path.parent), set(sys.modules)
    # After any ModuleTracker, and before the finder that searches `sys.path`.
    sys.meta_path.insert(sys.meta_path.index(PathFinder), importer)
    sys.path.insert(0, str(entry_path.parent))
    try:
        with chdir(path if path.is_dir() else "."):
            yield importlib.import_module(JOB_MODULE)
    finally:
        sys.meta_path.remove(importer)
        sys.path.remove(str(entry_path.parent))
        for name in set(sys.modules) - initial_modules:
            file = Path(vars(sys.modules[name]).get("__file__") or "/")
            if (file.parent if file.stem != "__init__" else file.parent.parent) == entry_path.parent:
                del sys.modules[name]


def resolve_program(job: object) -> Program:
    """Return the validated program of `job`: a module, a Step, a list of Steps or a generator function."""
    if isinstance(job, ModuleType):
        namespace = vars(job)
        lint_job_source(
            _get_module_source(job), Path(namespace.get("__file__") or job.__name__).name, namespace
        )
        if "steps" in namespace:
            job = _get_global(job, "steps")
        else:
            job = Step(**{name: _get_global(job, name) for name in STEP_ARGUMENTS if name in namespace})
    if inspect.isfunction(job) and job.__code__.co_argcount - len(job.__defaults__ or ()) == 2:
        raise RefusedError(f"The function {job.__name__} is not a job. Write Step(mapper, reducer).")
    if inspect.isgeneratorfunction(job):
        check_arguments("steps", job, ())
        return job
    steps = [job] if isinstance(job, Step) else job
    if not isinstance(steps, list | tuple) or not steps:
        raise RefusedError(
            f"`steps` is {job!r:.80}. Expected a list of one Step or more, or a function that yields Steps."
        )
    for index, step in enumerate(steps):
        try:
            validate_step(step)
            input_steps = [step_input for step_input in get_step_inputs(step) if isinstance(step_input, Step)]
            if any(input_step not in steps[:index] for input_step in input_steps):
                raise RefusedError("`inputs` names a Step that does not precede this one in `steps`.")
        except JobError as error:
            raise RefusedError(f"Step {index + 1}: {error}" if len(steps) > 1 else str(error)) from None
    return list(steps)


def _get_global(module: ModuleType, name: str) -> Any:
    """Return the global `name` of `module`. Unlike `vars(module)`, this resolves a lazy import."""
    try:
        return getattr(module, name)
    except (Exception, SystemExit) as error:
        raise RefusedError(f"The job's `{name}` failed to import:\n{format_user_traceback(error)}") from None


def _get_module_source(module: ModuleType) -> str:
    """Return the source of `module`, or "" if it has no file, as in a notebook."""
    loader = vars(module).get("__loader__")
    return (isinstance(loader, JobImporter | SourceFileLoader) and loader.get_source(module.__name__)) or ""
