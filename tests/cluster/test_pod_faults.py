"""Pods that are deleted, evicted or preempted, and pods that their own tasks crash."""

from tests.cluster.faults import FILE_COUNT, NO_RETRIES, TwoStepJob, delete_pod, evict_pod, preempt_pod
from tests.cluster.waiting import wait_until

RESOURCES = {"requests": {"cpu": "100m"}, "limits": {"memory": "300Mi"}}
SMALL_PODS = {"replicas": 1, "scratch": "16Mi", "resources": RESOURCES}

FAULT_FUNCTIONS = """
import os, pathlib, signal, time

def kill_container():
    worker_pid = pathlib.Path(f"/proc/{os.getppid()}/stat").read_text().split()[3]
    os.kill(int(worker_pid), signal.SIGKILL)
    time.sleep(600)

def exhaust_memory():
    return [b"x" * 2**24 for _ in range(64)]

def fill_scratch():
    pathlib.Path("/scratch/large-file").write_bytes(b"x" * 2**25)
    time.sleep(600)
"""


def test_deleted_evicted_and_preempted_mappers_do_not_count_as_failures(jobs, kube):
    run = TwoStepJob(jobs, barriers=["on_last_map"], **NO_RETRIES)
    victims = []
    for inject_fault in delete_pod, evict_pod, preempt_pod:
        victims.append(run.wait_for_next_pod("on_last_map", victims))
        inject_fault(kube, victims[-1])
    run.wait_for_next_pod("on_last_map", victims)
    run.finish_and_verify()
    assert run.count_map_attempts()[-1] > len(victims)
    assert run.read_failure_messages() == []


def test_coordinator_loss_does_not_rerun_completed_maps(jobs, kube):
    run = TwoStepJob(jobs, barriers=["on_reduce", "on_step_boundary"], **NO_RETRIES)
    run.wait_for_next_pod("on_reduce")
    first_coordinator = run.job.list_pods("coordinator")[0]["metadata"]["name"]
    delete_pod(kube, first_coordinator)
    wait_until(lambda: not kube.get("Pod", first_coordinator), "the first coordinator to be deleted")
    run.barriers["on_reduce"].release()

    second_coordinator = run.wait_for_next_pod("on_step_boundary")
    evict_pod(kube, second_coordinator)
    run.wait_for_next_pod("on_step_boundary", [second_coordinator])
    run.finish_and_verify()
    assert run.count_map_attempts() == [1] * FILE_COUNT


def test_restarted_container_keeps_its_map_outputs(jobs):
    hooks = f"{FAULT_FUNCTIONS}\non_last_map = lambda: is_first_call('crash') and kill_container()"
    run = TwoStepJob(jobs, barriers=["on_reduce"], hooks=hooks, mappers=SMALL_PODS)
    run.wait_for_next_pod("on_reduce")

    def get_restart_counts():
        return [pod["status"]["containerStatuses"][0]["restartCount"] for pod in run.job.list_pods("mapper")]

    wait_until(lambda: get_restart_counts() == [1], "the kubelet to report one restart of the one mapper")
    run.finish_and_verify()
    assert run.count_map_attempts() == [1, 1, 1, 2]


def test_running_out_of_memory_or_scratch(jobs):
    """The jobs run concurrently, because the kubelet measures emptyDir usage only periodically."""
    fail_once_hook = """
def on_last_map():
    if is_first_call("memory"):
        exhaust_memory()
    if is_first_call("scratch"):
        fill_scratch()
"""
    recovering_run = TwoStepJob(jobs, "once", hooks=FAULT_FUNCTIONS + fail_once_hook, mappers=SMALL_PODS)
    failing_runs = {
        field: TwoStepJob(
            jobs, name, hooks=f"{FAULT_FUNCTIONS}\non_last_map = {hook}", mappers=SMALL_PODS, maxAttempts=1
        )
        for name, hook, field in [
            ("memory", "exhaust_memory", "spec.mappers.resources"),
            ("scratch", "fill_scratch", "spec.mappers.scratch"),
        ]
    }
    for field, run in failing_runs.items():
        assert field in run.job.wait_for_phase("Failed")["message"]
        assert run.bucket.list_keys(f"{run.name}/out/part-") == []
        wait_until(lambda run=run: not run.job.list_pods(), "the failed job's pods to be deleted")
    recovering_run.finish_and_verify()
    assert len(recovering_run.read_failure_messages()) == 2
