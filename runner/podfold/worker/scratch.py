"""The layout of a worker's scratch directory."""

import asyncio
import shutil
import uuid
from contextlib import suppress
from pathlib import Path


class ScratchDirectory:
    """The paths under `root`, which belongs to one worker."""

    def __init__(self, root: str) -> None:
        self.root = Path(root)
        # These persist across a restart of the worker's process.
        self.epoch_file = self.root / "epoch"  # The latest coordinator's epoch and run ID, as "EPOCH RUN".
        self.map_output_directory = self.root / "outputs"
        self.input_cache_directory = self.root / "input"
        # These are deleted at each start.
        self.temporary_directory = self.root / "transient"
        self.bundle_file = self.temporary_directory / "bundle.zip"
        self.unsaved_bundle: bytes | None = None

    def reset(self) -> None:
        """Delete the temporary files of the previous worker process, and create the directories."""
        shutil.rmtree(self.temporary_directory, ignore_errors=True)
        self.temporary_directory.mkdir(parents=True, exist_ok=True)
        self.map_output_directory.mkdir(exist_ok=True)

    def save_bundle(self) -> None:
        """Write `unsaved_bundle`, if any, to `bundle_file`. After an OSError, the next call retries."""
        if self.unsaved_bundle is not None:
            write_atomically(self.bundle_file, self.unsaved_bundle)
            self.unsaved_bundle = None

    def create_temporary_path(self) -> Path:
        """Return a unique path in `temporary_directory`, at which no file exists yet."""
        return self.temporary_directory / uuid.uuid4().hex

    def delete_in_background(self, path: Path) -> None:
        """Rename `path` immediately, and delete it in a thread, because deleting gigabytes takes seconds."""
        temporary_path = self.create_temporary_path()
        # On a full disk the rename can fail. The file is then deleted under its original name.
        with suppress(OSError):
            path = path.rename(temporary_path)
        asyncio.get_running_loop().run_in_executor(None, _delete_path, path)


def write_atomically(path: Path, data: bytes) -> None:
    """Write `data` to a temporary file and rename it to `path`."""
    partial_path = path.with_name(f"{path.name}.partial")
    try:
        partial_path.write_bytes(data)
    except OSError:
        partial_path.unlink(missing_ok=True)
        raise
    partial_path.rename(path)


def _delete_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
