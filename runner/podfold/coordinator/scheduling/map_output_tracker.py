"""The locations of map output, for every stage of a job."""

from collections.abc import Sequence
from typing import NamedTuple

from podfold.coordinator.scheduling.state import WorkerState
from podfold.schema.worker_protocol import MapOutputInfo, MapOutputLocation, compute_map_output_digest


class RegisteredOutput(NamedTuple):
    """The output of a map that reduces are to read."""

    attempt: str
    worker: WorkerState


class ShuffleStatus:
    """The map output of one stage, by map index."""

    def __init__(self, map_count: int) -> None:
        self.outputs: dict[int, RegisteredOutput] = {}
        # Append-only, so that a worker is sent only the entries that it lacks.
        self.location_log: list[MapOutputLocation] = []
        self.invalid_attempts: set[str] = set()  # Their output must not be registered again.
        self.digest = 0  # Of each map's latest checksum, even if that output has been lost.
        self._map_count = map_count
        self._checksums: dict[int, int] = {}
        self._indexes_by_worker: dict[WorkerState, dict[int, None]] = {}

    @property
    def missing_count(self) -> int:
        """The number of maps whose output no worker has."""
        return self._map_count - len(self.outputs)

    def register_output(self, index: int, attempt: str, checksum: int, worker: WorkerState) -> None:
        """Record that `worker` has the output of map `index`, which replaces any that was lost."""
        if index in self._checksums:
            self.digest ^= compute_map_output_digest([(index, self._checksums[index])])
        self.digest ^= compute_map_output_digest([(index, checksum)])
        self._checksums[index] = checksum
        self.outputs[index] = RegisteredOutput(attempt, worker)
        self._indexes_by_worker.setdefault(worker, {})[index] = None
        self.location_log.append(MapOutputLocation(index, attempt, checksum, worker.endpoint))

    def unregister_output(self, index: int) -> None:
        worker = self.outputs.pop(index).worker
        del self._indexes_by_worker[worker][index]
        if not self._indexes_by_worker[worker]:
            del self._indexes_by_worker[worker]

    def has_outputs(self, worker: WorkerState) -> bool:
        return worker in self._indexes_by_worker

    def list_indexes(self, worker: WorkerState) -> list[int]:
        """Return the indexes of the maps whose output is on `worker`."""
        return list(self._indexes_by_worker.get(worker, ()))

    def get_host_workers(self) -> set[WorkerState]:
        return set(self._indexes_by_worker)

    def is_registered(self, index: int, attempt: str) -> bool:
        return index in self.outputs and self.outputs[index].attempt == attempt


class MapOutputTracker:
    """The ShuffleStatus of each stage whose map output is in use, and the output that workers have reported.

    It outlives a stage: a worker reports its output when it registers, which after a coordinator's restart
    may be before the stage that made that output is submitted again.
    """

    def __init__(self) -> None:
        self._shuffles: dict[int, ShuffleStatus] = {}
        self._reported_outputs: dict[WorkerState, Sequence[MapOutputInfo]] = {}

    def register_shuffle(self, stage_number: int, map_count: int) -> ShuffleStatus:
        """Start tracking a stage in which `map_count` maps write shuffle output."""
        shuffle = self._shuffles[stage_number] = ShuffleStatus(map_count)
        return shuffle

    def unregister_shuffle(self, stage_number: int) -> None:
        del self._shuffles[stage_number]

    def record_reported_outputs(self, worker: WorkerState, outputs: Sequence[MapOutputInfo]) -> None:
        """Record the `outputs` that `worker` had when it registered."""
        self._reported_outputs[worker] = outputs

    def remove_worker(self, worker: WorkerState) -> None:
        self._reported_outputs.pop(worker, None)

    def list_reported_outputs(self, worker: WorkerState, stage_number: int) -> list[MapOutputInfo]:
        """Return the outputs for `stage_number` that `worker` reported, without those known to be invalid."""
        invalid_attempts = self._shuffles[stage_number].invalid_attempts
        return [
            output
            for output in self._reported_outputs.get(worker, ())
            if output.stage_number == stage_number and output.attempt not in invalid_attempts
        ]

    def get_latest_reported_stage(self, worker: WorkerState) -> int | None:
        return max((output.stage_number for output in self._reported_outputs.get(worker, ())), default=None)
