"""The lease that gives an output directory a single writer.

A coordinator writes its lease file once, and holds the lease while that file exists and no other lease ID is
higher. The protocol needs no conditional write, which not every store supports.
"""

import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import msgspec

from podfold.coordinator.errors import FencedError, LeaseConflictError
from podfold.coordinator.output.directory import LEASES_DIRECTORY, RENEWALS_DIRECTORY, OutputDirectory
from podfold.schema.journal import LeaseHolder

# The duration covers five missed renewals, and the time to replace a coordinator.
LEASE_RENEWAL_SECONDS = 10
LEASE_DURATION_SECONDS = 60

_LEASE_FILE_PATTERN = re.compile(rf"{LEASES_DIRECTORY}/([0-9]+)-([0-9]+)-([^/]+)")


class LeaseId(NamedTuple):
    """The fencing token, ordered as a tuple. `run_id` only breaks a tie between jobs that start together."""

    generation: int  # One more than that of the previous run in the directory.
    run_id: str
    epoch: int

    @classmethod
    def create_next(cls, lease_ids: Sequence[LeaseId], run_id: str, epoch: int) -> Self:
        """Return an ID for `run_id` and `epoch` that is higher than all of the sorted `lease_ids`."""
        generation = lease_ids[-1].generation + (lease_ids[-1].run_id != run_id) if lease_ids else 1
        return cls(generation, run_id, epoch)

    @property
    def name(self) -> str:
        return f"{self.generation}-{self.epoch}-{self.run_id}"

    @property
    def lease_file(self) -> str:
        return f"{LEASES_DIRECTORY}/{self.name}"

    @property
    def renewal_file(self) -> str:
        """Separate from `lease_file`, so that a delayed renewal cannot recreate a deleted lease."""
        return f"{RENEWALS_DIRECTORY}/{self.name}"


class OutputLease:
    """This coordinator's lease `lease_id` on `directory`."""

    def __init__(self, directory: OutputDirectory, lease_id: LeaseId, holder: LeaseHolder) -> None:
        self.directory = directory
        self.lease_id = lease_id
        self._holder = holder
        self._owned_files = [lease_id.renewal_file]

    def put_owned_file(self, name: str, data: bytes) -> None:
        """Write `data` to the file `name`, which `verify` deletes if the lease file has been deleted."""
        self.directory.put(name, data)
        self._owned_files.append(name)

    def verify(self) -> None:
        """Raise FencedError or LeaseConflictError unless this coordinator still holds the lease."""
        lease_ids = parse_lease_ids(self.directory.list_names(LEASES_DIRECTORY))
        if self.lease_id not in lease_ids:
            # A successor has cleaned up the directory, so any file written since then is an orphan.
            self.directory.delete(self._owned_files.copy())
        self.verify_listing(lease_ids)

    def verify_listing(self, lease_ids: Sequence[LeaseId]) -> None:
        """Raise FencedError or LeaseConflictError unless this lease is the last of the sorted `lease_ids`."""
        if lease_ids and lease_ids[-1] == self.lease_id:
            return
        if lease_ids and lease_ids[-1].run_id == self.lease_id.run_id:
            raise FencedError
        raise LeaseConflictError(
            f"Another job has acquired the lease on the output directory {self.directory.url}, or this job's "
            "lease file was deleted. Use a separate --output (spec.output.path) for each job."
        )

    def renew(self, now: float) -> None:
        """Extend the lease from `now`, and verify it. Any thread may call this at any time."""
        self.directory.put(self.lease_id.renewal_file, self._holder.encode_renewal(now))
        self.verify()


def parse_lease_ids(names: Iterable[str]) -> list[LeaseId]:
    """Return the IDs of the lease files among `names`, in ascending order."""
    matches = filter(None, map(_LEASE_FILE_PATTERN.fullmatch, names))
    return sorted(LeaseId(int(match[1]), match[3], int(match[2])) for match in matches)


def check_lease_available(
    directory: OutputDirectory, lease_id: LeaseId, candidate: LeaseHolder, now: float
) -> None:
    """Raise LeaseConflictError if `lease_id` is unexpired at `now` and its holder may be running."""
    data = directory.get(lease_id.renewal_file) or directory.get(lease_id.lease_file)
    try:
        holder = msgspec.json.decode(data or b"", type=LeaseHolder)
    except msgspec.DecodeError:
        return  # The file has just been deleted, or its host crashed before the data reached the disk.
    remaining_seconds = holder.renew_time + LEASE_DURATION_SECONDS - now
    # If both processes use flock, the file lock provides the mutual exclusion.
    both_use_flock = holder.uses_flock and candidate.uses_flock
    if remaining_seconds > 0 and not both_use_flock and not _has_process_exited(holder, candidate.host):
        raise LeaseConflictError(
            f"Another job ({holder.job_name}) is writing to the output directory {directory.url}. Wait for "
            "that job, or change --output (spec.output.path). If it is no longer running, its lease expires "
            f"in {remaining_seconds:.0f} s."
        )


def _has_process_exited(holder: LeaseHolder, local_host: str) -> bool:
    """Return whether the process of `holder` is known to have exited, which only `local_host` can show."""
    if holder.host != local_host:
        return False
    try:
        os.kill(holder.pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
