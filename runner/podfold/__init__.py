"""MapReduce for Python, native to Kubernetes."""

import importlib
from typing import TYPE_CHECKING, Any

from podfold.common.errors import JobError, RefusedError
from podfold.job.aggregates import Count, Distinct, Identity, Max, Mean, Min, Sum, TopK
from podfold.job.context import task
from podfold.job.step import Step, StepResult

if TYPE_CHECKING:
    from podfold import testing as testing
    from podfold.api import Result, read, run

__all__ = [
    "Count",
    "Distinct",
    "Identity",
    "JobError",
    "Max",
    "Mean",
    "Min",
    "RefusedError",
    "Result",
    "Step",
    "StepResult",
    "Sum",
    "TopK",
    "read",
    "run",
    "task",
]


def __getattr__(name: str) -> Any:
    """Import `testing` and the job API lazily: every process imports this package, and few need them."""
    if name == "testing":
        return importlib.import_module("podfold.testing")
    if name in ("Result", "read", "run"):
        return getattr(importlib.import_module("podfold.api"), name)
    raise AttributeError(f"module 'podfold' has no attribute {name!r}")
