"""The configuration and the program loader of a coordinator under test."""

import io

from podfold.coordinator.planning.program_loader import JobProgramLoader
from podfold.schema.process_config import CoordinatorConfig
from podfold.schema.spec import Code, InputSpec, JobSpec, OutputSpec
from podfold.schema.worker_protocol import Endpoint


def create_config(
    directory, code="def mapper(key, value): pass", *, overwrite=False, inputs=None, **spec_fields
):
    """Return the configuration of a job that reads `in.txt` (created if missing) and writes `out`."""
    input_file = directory / "in.txt"
    if not input_file.exists():
        input_file.write_text("a b\n")
    output_spec = OutputSpec(str(directory / "out"), overwrite=overwrite)
    spec = JobSpec(Code(inline=code), InputSpec(inputs or [str(input_file)]), output_spec, **spec_fields)
    endpoint = Endpoint("coordinator", "uid", str(directory / "socket"), "coordinator")
    return CoordinatorConfig(
        endpoint, None, str(directory / "scratch"), str(directory / "workspace"), "job", spec, 2
    )


class FakeProgramLoader(JobProgramLoader):
    """Returns `program` instead of importing the bundle, and calls user code on the calling thread."""

    def __init__(self, config, program):
        super().__init__(config, lambda function: function(), io.StringIO())
        self._program = program

    def load_program(self, bundle):
        return self._program
