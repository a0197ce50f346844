"""Imports the job file under the same name in every process, so that its functions are pickled by name."""

import linecache
from importlib.machinery import ModuleSpec
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType

JOB_MODULE = "podfold_job"


class JobImporter:
    """The finder and loader of `JOB_MODULE`. Tracebacks and warnings show the file name of `source_path`."""

    def __init__(self, source_path: Path, working_directory: Path) -> None:
        self._source_path = source_path
        self._origin = str(working_directory / source_path.name)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return self._create_spec() if name == JOB_MODULE else None

    def _create_spec(self) -> ModuleSpec:
        spec = ModuleSpec(JOB_MODULE, self, origin=self._origin)  # type: ignore[arg-type]
        spec.has_location = True
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def get_source(self, name: str) -> str:
        return decode_source(self._source_path.read_bytes())

    def exec_module(self, module: ModuleType) -> None:
        self.populate_line_cache()
        exec(
            compile(self._source_path.read_bytes(), self._source_path.name, "exec", dont_inherit=True),
            vars(module),
        )

    def populate_line_cache(self) -> None:
        """Make the source lines available to tracebacks.

        A worker that receives only closures runs the file's code without importing it.
        """
        name = self._source_path.name
        lines = linecache.updatecache(str(self._source_path))
        linecache.cache[name] = (0, None, lines, name)
