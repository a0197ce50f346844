"""The real job runner, planner, journal, committer and scheduler, on a simulated event loop and network."""

import os
from contextlib import suppress

from podfold.common.errors import JobError
from podfold.coordinator.errors import FencedError, LeaseConflictError, StoppedError
from podfold.coordinator.history import HistoryWriter
from podfold.coordinator.job_runner import JobRunner
from podfold.coordinator.output.directory import OutputDirectory
from podfold.coordinator.output.lease import LEASE_RENEWAL_SECONDS
from podfold.coordinator.output.recovery import LeaseAcquirer
from podfold.coordinator.planning.planner import Planner
from podfold.coordinator.scheduling.events import SendHeartbeat, StageSubmission
from podfold.coordinator.scheduling.scheduler import Scheduler
from podfold.coordinator.scheduling.status import SchedulerStatus
from podfold.coordinator.status import add_scheduler_status
from podfold.coordinator.worker_client import RECONNECT_BACKOFF, RPC_TIMEOUT_SECONDS
from podfold.schema.journal import LeaseHolder
from podfold.schema.operator_protocol import JobStatusReport, SyncRequest
from podfold.schema.process_config import CoordinatorConfig
from podfold.schema.worker_protocol import NOT_REGISTERED, STALE_EPOCH, Endpoint, RegisterResponse
from tests.coordinator.launch_helpers import FakeProgramLoader
from tests.simulation.event_loop import sleep
from tests.simulation.store import StoreConnection


