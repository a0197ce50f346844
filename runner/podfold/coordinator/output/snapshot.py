"""A read-only snapshot of an output directory."""

from dataclasses import dataclass

import msgspec

from podfold.common.errors import RefusedError
from podfold.coordinator.output.directory import OutputDirectory, is_in_directory
from podfold.coordinator.output.journal import Journal, read_journal
from podfold.coordinator.output.lease import LeaseId, parse_lease_ids
from podfold.schema.files import LOGS_DIRECTORY, SUCCESS_FILE, WORK_DIRECTORY
from podfold.schema.history import SuccessManifest


@dataclass(frozen=True)
class DirectorySnapshot:
    """One listing of an output directory, with the journal and the manifest that it shows."""

    names: list[str]
    lease_ids: list[LeaseId]  # In ascending order.
    journal: Journal | None
    success_manifest: SuccessManifest | None  # Also None if another program wrote `_SUCCESS`.

    @property
    def has_success_marker(self) -> bool:
        return SUCCESS_FILE in self.names

    def get_success_manifest(self, run_id: str) -> SuccessManifest | None:
        """Return the manifest if it belongs to `run_id`."""
        manifest = self.success_manifest
        return manifest if manifest and manifest.run == run_id else None

    def get_journal(self, run_id: str) -> Journal | None:
        """Return the journal if it belongs to `run_id`."""
        return self.journal if self.journal and self.journal.run_id == run_id else None


def take_snapshot(directory: OutputDirectory) -> DirectorySnapshot:
    """List `directory`, and read its journal and its `_SUCCESS`."""
    names = directory.list_names()
    lease_ids = parse_lease_ids(names)
    manifest = _read_success_manifest(directory) if SUCCESS_FILE in names else None
    return DirectorySnapshot(names, lease_ids, read_journal(directory, names, lease_ids), manifest)


def check_directory_empty(directory: OutputDirectory, snapshot: DirectorySnapshot) -> None:
    """Raise RefusedError if `snapshot` has files other than logs, work files and partial output."""
    interrupted_journal = None if snapshot.has_success_marker else snapshot.journal
    for name in snapshot.names:
        if not (
            is_in_directory(WORK_DIRECTORY, name)
            or is_in_directory(LOGS_DIRECTORY, name)
            or (interrupted_journal and interrupted_journal.is_partial_output(name))
        ):
            contents = "an earlier result" if snapshot.has_success_marker else name
            replaced_files = "that result" if snapshot.has_success_marker else "only its part files"
            raise RefusedError(
                f"The output directory {directory.url} is not empty: it contains {contents}. Change --output "
                f"(spec.output.path), or use --overwrite (spec.output.overwrite) to replace {replaced_files}."
            )


def _read_success_manifest(directory: OutputDirectory) -> SuccessManifest | None:
    try:
        return msgspec.json.decode(directory.get(SUCCESS_FILE) or b"", type=SuccessManifest)
    except msgspec.DecodeError:
        return None
