"""Making the part files of a stage consistent, for output formats that have a validator.

Each task derives its opaque `writer_state`, such as a schema, from its own records only.
"""

from msgspec.structs import replace

from podfold.coordinator.output.directory import OutputDirectory
from podfold.coordinator.output.journal import Journal, JournaledStage
from podfold.formats.base import WriteOptions
from podfold.formats.registry import open_writer, validate_parts
from podfold.schema.counters import OUTPUT_BYTES
from podfold.schema.formats import OUTPUT_FORMATS
from podfold.schema.journal import TaskAccepted, TaskInvalidated
from podfold.schema.tasks import OutputTarget, TaskSuccess


def find_parts_to_rewrite(stage: JournaledStage) -> tuple[list[int], bytes]:
    """Return the indexes of the tasks of `stage` that must rewrite their records, and the state to use."""
    target, results = stage.plan.destination, stage.accepted_results
    if target is None:
        return [], b""
    writer_states = dict.fromkeys(
        result.writer_state for _, result in sorted(results.items()) if result.writer_state
    )
    merged_state, valid_states = validate_parts(target.format, list(writer_states))
    indexes = [
        index
        for index, result in results.items()
        if result.writer_state and not (result.file and result.writer_state in valid_states)
    ]
    return indexes, merged_state


def replace_empty_parts(directory: OutputDirectory, journal: Journal, merged_state: bytes) -> None:
    """Rewrite the empty parts of the last stage in `journal` with `merged_state`.

    The coordinator writes them itself, because their tasks would read all their input again for no output.

    If no part has a record, `merged_state` is empty and the result gets no part files: readers take the
    schema of a directory tree from its first file, and would apply a placeholder to neighboring results.
    """
    stage = journal.stages[-1]
    target, results = stage.plan.destination, stage.accepted_results
    empty_indexes = [index for index, result in results.items() if result.file and not result.writer_state]
    if not (empty_indexes and target and OUTPUT_FORMATS[target.format].validator):
        return
    if merged_state:
        replacements = directory.map_parallel(
            lambda index: _write_empty_part(directory, target, results[index], merged_state), empty_indexes
        )
    else:
        replacements = [_remove_file(results[index]) for index in empty_indexes]
    for index, result in zip(empty_indexes, replacements, strict=True):
        journal.add_entry(TaskInvalidated(index))
        journal.add_entry(TaskAccepted(index, result))


def _remove_file(result: TaskSuccess) -> TaskSuccess:
    return replace(result, file=None, counters=result.counters | {OUTPUT_BYTES: 0})


def _write_empty_part(
    directory: OutputDirectory, target: OutputTarget, result: TaskSuccess, writer_state: bytes
) -> TaskSuccess:
    assert result.file is not None, "A part without records never needs a rewrite, so it has a file."
    pending_writer = directory.store.begin_write(result.file.url, target.staging_directory)
    open_writer(pending_writer, target.format, WriteOptions(target.compression, writer_state)).close()
    file = pending_writer.finish()
    counters = result.counters | {OUTPUT_BYTES: file.size}
    return replace(result, file=file, writer_state=writer_state, counters=counters)
