"""The invariants, checked after every scheduler event and every request to the store."""

from collections import Counter
from contextlib import contextmanager, nullcontext
from itertools import chain

import msgspec
from greenlet import getcurrent

from podfold.coordinator.output.directory import LEASES_DIRECTORY, OutputDirectory
from podfold.coordinator.output.lease import parse_lease_ids
from podfold.coordinator.output.snapshot import take_snapshot
from podfold.coordinator.scheduling.scheduler import Scheduler
from podfold.coordinator.scheduling.stage_state import StageState
from podfold.formats.file_names import is_part_name
from podfold.schema.files import SUCCESS_FILE, WORK_DIRECTORY
from podfold.schema.history import SuccessManifest
from podfold.schema.worker_protocol import compute_map_output_digest
from tests.simulation.event_loop import sleep
from tests.simulation.store import compute_checksum
from tests.simulation.worker import PartContents

OUTPUT_URL = "sim://out"
USER_FILE = "notes.txt"

# The attempts of a partitioned worker must be rescheduled within this time.
MAX_FAILOVER_SECONDS = 15


class ResultChecker:
    """Checks only the result, for jobs that are too large to check at every event."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.directory = OutputDirectory(
            cluster.store, OUTPUT_URL, lambda request, items: list(map(request, items))
        )

    def check_request(self, coordinator, method, target):
        return nullcontext()

    def check_scheduler(self, coordinator):
        pass

    def check_finished_job(self, job):
        """Check that `job` failed only for an injected cause, or that its report matches `_SUCCESS`."""
        report = job.report
        if report.state != "succeeded":
            assert any(error in report.message for error in job.allowed_errors), (
                f"Failure without an injected cause: {report.message}"
            )
            return
        manifest = self.check_result()
        if len(self.cluster.jobs) == 1:
            assert manifest, "The job succeeded, but there is no _SUCCESS."
            assert (manifest.run, manifest.counters) == (job.run_id, report.counters)

    def check_result(self):
        """Check that any `_SUCCESS` describes the complete output and counters of one run, and return it."""
        if not (data := self.directory.get(SUCCESS_FILE)):
            return None
        manifest = msgspec.json.decode(data, type=SuccessManifest)
        part_names = list(filter(is_part_name, self.directory.list_names()))
        assert part_names == [file.name for file in manifest.files], (
            "_SUCCESS does not list exactly the parts."
        )
        for index, file in enumerate(manifest.files):
            data = self.directory.get(file.name)
            part = msgspec.json.decode(data, type=PartContents)
            assert (part.run_id, part.index, compute_checksum(data)) == (
                manifest.run,
                index,
                file.checksum,
            ), "A part does not match _SUCCESS."
            for name, value in part.lineage:
                assert manifest.counters[name] == value, f"{file.name} and the counters disagree on {name}."
        if job := self.cluster.jobs.get(manifest.run):
            self._check_task_counts(job, manifest.counters)
        return manifest

    def _check_task_counts(self, job, counters):
        for step, expected_counts in job.task_counts.items():
            actual_counts = counters[f"step{step} maps"], counters.get(f"step{step} reduces", 0)
            assert actual_counts == expected_counts, f"The tasks of step {step} are not counted exactly once."


class InvariantChecker(ResultChecker):
    """Also checks the commit protocol and the scheduler's state."""

    def __init__(self, cluster):
        super().__init__(cluster)
        self._has_verified_lease = {}  # By thread: whether it has done so since its last commit step.

    @contextmanager
    def check_request(self, coordinator, method, target):
        """Check the invariants before and after `coordinator` calls the store's `method` on `target`."""
        url = target[0] if method == "delete" else getattr(target, "url", target)
        name = url.removeprefix(f"{OUTPUT_URL}/") if isinstance(url, str) else ""
        changes_output = method in ("put", "delete", "complete") and "/" not in name
        if method == "walk" and url in (OUTPUT_URL, self.directory.get_url(LEASES_DIRECTORY)):
            self._has_verified_lease[getcurrent()] = self._is_lease_holder(coordinator)
        if not changes_output:
            yield
            return
        assert name != USER_FILE, "A user's file was modified."
        if self._is_lease_holder(coordinator):
            journal = take_snapshot(self.directory).journal
            is_decided = journal and journal.has_commit_started
            assert is_decided, "The output changed before the commit decision."
        elif method != "complete" and self._has_verified_lease.get(getcurrent()):
            # The one race that docs/guarantees.md excludes: a request in flight for an entire failover.
            coordinator.is_alive = False
            sleep(0)
        if method == "complete" or name == SUCCESS_FILE:
            self._has_verified_lease[getcurrent()] = False
        yield
        self.check_result()

    def check_scheduler(self, coordinator):
        scheduler: Scheduler = coordinator.scheduler
        for worker in scheduler.registry:
            if worker.attempts:
                assert len(worker.attempts) <= worker.slot_count
                assert worker.status == "ready"
                assert not worker.is_excluded
                partition_time = coordinator.job.all_workers[worker.endpoint.uid].partition_time
                assert not partition_time or coordinator.loop.now - partition_time <= MAX_FAILOVER_SECONDS, (
                    "Attempts remain on a partitioned worker."
                )
        if scheduler.stage:
            _check_stage_state(scheduler.stage.state)

    def check_no_orphans(self):
        """Check that no work file or upload remains, except uploads that no coordinator could know of."""
        orphan_names = [name for name in self.directory.list_names() if name.startswith(WORK_DIRECTORY)]
        assert not orphan_names, f"Orphan files: {orphan_names}"
        for upload in self.cluster.store.uploads.values():
            job, epoch = upload.owner
            assert upload.is_after_cleanup or epoch in job.partitioned_epochs, f"Orphan upload: {upload.url}"

    def _is_lease_holder(self, coordinator):
        lease_ids = parse_lease_ids(self.directory.list_names(LEASES_DIRECTORY))
        return bool(lease_ids) and lease_ids[-1][1:] == (coordinator.job.run_id, coordinator.epoch)


def _check_stage_state(state: StageState):
    """Check that every task is exactly one of complete, running and pending, and that the totals match."""
    for task_set in (state.maps, state.reduces):
        pending_tasks = [
            *task_set.unassigned,
            *task_set.retries,
            *chain.from_iterable(task_set.reserved.values()),
        ]
        assert task_set.pending_count == len(pending_tasks)
        unfinished_count = 0
        for task in task_set.tasks:
            is_complete = state.has_available_result(task)
            state_count = is_complete + bool(task.attempts) + pending_tasks.count(task)
            assert state_count == 1, f"{task.name} is in {state_count} states, expected 1."
            unfinished_count += not task.result
        assert task_set.unfinished_count == unfinished_count
    if state.is_completed:
        assert state.counters == sum(
            (Counter(task.result.counters) for task in (*state.maps.tasks, *state.reduces.tasks)), Counter()
        )
        if state.reduces.tasks:
            assert state.shuffle.digest == compute_map_output_digest(
                (task.index, task.result.checksum) for task in state.maps.tasks
            )
