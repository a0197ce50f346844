import base64
import json

import pytest

from podfold.coordinator.planning.steps import fuse_steps
from podfold.job.aggregates import Sum
from podfold.job.step import Step
from podfold.schema.pod_template import build_container_template
from podfold_operator.job.pods.manifests import build_secret_manifest
from tests.operator.state_builders import (
    COORDINATOR_POD,
    build_connection,
    build_job,
    build_started_job,
    compute_plan,
)

MAP_ON_MAPPERS_ONLY = {"mapper": ("coordinator", "reducer")}
NOT_ON_COORDINATOR = {"mapper": ("coordinator",), "reducer": ("coordinator",)}
OWN_ROLE_ONLY = MAP_ON_MAPPERS_ONLY | {"reducer": ("coordinator", "mapper")}


def build_template(**variables):
    return build_container_template(
        {"env": [{"name": name, "value": value} for name, value in variables.items()]}
    )


def build_role(**resources):
    return {"resources": resources}


MODEL_V2 = {"template": build_template(MODEL="v2")}
GPU_NODE = {"template": {"spec": {"nodeSelector": {"gpu": "yes"}}}}


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({}, {}),
        ({"image": "own:1", "template": build_template(MODEL="v2"), "mappers": {"replicas": 9}}, {}),
        ({"mappers": MODEL_V2}, MAP_ON_MAPPERS_ONLY),
        ({"mappers": MODEL_V2 | {"replicas": 0}}, MAP_ON_MAPPERS_ONLY),
        ({"mappers": GPU_NODE}, MAP_ON_MAPPERS_ONLY),
        ({"mappers": MODEL_V2, "reducers": MODEL_V2}, NOT_ON_COORDINATOR),
        (
            {"mappers": MODEL_V2, "coordinator": {"template": build_template(A="1", MODEL="v2")}},
            {"mapper": ("reducer",)},
        ),
        (
            {"mappers": MODEL_V2, "template": build_template(MODEL="v1")},
            MAP_ON_MAPPERS_ONLY | {"reducer": ("mapper",)},
        ),
        ({"mappers": MODEL_V2, "reducers": GPU_NODE}, OWN_ROLE_ONLY),
        ({"reducers": MODEL_V2 | {"replicas": 0}}, {"reducer": ("coordinator",)}),
        (
            {"mappers": {"template": build_container_template({"image": "gpu:1"})}},
            MAP_ON_MAPPERS_ONLY | {"reducer": ("mapper",)},
        ),
        ({"mappers": build_role(limits={"nvidia.com/gpu": 1})}, MAP_ON_MAPPERS_ONLY),
        ({"mappers": build_role(requests={"memory": "256Mi"})}, MAP_ON_MAPPERS_ONLY),
        ({"mappers": {"scratch": "50Gi"}}, MAP_ON_MAPPERS_ONLY),
        (
            {
                "mappers": build_role(requests={"memory": "1024Mi"}),
                "reducers": build_role(limits={"memory": "1Gi"}),
            },
            NOT_ON_COORDINATOR,
        ),
        (
            {"mappers": build_role(limits={"cpu": "500m"}), "reducers": build_role(limits={"cpu": 2})},
            NOT_ON_COORDINATOR | {"reducer": ("coordinator", "mapper")},
        ),
    ],
)
def test_role_is_excluded_unless_it_has_all_user_settings(spec, expected):
    assert (
        compute_plan(build_started_job("Running", **spec), COORDINATOR_POD).sync_target.request.excluded_roles
        == expected
    )


@pytest.mark.parametrize(("mappers", "is_reported"), [(MODEL_V2, True), ({}, False)])
def test_map_tasks_without_eligible_pod_are_reported(mappers, is_reported):
    plan = compute_plan(
        build_started_job("Running", mappers=mappers | {"replicas": 0}),
        COORDINATOR_POD,
        connection=build_connection(),
    )
    assert ("spec.mappers.replicas is 0" in plan.status.message) == is_reported


def test_invalid_extended_resource_quantity_is_rejected():
    assert (
        "spec.mappers.resources"
        in build_job(mappers=build_role(limits={"nvidia.com/gpu": "one"})).validation_error
    )


@pytest.mark.parametrize(("spec", "expected_group_sizes"), [({}, [3]), ({"mappers": MODEL_V2}, [2, 1])])
def test_mapper_is_fused_into_reduce_tasks_only_if_reducer_pods_can_map(spec, expected_group_sizes):
    job_file = json.loads(
        base64.b64decode(build_secret_manifest(build_job(**spec), b"key")["data"]["job.json"])
    )
    steps = [Step(), Step(reducer=Sum()), Step()]
    groups = fuse_steps(steps, skips_records=False, reducers_can_map=job_file["reducers_can_map"])
    assert list(map(len, groups)) == expected_group_sizes
