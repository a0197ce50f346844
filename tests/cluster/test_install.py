"""Installing, testing and uninstalling podfold, and the status of a job as Helm computes it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from tests.cluster import release
from tests.cluster.jobs import Job, JobFactory, build_blocking_word_count, upload_text_files
from tests.cluster.release import read_test_manifest, run_helm
from tests.cluster.subprocesses import ROOT, run_command
from tests.cluster.waiting import wait_until

OPERATOR_POD_SELECTOR = "app.kubernetes.io/name=podfold"


def test_helm_test_passes(operator):
    assert "Phase:          Succeeded" in run_helm("test", "podfold").stdout
    assert operator.get("MapReduceJob", "podfold-test") is None


def install_job_and_wait(kube, spec, directory):
    """Write a chart with one job of `spec` to `directory`, and return the result of `helm install --wait`."""
    job = {"apiVersion": "podfold.dev/v1", "kind": "MapReduceJob", "metadata": {"name": "job"}, "spec": spec}
    (directory / "Chart.yaml").write_text("{apiVersion: v2, name: report, version: 1.0.0}")
    (directory / "job.yaml").write_text(yaml.safe_dump(job))
    (directory / "templates").mkdir()
    (directory / "templates/job.yaml").write_text('{{ .Files.Get "job.yaml" }}')
    return run_command(
        "helm", "install", "report", directory, "-n", kube.namespace, "--wait", "--timeout=3m", check=False
    )


def test_helm_waits_until_a_job_has_succeeded(jobs, kube, bucket, tmp_path):
    upload_text_files(bucket)
    barrier = bucket.create_barrier()
    with ThreadPoolExecutor() as pool:
        install_future = pool.submit(
            install_job_and_wait, kube, jobs.build_spec(build_blocking_word_count(barrier)), tmp_path
        )
        barrier.wait_for_pods()
        assert not install_future.done()
        barrier.release()
        assert install_future.result().returncode == 0
    assert Job(kube, "job").get_status()["phase"] == "Succeeded"


def test_helm_reports_a_failed_job(jobs, kube, tmp_path):
    result = install_job_and_wait(kube, jobs.build_spec("not Python at all"), tmp_path)
    assert result.returncode != 0
    assert "status: Failed" in result.stderr
    assert "deadline exceeded" not in result.stderr


@pytest.fixture
def reinstall_afterwards():
    yield
    release.install_release("--take-ownership")


@pytest.mark.disruptive
@pytest.mark.usefixtures("reinstall_afterwards")
def test_uninstall_keeps_jobs_and_the_static_manifest_installs_everything(jobs, kube, bucket, operator):
    expected = upload_text_files(bucket)
    suspended_job = jobs.create(name="retained", suspend=True)
    suspended_job.wait_for_phase("Suspended")
    run_helm("uninstall", "podfold")
    wait_until(lambda: not operator.list("Pod", OPERATOR_POD_SELECTOR), "the operator to terminate")
    assert suspended_job.get_status()["phase"] == "Suspended"

    # With no operator left to remove a finalizer, this would hang if jobs had one.
    run_command("kubectl", "delete", "crd", "mapreducejobs.podfold.dev", "cronmapreducejobs.podfold.dev")
    run_command("kubectl", "apply", "--filename=-", input=read_test_manifest(ROOT / "manifests/install.yaml"))
    run_command(
        "kubectl", "wait", "--for=condition=Established", "--timeout=3m", "crd/mapreducejobs.podfold.dev"
    )
    jobs.create().wait_for_phase("Succeeded")
    assert bucket.read_counts() == expected


@pytest.mark.disruptive
@pytest.mark.usefixtures("reinstall_afterwards")
def test_listed_namespaces_and_job_defaults(kube, create_namespace, bucket, operator):
    expected = upload_text_files(bucket)
    release.install_release(
        namespaces=[kube.namespace],
        jobDefaults={"partitions": 3},
        networkPolicy={"enabled": True},
    )
    wait_until(
        lambda: len(operator.list("Pod", OPERATOR_POD_SELECTOR)) == 1, "the previous operator to terminate"
    )
    assert operator.get("ClusterRoleBinding", "podfold-jobs") is None

    unwatched_job = JobFactory(create_namespace(), bucket).create(
        output={"path": bucket.build_url("unwatched")}
    )
    JobFactory(kube, bucket).create().wait_for_phase("Succeeded")
    assert bucket.read_counts() == expected
    assert len(bucket.read_success_marker()["files"]) == 3
    assert "phase" not in unwatched_job.get_status()
    unwatched_job.delete()
