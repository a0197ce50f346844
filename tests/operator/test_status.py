"""The status is bounded in size, valid JSON and rate-limited for any coordinator report."""

import json
import math

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from podfold.schema.operator_protocol import PhaseProgress
from podfold_operator.job.reconcile.rate_limits import is_status_update_due
from podfold_operator.kube.objects import compute_max_json_size, truncate_message
from tests.operator.state_builders import (
    COORDINATOR_POD,
    build_connection,
    build_job,
    build_pod,
    build_restarted_patch,
    build_started_job,
    build_state,
    compute_plan,
    get_past_time,
)

MAX_UINT64 = 2**64 - 1


@pytest.mark.parametrize("state", ["running", "failed"])
@pytest.mark.parametrize("character", ["x", "<", "\N{SNOWMAN}", "\N{PILE OF POO}", "\x1b", '"'])
def test_largest_status_is_under_16_kib(state, character):
    progress = PhaseProgress(MAX_UINT64, MAX_UINT64, math.nan)
    counters = {f"{character * 20}{index}": MAX_UINT64 for index in range(1000)}
    connection = build_connection(
        state,
        message=character * 100_000,
        step=MAX_UINT64,
        steps=MAX_UINT64,
        maps=progress,
        reduces=progress,
        counters=counters,
    )
    crashed_pods = [
        build_pod(f"reducer-{10_000 + index}", build_restarted_patch(100)) for index in range(500)
    ]
    controller_state = {"avoidedNodes": [letter * 253 for letter in "abcd"], "image": "i" * 255}
    running_job = build_started_job("Running", {"ledger": controller_state}, backoffLimit=10**6)
    status = compute_plan(running_job, COORDINATOR_POD, *crashed_pods, connection=connection).status
    encoded_status = json.dumps(msgspec.to_builtins(status), separators=(",", ":"), allow_nan=False)
    assert len(encoded_status.replace("<", r"\u003c")) < 16 * 1024
    assert len(status.counters) + status.counters_omitted == 1000


def test_built_in_counters_have_priority_and_non_finite_values_are_omitted():
    counters = {f"a{index}": index for index in range(1000)} | {"podfold.input_records": 5, "A": math.inf}
    status = compute_plan(
        build_started_job("Running"), COORDINATOR_POD, connection=build_connection(step=1, counters=counters)
    ).status
    assert status.counters["podfold.input_records"] == 5
    assert "A" not in status.counters


@pytest.mark.parametrize(
    ("state", "counters", "reduces"), [("planning", {"n": 1}, "1/2"), ("succeeded", {"n": 2}, "")]
)
def test_report_without_step_updates_counters_only_if_succeeded(state, counters, reduces):
    running_job = build_started_job("Running", {"counters": {"n": 1}, "reduces": "1/2"})
    status = compute_plan(
        running_job, COORDINATOR_POD, connection=build_connection(state, counters={"n": 2})
    ).status
    assert (status.counters, status.reduces) == (counters, reduces)


@settings(derandomize=True, database=None, deadline=None)
@given(st.text(), st.integers(1, 50), st.integers(100, 400))
def test_truncate_message_respects_limit_and_is_idempotent(text, repeat_count, max_bytes):
    truncated_message = truncate_message(text * repeat_count, max_bytes)
    assert compute_max_json_size(truncated_message) <= max_bytes
    assert truncate_message(truncated_message, max_bytes) == truncated_message


def test_truncated_traceback_retains_first_and_last_line():
    truncated_message = truncate_message(
        "Map 3 failed\n" + "  frame\n" * 5000 + "ValueError: \x1b[2Jno", 1024
    )
    assert truncated_message.startswith("Map 3 failed\n")
    assert truncated_message.endswith("ValueError: \N{REPLACEMENT CHARACTER}[2Jno")


@pytest.mark.parametrize(
    ("connection", "update_age_seconds", "is_due"),
    [
        (build_connection(step=1), 100, False),
        (build_connection(step=2), 1, False),
        (build_connection(step=2), 2, True),
        (build_connection("succeeded", step=1), 0, True),
        (build_connection(step=1, failing_seconds=10), 0, True),
    ],
)
def test_only_progress_updates_are_rate_limited(connection, update_age_seconds, is_due):
    stored_job = build_job(
        compute_plan(
            build_started_job("Running"), COORDINATOR_POD, connection=build_connection(step=1)
        ).status
    )
    status = compute_plan(stored_job, COORDINATOR_POD, connection=connection).status
    assert is_status_update_due(build_state(stored_job), status, get_past_time(update_age_seconds)) is is_due
