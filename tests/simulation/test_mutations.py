"""Mutation tests of the simulation: each mutation injects a bug into the real code, and must be detected."""

import pytest
from msgspec.structs import replace

from podfold.coordinator.output import committer
from podfold.coordinator.output.cleanup import OutputCleaner
from podfold.coordinator.output.journal import JournalWriter
from podfold.coordinator.output.lease import OutputLease
from podfold.coordinator.scheduling import state
from podfold.coordinator.scheduling.failures import FailureHandler
from podfold.coordinator.scheduling.stage_state import StageState
from podfold.coordinator.scheduling.state import WorkerState
from podfold.schema.counters import sum_counters
from podfold.schema.files import SUCCESS_FILE
from tests.simulation.scenario import find_failure
from tests.simulation.test_seeds import SEED_COUNT


def skip_lease_verification(patch):
    patch(OutputLease, "verify", lambda self: None)


def add_counters_twice(patch):
    original_method = StageState.register_map_output

    def register_with_added_counters(self, task, worker, location, result, now):
        counters = sum_counters(success.counters for success in (task.result, result) if success)
        original_method(self, task, worker, location, replace(result, counters=counters), now)

    patch(StageState, original_method.__name__, register_with_added_counters)


def retain_reduces_after_map_output_changed(patch):
    patch(StageState, StageState._invalidate_stale_reduces.__name__, lambda self, now: None)


def retain_previous_success_marker_during_commit(patch):
    _hide_files_from_commit(patch, lambda name: name == SUCCESS_FILE)


def retain_stale_parts(patch):
    _hide_files_from_commit(patch, lambda name: name != SUCCESS_FILE)


def commit_without_journaling_the_decision(patch):
    patch(JournalWriter, "flush", lambda self: self._lease.verify())


def count_disruption_as_task_failure(patch):
    original_method = FailureHandler.handle_worker_loss

    def handle_and_count_loss(self: FailureHandler, worker: WorkerState, reason, now):
        original_method(self, worker, reason, now)
        self.attribute_worker_loss(worker.endpoint.uid, reason, now)

    patch(FailureHandler, original_method.__name__, handle_and_count_loss)


def skip_aborting_orphan_uploads(patch):
    patch(OutputCleaner, "_abort_stage_uploads", lambda self, stage: None)


def increase_heartbeat_timeout(patch):
    patch(state, "HEARTBEAT_TIMEOUT_SECONDS", 60)


def _hide_files_from_commit(patch, is_hidden):
    publish_output = committer.publish_output

    def publish_with_hidden_files(lease, journal, previous_names, *arguments):
        publish_output(lease, journal, [name for name in previous_names if not is_hidden(name)], *arguments)

    patch(committer, "publish_output", publish_with_hidden_files)


EXPECTED_FAILURES = {
    skip_lease_verification: "part",
    add_counters_twice: "count",
    retain_reduces_after_map_output_changed: "the counters disagree",
    retain_previous_success_marker_during_commit: "A part does not match",
    retain_stale_parts: "does not list exactly the parts",
    commit_without_journaling_the_decision: "before the commit decision",
    count_disruption_as_task_failure: "without an injected cause",
    skip_aborting_orphan_uploads: "Orphan upload",
    increase_heartbeat_timeout: "remain on a partitioned worker",
}


@pytest.mark.parametrize(
    ("inject_bug", "expected_failure"),
    EXPECTED_FAILURES.items(),
    ids=[mutation.__name__ for mutation in EXPECTED_FAILURES],
)
def test_default_seeds_detect_the_mutation(inject_bug, expected_failure, monkeypatch):
    inject_bug(monkeypatch.setattr)
    failures = filter(None, map(find_failure, range(SEED_COUNT)))
    # A mutation that no longer fits the code raises another error, which must not count as a detection.
    assert any(failure.startswith("AssertionError") and expected_failure in failure for failure in failures)
