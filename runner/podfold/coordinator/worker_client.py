"""The coordinator's client for one worker: registration, and heartbeats as long polls."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from podfold.common.backoff import Backoff
from podfold.common.limits import MIB
from podfold.coordinator.errors import FencedError
from podfold.coordinator.scheduling.events import SchedulerCommand
from podfold.coordinator.scheduling.scheduler import Scheduler
from podfold.rpc import (
    PAYLOAD_PLACEHOLDER,
    RejectedError,
    RpcClient,
    UndecodableRequestError,
    UnreachableError,
)
from podfold.schema.worker_protocol import (
    HEARTBEAT_PATH,
    PROTOCOL_VERSION,
    REGISTER_PATH,
    STALE_EPOCH,
    Endpoint,
    HeartbeatRequest,
    HeartbeatResponse,
    RegisterRequest,
    RegisterResponse,
)

# Added to a poll's own wait. A call on a dead connection is repeated before the heartbeat timeout.
RPC_TIMEOUT_SECONDS = 6

# The timeout allows this rate for a call's payload: the bundle, or the serialized steps of a stage.
MIN_BYTES_PER_SECOND = MIB

# Reaches a starting worker within milliseconds, and calls a lost one only four times a second.
RECONNECT_BACKOFF = Backoff(initial_seconds=0.002, max_seconds=0.25, factor=1.2)


@dataclass(frozen=True)
class WorkerClientContext:
    """What the clients of all workers share."""

    rpc_client: RpcClient
    scheduler: Scheduler
    register_request: RegisterRequest
    dispatch_commands: Callable[[Sequence[SchedulerCommand]], None]
    on_fenced: Callable[[FencedError], None]
    clock: Callable[[], float]


class WorkerClient:
    """Keeps one call open to the worker at `endpoint`, and passes each response to the scheduler."""

    def __init__(
        self, endpoint: Endpoint, context: WorkerClientContext, task_group: asyncio.TaskGroup
    ) -> None:
        self.is_incompatible = False
        self._endpoint = endpoint
        self._context = context
        self._task_group = task_group
        self._request_outdated = asyncio.Event()
        self._tasks: set[asyncio.Task[object]] = set()
        self._start_task(self._run_connection())

    def request_heartbeat(self) -> None:
        """Send the worker's current desired state without waiting for the open poll."""
        self._request_outdated.set()

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _start_task[T](self, coroutine: Coroutine[None, None, T]) -> asyncio.Task[T]:
        task = self._task_group.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _run_connection(self) -> None:
        context, scheduler, uid = self._context, self._context.scheduler, self._endpoint.uid
        failure_count = 0
        while True:
            self._request_outdated.clear()
            try:
                if request := scheduler.build_heartbeat_request(uid):
                    if response := await self._poll_worker(request):
                        context.dispatch_commands(scheduler.handle_heartbeat(uid, response, context.clock()))
                elif registration := await self._register_worker():
                    context.dispatch_commands(
                        scheduler.handle_registration(uid, registration, context.clock())
                    )
                else:
                    self.is_incompatible = True
                    return
                failure_count = 0
                continue
            except RejectedError as rejection:
                if rejection.reason == STALE_EPOCH:
                    context.on_fenced(FencedError())
                    return
                context.dispatch_commands(scheduler.handle_worker_restart(uid, context.clock()))
            except UnreachableError:
                failure_count += 1
            await asyncio.sleep(RECONNECT_BACKOFF.get_delay(failure_count))

    async def _register_worker(self) -> RegisterResponse | None:
        """Send the spec and the bundle. Return None if the worker has another protocol version."""
        request = self._context.register_request
        try:
            response = await self._context.rpc_client.call(
                self._endpoint,
                REGISTER_PATH,
                replace(request, bundle=PAYLOAD_PLACEHOLDER),
                RegisterResponse,
                timeout_seconds=_compute_timeout(request.bundle),
                payload=request.bundle,
            )
        except UndecodableRequestError:
            return None
        return response if response.protocol_version == PROTOCOL_VERSION else None

    async def _poll_worker(self, request: HeartbeatRequest) -> HeartbeatResponse | None:
        """Return the response to `request`, or None if the request becomes outdated first.

        Ignoring a response loses nothing, because every response has the worker's complete state.
        """
        call = self._start_task(self._send_heartbeat(request))
        outdated = self._start_task(self._request_outdated.wait())
        # An outdated call is left to finish, because cancelling it would close its connection.
        await asyncio.wait([call, outdated], return_when=asyncio.FIRST_COMPLETED)
        outdated.cancel()
        response = call.result() if call.done() else None
        if isinstance(response, Exception):
            raise response
        return response

    async def _send_heartbeat(
        self, request: HeartbeatRequest
    ) -> HeartbeatResponse | RejectedError | UnreachableError:
        """Return an error instead of raising it, so that an outdated call cannot fail the task group."""
        program = None
        if stage := request.stage:
            program = stage.program
            request = replace(request, stage=replace(stage, program=PAYLOAD_PLACEHOLDER))
        try:
            return await self._context.rpc_client.call(
                self._endpoint,
                HEARTBEAT_PATH,
                request,
                HeartbeatResponse,
                timeout_seconds=request.wait_seconds + _compute_timeout(program or b""),
                payload=program,
            )
        except (RejectedError, UnreachableError) as error:
            return error


def _compute_timeout(payload: bytes) -> float:
    return RPC_TIMEOUT_SECONDS + len(payload) / MIN_BYTES_PER_SECOND
