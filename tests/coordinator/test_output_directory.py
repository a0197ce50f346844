"""The job runner's lease, commit and clean-up on a local directory, with tasks that complete immediately."""

import json
import shutil
import time
from functools import partial
from itertools import starmap

import pytest
from msgspec.structs import replace

from podfold import Step, Sum
from podfold.coordinator.errors import StoppedError
from podfold.coordinator.history import HistoryWriter
from podfold.coordinator.job_runner import JobRunner
from podfold.coordinator.output.cleanup import list_part_urls
from podfold.coordinator.output.committer import find_lost_tasks
from podfold.coordinator.output.directory import OutputDirectory
from podfold.coordinator.output.lease import LEASE_DURATION_SECONDS, LeaseId
from podfold.coordinator.output.recovery import LeaseAcquirer
from podfold.coordinator.output.snapshot import take_snapshot
from podfold.coordinator.planning.planner import Planner
from podfold.coordinator.scheduling.events import ResultAccepted, StageAborted, StageCompleted
from podfold.schema.journal import LeaseHolder, TaskAccepted, TaskInvalidated
from podfold.schema.operator_protocol import StopRequest
from podfold.schema.tasks import TaskSuccess
from podfold.storage.local import LocalStore, lock_directory
from podfold.storage.registry import StoreRegistry
from tests.coordinator.launch_helpers import FakeProgramLoader, create_config

EXTRA_FILE = "date=2027/index-00000.bin"
RESULT_FILES = {"_SUCCESS", "_logs/history.json", "part-00000", "part-00001"}


class SimulatedCrash(BaseException):
    pass


class CrashingStore(LocalStore):
    """Crashes the coordinator when it completes the second part file."""

    def complete(self, file):
        if file.url.endswith("part-00001"):
            raise SimulatedCrash
        return super().complete(file)


class FakeSchedulerBackend:
    """Completes every task at submission.

    `interruptions` maps a step number to the StageAborted or StopRequest that ends it. The first task of the
    final stage also writes the files `extra_names`.
    """

    def __init__(self, interruptions, extra_names):
        self.submitted_steps = []
        self._interruptions = interruptions
        self._extra_names = extra_names
        self._events = []
        self._stop_request = None

    def submit_stage(self, submission, report):
        plan = submission.plan
        self.submitted_steps.append(plan.step)
        results = [self._run_task(plan, index, url) for index, url in enumerate(list_part_urls(plan))]
        interruption = self._interruptions.get(plan.step)
        if isinstance(interruption, StopRequest):
            self._stop_request = interruption
        else:
            final_event = interruption or StageCompleted(tuple(results), True)
            self._events = [*starmap(ResultAccepted, enumerate(results)), final_event]

    def wait_for_events(self, timeout_seconds):
        events, self._events = self._events, []
        return events

    def raise_if_stopped(self):
        if self._stop_request:
            raise StoppedError(self._stop_request)

    def start_scheduler(self, *arguments):
        pass

    publish_status = release_workers = set_resume_message = start_scheduler

    def _run_task(self, plan, index, part_url):
        destination = plan.destination
        extra_names = self._extra_names if plan.final and index == 0 else ()
        urls = [part_url, *(f"{destination.directory}/{name}" for name in extra_names)]
        part_file, *extra_files = (write_pending_file(url, destination.staging_directory) for url in urls)
        return TaskSuccess({"tasks": 1}, file=part_file, extra_files=tuple(extra_files))


def write_pending_file(url, staging_url):
    writer = LocalStore().begin_write(url, staging_url)
    writer.write(b"new")
    return writer.finish()


def run_job_in_directory(
    directory,
    partitions=(2,),
    interruptions=None,
    store=None,
    step_inputs=None,
    extra_names=(),
    **config_fields,
):
    """Run a job with one step per item of `partitions`. Return its report and the submitted step numbers."""
    config = create_config(directory, **config_fields)
    steps = [Step(reducer=Sum(), partitions=count, inputs=step_inputs) for count in partitions]
    planner = Planner(config, StoreRegistry(), FakeProgramLoader(config, steps))
    output_directory = OutputDirectory(store or LocalStore(), config.spec.output.path)
    holder = LeaseHolder.create_for_current_process("job", uses_flock=True)
    acquirer = LeaseAcquirer(output_directory, holder, config.spec.output.overwrite, time.time, None)
    backend = FakeSchedulerBackend(interruptions or {}, extra_names)
    history = HistoryWriter("job", config.spec, time.time())
    return JobRunner(acquirer, None, planner, backend, history).run(), backend.submitted_steps


@pytest.fixture
def run_job(tmp_path):
    return partial(run_job_in_directory, tmp_path)


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


