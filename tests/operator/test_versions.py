import pytest

from podfold.schema.pod_template import build_container_template
from tests.operator.state_builders import (
    COORDINATOR_POD,
    build_connection,
    build_container_patch,
    build_pod,
    build_started_job,
    build_terminated_state,
    compute_plan,
    get_deleted_names,
)

OLD_MAPPERS = {"template": build_container_template({"image": "old:1"})}
INCOMPATIBLE_MAPPER_CONNECTION = build_connection(incompatible_workers=("mapper-1",))


@pytest.mark.parametrize(
    ("error", "setting"),
    [
        ("Object contains unknown field `quoting` - at `$.spec.input`", "spec.input.quoting"),
        ("Object contains unknown field `cache` - at `$.spec`", "spec.cache"),
        ("Invalid enum value 'warc' - at `$.spec.input.format`", "spec.input.format: 'warc'"),
    ],
)
def test_setting_unsupported_by_image_fails_job(error, setting):
    termination = build_terminated_state(
        message=f"Traceback (most recent call last):\nmsgspec.ValidationError: {error}\n"
    )
    coordinator = build_pod(
        "coordinator-1", {"status": {"phase": "Failed"}}, build_container_patch(termination)
    )
    plan = compute_plan(build_started_job("Pending", image="old:1"), coordinator)
    assert (plan.status.phase, plan.status.conditions[0].reason, plan.creations) == ("Failed", "Refused", ())
    assert f"old:1 does not support {setting}." in plan.status.message


def test_incompatible_default_image_is_replaced_by_role_image():
    running_job = build_started_job("Running", mappers=OLD_MAPPERS)
    plan = compute_plan(
        running_job, COORDINATOR_POD, build_pod("mapper-1"), connection=INCOMPATIBLE_MAPPER_CONNECTION
    )
    assert (plan.status.controller_state.image, get_deleted_names(plan)) == (
        "old:1",
        ["coordinator-1", "mapper-1"],
    )


@pytest.mark.parametrize(
    ("status", "spec"),
    [
        ({}, {"image": "new:1"}),
        (
            {"ledger": {"image": "new:1"}},
            {"reducers": {"template": build_container_template({"image": "new:1"})}},
        ),
    ],
)
def test_incompatible_pinned_images_fail_job(status, spec):
    running_job = build_started_job("Running", status, mappers=OLD_MAPPERS, **spec)
    stop = compute_plan(
        running_job, COORDINATOR_POD, build_pod("mapper-1"), connection=INCOMPATIBLE_MAPPER_CONNECTION
    ).sync_target.request.stop
    assert stop.kind == "fail"
    assert "old:1 (spec.mappers) and new:1 (spec.coordinator)" in stop.message
