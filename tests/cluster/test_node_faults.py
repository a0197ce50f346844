"""Disconnection or crash of a node that runs a job's workers, with or without its coordinator."""

from tests.cluster.faults import NO_RETRIES, TwoStepJob
from tests.cluster.nodes import FAULTY_NODE, STABLE_NODE, build_affinity_template, build_pinned_template
from tests.cluster.waiting import wait_until

BARRIER_HOOK = "on_last_map"


def start_job(jobs, name, coordinator_template):
    return TwoStepJob(
        jobs,
        name,
        barriers=[BARRIER_HOOK],
        coordinator={"template": coordinator_template},
        mappers={"replicas": 1, "template": build_affinity_template(FAULTY_NODE)},
        **NO_RETRIES,
    )


def list_pod_nodes(run, role):
    return [pod["spec"]["nodeName"] for pod in run.job.list_pods(role)]


def start_blocked_jobs_on_faulty_node(jobs, *names):
    """Start a job for each of `names`. Return the jobs and their mapper pods, once those are blocked.

    The first job has only its mapper on FAULTY_NODE. The others also have their coordinators there.
    """
    runs = [start_job(jobs, names[0], build_pinned_template(STABLE_NODE))]
    runs += [start_job(jobs, name, build_affinity_template(FAULTY_NODE)) for name in names[1:]]
    blocked_pods = [run.wait_for_next_pod(BARRIER_HOOK) for run in runs]
    assert [list_pod_nodes(run, "mapper") for run in runs] == [[FAULTY_NODE]] * len(runs)
    assert [list_pod_nodes(run, "coordinator") for run in runs[1:]] == [[FAULTY_NODE]] * len(runs[1:])
    return runs, blocked_pods


def test_node_is_disconnected_and_reconnected(jobs, faulty_node):
    """One stale coordinator reconnects while its job is running, the other after its job has committed."""
    runs, blocked_pods = start_blocked_jobs_on_faulty_node(jobs, "workers", "running", "finished")
    faulty_node.disconnect()
    for run in runs:
        run.wait_for_next_pod(BARRIER_HOOK, blocked_pods)
    finished = runs[-1]
    finished.finish_and_verify()
    success_marker = finished.bucket.read_success_marker("finished/out")

    faulty_node.restore()
    for run in runs:
        run.finish_and_verify()
        wait_until(lambda run=run: not run.job.list_pods(), "the old and the new pods to be deleted")
        run.check_output()
        assert run.read_failure_messages() == []
    assert finished.bucket.read_success_marker("finished/out") == success_marker


def test_node_crashes(jobs, faulty_node):
    runs, blocked_pods = start_blocked_jobs_on_faulty_node(jobs, "workers", "everything")
    faulty_node.crash()
    for run in runs:
        run.wait_for_next_pod(BARRIER_HOOK, blocked_pods)
        run.finish_and_verify()
        assert run.read_failure_messages() == []
