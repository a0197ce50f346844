"""Writing the part file of a task. The file stays pending until the coordinator commits it."""

import contextlib
from collections.abc import Iterable
from typing import NamedTuple

from podfold.columnar.values import PairBatch
from podfold.engine.context import TaskEnvironment
from podfold.formats.base import WriteOptions
from podfold.formats.file_names import build_part_name
from podfold.formats.line_writer import TextWriter
from podfold.formats.registry import open_writer
from podfold.schema import counters
from podfold.schema.files import PendingFile
from podfold.schema.formats import INTERMEDIATE_FORMAT
from podfold.schema.tasks import OutputTarget, Task
from podfold.storage import urls

# A batch of pairs, or complete lines of text from a Streaming command.
type PartData = PairBatch | bytes


class PartFileResult(NamedTuple):
    """The fields of `TaskSuccess` that describe the part file."""

    file: PendingFile | None = None
    writer_state: bytes = b""


def write_part(
    environment: TaskEnvironment, destination: OutputTarget, task: Task, output: Iterable[PartData]
) -> PartFileResult:
    """Write `output` as the pending part file of `task`. The result has no file if it must be rewritten."""
    part_name = build_part_name(task.index, destination.format, destination.compression)
    url = urls.join_url(destination.directory, part_name)
    # The output counters cover only the job's final output.
    is_final = destination.format != INTERMEDIATE_FORMAT
    options = WriteOptions(destination.compression, task.writer_state, environment.compress)
    pending_writer = environment.stores.get_store(url).begin_write(url, destination.staging_directory)
    file = None
    try:
        writer = open_writer(pending_writer, destination.format, options)
        for data in output:
            if isinstance(data, bytes):
                assert isinstance(writer, TextWriter), "Other formats receive a command's lines as pairs."
                writer.write_lines(data)
            else:
                writer.write_batch(data)
            if is_final:
                record_count = data.count(b"\n") if isinstance(data, bytes) else len(data.keys)
                environment.counters[counters.OUTPUT_RECORDS] += record_count
                environment.progress.advance()
        result = writer.close()
        if not result.needs_rewrite:
            file = pending_writer.finish()
            if is_final:
                environment.counters[counters.OUTPUT_BYTES] += file.size
        return PartFileResult(file, result.writer_state)
    finally:
        if file is None:
            # Do not mask the original error. The coordinator aborts any remaining upload.
            with contextlib.suppress(Exception):
                pending_writer.abort()