def read_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


def write_files(directory, *names, data=b"old"):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(data)


def test_result_consists_of_parts_success_marker_and_history(run_job, output_directory):
    report, _ = run_job(partitions=(3, 2))
    manifest = json.loads((output_directory / "_SUCCESS").read_bytes())
    assert (report.state, set(read_files(output_directory))) == ("succeeded", RESULT_FILES)
    assert not (output_directory / "_podfold").exists()
    assert [(file["name"], file["size"]) for file in manifest["files"]] == [
        ("part-00000", 3),
        ("part-00001", 3),
    ]
    assert manifest["counters"] == report.counters == {"tasks": 5}


@pytest.mark.parametrize("name", ["_SUCCESS", "part-00000", "notes.txt", ".hidden", "deep/file"])
def test_non_empty_directory_is_refused_and_unmodified(run_job, output_directory, name):
    write_files(output_directory, name)
    report, _ = run_job()
    assert (report.state, read_files(output_directory)) == ("refused", {name: b"old"})
    assert "--overwrite" in report.message


@pytest.mark.parametrize("path", ["out", "out/part-00000", "out/*", "link/part-00000"])
def test_directory_that_contains_an_input_is_refused_even_with_overwrite(
    run_job, output_directory, tmp_path, path
):
    write_files(output_directory, "part-00000")
    (tmp_path / "link").symlink_to(output_directory)
    report, _ = run_job(inputs=[str(tmp_path / path)], overwrite=True)
    assert (report.state, read_files(output_directory)) == ("refused", {"part-00000": b"old"})
    assert "contains the input" in report.message


def test_refused_job_does_not_create_the_directory(run_job, output_directory):
    assert run_job(inputs=["/no/such/file"])[0].state == "refused"
    assert not output_directory.exists()


def test_overwrite_removes_old_parts_and_logs_but_no_other_file(run_job, output_directory):
    unrelated_files = {"notes.txt", "part-notes", "deep/part-00009", "_logs/mine.log"}
    write_files(
        output_directory,
        "_SUCCESS",
        "part-00000",
        "part-00007.jsonl.gz",
        "_logs/step1-map-00003-1-1.log",
        *unrelated_files,
    )
    run_job(overwrite=True)
    assert set(read_files(output_directory)) == RESULT_FILES | unrelated_files
    assert (output_directory / "part-00000").read_bytes() == b"new"


@pytest.mark.parametrize(
    "interruption", [StageAborted("Injected failure."), StopRequest("fail", "Injected failure.")]
)
def test_failed_job_preserves_the_previous_result_and_adds_only_its_history(
    run_job, output_directory, interruption
):
    write_files(output_directory, "_SUCCESS", "part-00000")
    report, _ = run_job(partitions=(1, 2), interruptions={2: interruption}, overwrite=True)
    files = read_files(output_directory)
    history = json.loads(files.pop("_logs/history.json"))
    assert files == {"_SUCCESS": b"old", "part-00000": b"old"}
    assert (
        (report.state, report.message)
        == (history["state"], history["message"])
        == ("failed", "Injected failure.")
    )


def test_files_of_a_failed_run_do_not_require_overwrite(run_job):
    run_job(interruptions={1: StageAborted("Injected failure.")})
    assert run_job()[0].state == "succeeded"


@pytest.mark.parametrize(
    ("changed_item", "expected_steps"),
    [(None, [2]), ("in.txt", [1, 2]), ("more.txt", [1, 2]), ("code", [1, 2]), ("params", [1, 2])],
)
def test_unchanged_job_resumes_and_any_change_starts_a_new_run(
    run_job, output_directory, tmp_path, changed_item, expected_steps
):
    write_files(tmp_path, "more.txt")
    run_job = partial(run_job, partitions=(1, 2), step_inputs=tmp_path / "more.txt")
    assert run_job(interruptions={2: StopRequest("suspend")})[0].state == "suspended"
    if changed_item in ("in.txt", "more.txt"):
        write_files(tmp_path, changed_item, data=b"something else")
    report, submitted_steps = run_job(
        **{"code": {"code": "# Other code."}, "params": {"params": {"k": "1"}}}.get(changed_item, {})
    )
    assert (submitted_steps, report.counters, set(read_files(output_directory))) == (
        expected_steps,
        {"tasks": 3},
        RESULT_FILES,
    )


@pytest.fixture
def interrupted_commit(run_job, output_directory):
    with pytest.raises(SimulatedCrash):
        run_job(store=CrashingStore())
    assert (output_directory / "part-00000").exists()
    assert not (output_directory / "_SUCCESS").exists()


