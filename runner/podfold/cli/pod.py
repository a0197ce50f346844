"""The entry point of a job's pod: an init process that runs a worker and, for that role, the coordinator."""

import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from podfold.common.limits import MIB
from podfold.common.processes import fork_process, import_and_freeze, limit_threads
from podfold.schema.pod_contract import (
    CODE_DIRECTORY,
    COORDINATOR_PORT,
    EPOCH_VARIABLE,
    JOB_FILE,
    KEY_FILE,
    MEMORY_VARIABLE,
    NAME_VARIABLE,
    SCRATCH_DIRECTORY,
    SECRET_DIRECTORY,
    SLOTS_VARIABLE,
    TERMINATED_EXIT_STATUS,
    UID_VARIABLE,
    WORKER_PORT,
    PodJobConfig,
)
from podfold.schema.process_config import CoordinatorConfig, WorkerConfig
from podfold.schema.worker_protocol import Endpoint, Role

# A pod's memory use outside its slots: the worker's server, its transfers, and the shared libraries.
OVERHEAD_BYTES = 128 * MIB

# An executor's peak memory use may reach this multiple of its slot's budget.
PEAK_TO_BUDGET_RATIO = 1.5

# With a smaller budget, a task would spend most of its time spilling.
MIN_BUDGET_BYTES = 32 * MIB

# Shells and Kubernetes report termination by a signal as this number plus the signal number.
_SIGNAL_EXIT_STATUS_BASE = 128

_SCRATCH_PATH = Path(SCRATCH_DIRECTORY)
_WORKSPACE_DIRECTORY = str(_SCRATCH_PATH / "workspace")


def main() -> None:
    # PID 1 ignores any signal for which it has no handler.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(TERMINATED_EXIT_STATUS))
    role: Role = msgspec.convert(sys.argv[1], Role)
    limit_threads()
    import_and_freeze("podfold.rpc")
    entry_points = [_run_pod_coordinator] if role == "coordinator" else []
    os._exit(supervise_children([*entry_points, partial(_run_pod_worker, role)]))


def supervise_children(entry_points: Sequence[Callable[[], None]]) -> int:
    """Run each of `entry_points` in a child process, reap orphans, and return the pod's exit status.

    SIGTERM or the exit of a child, whichever is first, terminates all children and determines the status.
    """
    child_pids: set[int] = set()
    init_pid = os.getpid()
    exit_codes: list[int] = []

    def terminate_children(exit_code: int) -> None:
        # A child inherits this handler, and has no state to save until it installs its own.
        if os.getpid() != init_pid:
            os._exit(exit_code)
        exit_codes.append(exit_code)
        for pid in child_pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)

    signal.signal(signal.SIGTERM, lambda *_: terminate_children(TERMINATED_EXIT_STATUS))
    child_pids.update(fork_process(entry_point) for entry_point in entry_points)
    if exit_codes:  # The signal arrived before all PIDs were recorded.
        terminate_children(TERMINATED_EXIT_STATUS)
    while child_pids:
        pid, wait_status = os.wait()
        if pid in child_pids:
            child_pids.remove(pid)
            terminate_children(os.waitstatus_to_exitcode(wait_status))
    return exit_codes[0] if exit_codes[0] >= 0 else _SIGNAL_EXIT_STATUS_BASE - exit_codes[0]


def compute_slot_budget(pod_bytes: int, slot_count: int, role: Role) -> int:
    """Return the memory budget in bytes for each of `slot_count` slots in a pod with `pod_bytes` of memory.

    For the `role` "coordinator", half of the memory is reserved for the coordinator process.
    """
    available_bytes = pod_bytes // 2 if role == "coordinator" else pod_bytes - OVERHEAD_BYTES
    return max(MIN_BUDGET_BYTES, int(available_bytes / slot_count / PEAK_TO_BUDGET_RATIO))


def _run_pod_worker(role: Role) -> None:
    from podfold.worker.server import run_worker

    slot_count = int(os.environ[SLOTS_VARIABLE])
    run_worker(
        WorkerConfig(
            endpoint=_build_local_endpoint(role, WORKER_PORT),
            key=_read_secret(KEY_FILE),
            scratch_directory=str(_SCRATCH_PATH / "worker"),
            workspace_directory=_WORKSPACE_DIRECTORY,
            slot_count=slot_count,
            memory_bytes_per_slot=compute_slot_budget(int(os.environ[MEMORY_VARIABLE]), slot_count, role),
            is_on_cluster=True,
        )
    )


def _run_pod_coordinator() -> None:
    import_and_freeze("podfold.coordinator.main", "podfold.storage.s3.store")
    from podfold.coordinator.main import run_coordinator

    job_config = msgspec.json.decode(_read_secret(JOB_FILE), type=PodJobConfig)
    run_coordinator(
        CoordinatorConfig(
            endpoint=_build_local_endpoint("coordinator", COORDINATOR_PORT),
            key=_read_secret(KEY_FILE),
            scratch_directory=str(_SCRATCH_PATH / "coordinator"),
            workspace_directory=_WORKSPACE_DIRECTORY,
            job_name=job_config.name,
            spec=job_config.spec,
            expected_slots=job_config.expected_slots,
            run_id=job_config.run_id,
            epoch=int(os.environ[EPOCH_VARIABLE]),
            code_directory=CODE_DIRECTORY if job_config.spec.code.config_map else None,
            reducers_can_map=job_config.reducers_can_map,
        )
    )


def _build_local_endpoint(role: Role, port: int) -> Endpoint:
    return Endpoint(os.environ[NAME_VARIABLE], os.environ[UID_VARIABLE], f":{port}", role)


def _read_secret(file_name: str) -> bytes:
    return Path(SECRET_DIRECTORY, file_name).read_bytes()


if __name__ == "__main__":
    main()