class SimulatedCoordinator:
    """The coordinator process of `job` at `epoch`. It is the `SchedulerBackend` of the real `JobRunner`."""

    def __init__(self, job, epoch):
        self.job, self.epoch = job, epoch
        self.cluster, self.loop = job.cluster, job.cluster.loop
        self.is_alive = True
        self.partition_time = None  # Since when it cannot reach the workers and the operator, only the store.
        self.store_error_phase = None  # Its next request fails "before" or "after" taking effect.
        self.scheduler: Scheduler | None = None
        self._report = JobStatusReport(0, "planning")
        self._sync_request = SyncRequest(())
        self._call_ids = {}  # By worker UID: the latest call. Responses to earlier calls are ignored.
        self._events = []
        self._interruption = None
        self._is_waiting = False

        endpoint = Endpoint(repr(self), repr(self), "", "coordinator")
        config = CoordinatorConfig(
            endpoint, None, "", "", job.run_id, job.spec, job.expected_slots, job.run_id, epoch
        )
        connection = StoreConnection(self)
        directory = OutputDirectory(connection, job.spec.output.path, connection.map_parallel)
        holder = LeaseHolder(job.run_id, repr(self), os.getpid(), uses_flock=False)
        acquirer = LeaseAcquirer(directory, holder, job.spec.output.overwrite, self.loop.get_time, job.run_id)
        history = HistoryWriter(job.run_id, job.spec, self.loop.now)
        planner = Planner(config, connection, FakeProgramLoader(config, job.program))
        self._job_runner = JobRunner(acquirer, epoch, planner, self, history)
        self._job_thread = self.loop.start_thread(self._run_job, lambda: self.is_alive)
        self.loop.start_thread(self._run_lease_renewal, lambda: self.is_alive)

    def __repr__(self):
        return f"{self.job.run_id}/{self.epoch}"

    def sync(self, request: SyncRequest):
        self._sync_request = request
        if request.stop and (request.stop.kind == "fail" or not self._interruption):
            self._interrupt_job(StoppedError(request.stop))
        self._apply_sync_request()
        status = self.scheduler.get_status(self.loop.now) if self.scheduler else SchedulerStatus()
        return add_scheduler_status(self._report, status)

    def start_scheduler(self, bundle, run_id, epoch):
        self.scheduler = Scheduler(self.job.spec, epoch, self.loop.now)
        self._apply_sync_request()
        self.loop.call_periodically(
            self.cluster.min_interval_seconds,
            lambda: self._dispatch_event(Scheduler.handle_tick),
            lambda: self.is_alive and self.scheduler,
        )

    def submit_stage(self, submission: StageSubmission, report):
        self._report = report
        if (plan := submission.plan).purpose == "step":
            self.job.task_counts[plan.step] = len(plan.splits), plan.reduce_count
        self._dispatch_event(Scheduler.submit_stage, submission)

    def rerun_tasks(self, request, report):
        self._dispatch_event(Scheduler.rerun_tasks, request)

    def publish_status(self, report):
        self._report = report

    def set_resume_message(self, message):
        raise AssertionError(f"A run with an assigned ID must not search for an interrupted run: {message}")

    def wait_for_events(self, timeout_seconds):
        if timeout_seconds and not (self._events or self._interruption):
            self._is_waiting = True
            sleep(max(timeout_seconds, self.cluster.min_interval_seconds))
            self._is_waiting = False
        events, self._events = self._events, []
        return events

    def raise_if_stopped(self):
        if self._interruption:
            raise self._interruption

    def release_workers(self):
        if self.scheduler:
            self._dispatch_event(Scheduler.release_workers)
            sleep(0.1)

    def _run_job(self):
        try:
            self._report = self._job_runner.run()
            self.loop.log(self, self._report.state, self._report.message)
        except FencedError:
            self.is_alive = False
        self.scheduler = None
        self.job.enqueue_reconcile()

    def _run_lease_renewal(self):
        while not self._job_thread.dead:
            sleep(LEASE_RENEWAL_SECONDS)
            with suppress(JobError):
                try:
                    if lease := self._job_runner.lease:
                        lease.renew(self.loop.now)
                except (LeaseConflictError, FencedError) as error:
                    self._interrupt_job(error)

    def _interrupt_job(self, error):
        self._interruption = error
        if self._is_waiting:
            self._job_thread.wake()

    def _apply_sync_request(self):
        if self.scheduler:
            self._dispatch_event(Scheduler.handle_sync, self._sync_request)
            for uid in self.scheduler.registry.workers:
                if uid not in self._call_ids:
                    self._call_worker(uid)

    def _dispatch_event(self, handler, *arguments, responding_uid=None):
        """Call the scheduler method `handler`, and execute its commands. Call `responding_uid` again."""
        commands = self.cluster.call_timed(handler, self.scheduler, *arguments, self.loop.now)
        self.cluster.count_event()
        self.cluster.checker.check_scheduler(self)
        uids_to_call = dict.fromkeys([responding_uid] if responding_uid else [])
        for command in commands:
            if isinstance(command, SendHeartbeat):
                uids_to_call[command.uid] = None
            else:
                self.loop.log(self, command)
                self._events.append(command)
        if self._events and self._is_waiting:
            self._job_thread.wake()
        for uid in uids_to_call:
            self._call_worker(uid)

    def _is_current_call(self, uid, call_id):
        is_connected = self.is_alive and self.scheduler and uid in self.scheduler.registry.workers
        return is_connected and call_id in (None, self._call_ids.get(uid))

    def _call_worker(self, uid, previous_call_id=None):
        """Send the latest request to worker `uid`, and repeat after the response, like `WorkerClient`."""
        if not self._is_current_call(uid, previous_call_id):
            return
        call_id = self._call_ids[uid] = self._call_ids.get(uid, 0) + 1
        worker = self.job.all_workers[uid]
        request = self.cluster.call_timed(Scheduler.build_heartbeat_request, self.scheduler, uid)
        deadline = self.loop.now + RPC_TIMEOUT_SECONDS + (request.wait_seconds if request else 0)

        def retry_after_timeout():
            self.loop.call_later(max(0, deadline - self.loop.now), self._call_worker, uid, call_id)

        def send_response(response):
            self.cluster.send_message(
                self, worker, lambda: self._handle_response(uid, call_id, response), retry_after_timeout
            )

        def deliver_request():
            if not worker.is_running:
                send_response(None)
            elif request:
                worker.handle_heartbeat(request, send_response)
            else:
                worker.handle_registration(self.epoch, send_response)

        self.cluster.send_message(self, worker, deliver_request, retry_after_timeout)

    def _handle_response(self, uid, call_id, response):
        """Process the `response` of the worker `uid`. None stands for a connection error."""
        if not self._is_current_call(uid, call_id):
            return
        if response is None:
            delay_seconds = max(RECONNECT_BACKOFF.max_seconds, self.cluster.min_interval_seconds)
            self.loop.call_later(delay_seconds, self._call_worker, uid, call_id)
        elif response == STALE_EPOCH:
            self._interrupt_job(FencedError())
        elif response == NOT_REGISTERED:
            self._dispatch_event(Scheduler.handle_worker_restart, uid, responding_uid=uid)
        else:
            handler = (
                Scheduler.handle_registration
                if isinstance(response, RegisterResponse)
                else Scheduler.handle_heartbeat
            )
            self._dispatch_event(handler, uid, response, responding_uid=uid)