@pytest.mark.parametrize(
    ("config_fields", "state"), [({}, "succeeded"), ({"code": "# Another job."}, "refused")]
)
def test_any_later_run_rolls_an_interrupted_commit_forward(
    interrupted_commit, run_job, output_directory, config_fields, state
):
    report, submitted_steps = run_job(**config_fields)
    assert (report.state, submitted_steps) == (state, [])
    assert set(read_files(output_directory)) >= RESULT_FILES - {"_logs/history.json"}
    assert not (output_directory / "_podfold").exists()


def test_unrecoverable_commit_is_cleaned_up(interrupted_commit, run_job, output_directory):
    shutil.rmtree(output_directory / "_podfold/staging")
    report, _ = run_job(partitions=(1,), code="# Another job.")
    assert (report.state, set(read_files(output_directory))) == ("succeeded", RESULT_FILES - {"part-00001"})


@pytest.mark.parametrize(
    ("segment", "message"), [(b'{"version": 2, "entries": {}}', "has format 2"), (b'{"vers', "is corrupt")]
)
def test_unreadable_journal_is_refused_with_a_remedy(run_job, output_directory, segment, message):
    run_job(interruptions={1: StopRequest("suspend")})
    next(output_directory.glob("_podfold/journal/*/000000.json")).write_bytes(segment)
    report, _ = run_job()
    assert report.state == "refused"
    assert message in report.message
    assert f"delete {output_directory}/_podfold" in report.message


def test_file_lock_excludes_a_second_job(run_job, output_directory):
    with lock_directory(str(output_directory)):
        report, _ = run_job()
    assert (report.state, read_files(output_directory)) == ("refused", {})


@pytest.mark.parametrize(
    ("age_seconds", "state"), [(0, "refused"), (LEASE_DURATION_SECONDS + 1, "succeeded")]
)
def test_lease_from_another_host_is_valid_until_it_expires(run_job, output_directory, age_seconds, state):
    holder = LeaseHolder("nightly", "elsewhere", 1, uses_flock=False)
    write_files(
        output_directory,
        LeaseId(1, "other", 1).lease_file,
        data=holder.encode_renewal(time.time() - age_seconds),
    )
    report, _ = run_job()
    assert report.state == state
    assert ("nightly" in report.message) == (state == "refused")


def test_extra_file_in_a_subdirectory_is_committed_and_listed_by_relative_path(run_job, output_directory):
    report, _ = run_job(extra_names=[EXTRA_FILE])
    files = read_files(output_directory)
    assert (report.state, set(files), files[EXTRA_FILE]) == ("succeeded", RESULT_FILES | {EXTRA_FILE}, b"new")
    manifest = json.loads(files["_SUCCESS"])
    assert [file["name"] for file in manifest["files"]] == ["part-00000", EXTRA_FILE, "part-00001"]


@pytest.fixture
def interrupted_commit_with_extra_file(run_job, output_directory):
    with pytest.raises(SimulatedCrash):
        run_job(store=CrashingStore(), extra_names=[EXTRA_FILE])
    assert (output_directory / EXTRA_FILE).exists()


def test_commit_with_an_extra_file_is_rolled_forward(
    interrupted_commit_with_extra_file, run_job, output_directory
):
    report, submitted_steps = run_job()
    assert (report.state, submitted_steps) == ("succeeded", [])
    assert EXTRA_FILE in (output_directory / "_SUCCESS").read_text()


def test_lost_extra_file_invalidates_its_task(interrupted_commit_with_extra_file, output_directory):
    directory = OutputDirectory(LocalStore(), str(output_directory))
    stage = take_snapshot(directory).journal.decided_final_stage
    assert find_lost_tasks(directory, stage) == []
    (output_directory / EXTRA_FILE).unlink()
    assert find_lost_tasks(directory, stage) == [0]


def test_extra_file_of_an_unrecoverable_commit_is_deleted(
    interrupted_commit_with_extra_file, run_job, output_directory
):
    shutil.rmtree(output_directory / "_podfold/staging")
    report, _ = run_job(code="# Another job.")
    assert (report.state, set(read_files(output_directory))) == ("succeeded", RESULT_FILES)


def test_replacing_a_part_file_does_not_abort_the_extra_files(
    interrupted_commit_with_extra_file, output_directory
):
    journal = take_snapshot(OutputDirectory(LocalStore(), str(output_directory))).journal
    result = journal.stages[-1].accepted_results[0]
    journal.add_entry(TaskInvalidated(0))
    assert journal.invalidated_files == list(result.files)
    journal.add_entry(TaskAccepted(0, replace(result, file=None)))
    assert journal.invalidated_files == [result.file]
