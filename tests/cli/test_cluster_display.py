from datetime import UTC, datetime

import pytest

from podfold.cli.cluster_display import (
    build_job_json,
    build_status_report,
    format_job_status,
    format_job_table,
)
from podfold.cluster.options import ClusterOptions
from podfold.common.formatting import summarize_error
from podfold.schema.operator_protocol import PhaseProgress
from tests.cluster_client.job_builders import build_job

NOW = datetime(2027, 1, 1, 0, 1, 5, tzinfo=UTC)
TRACEBACK = (
    'The mapper failed:\nTraceback:\n  File "job.py", line 2\n    int(x)\nValueError: \x1b[2J\nA hint.'
)
FAILED_JOB = build_job(
    {"phase": "Failed", "message": TRACEBACK, "maps": "3/8", "counters": {"a\nb\x07": 1200}, "ledger": {}}
)


def test_job_table_has_one_line_per_job_with_an_error_summary():
    header, failed_row, pending_row = format_job_table(
        [FAILED_JOB, build_job()], NOW, include_namespace=False
    ).split("\n")
    assert failed_row.split()[:5] == ["words", "Failed", "3/8", "1m", "05s"]
    assert failed_row[header.index("MESSAGE") :] == r"ValueError: \x1b[2J"
    assert pending_row.endswith("The operator has not reconciled the job yet.")


def test_status_has_the_complete_message_and_escaped_counters():
    text = format_job_status(FAILED_JOB, NOW)
    assert TRACEBACK.replace("\x1b", r"\x1b") in text
    assert r"a b\x07  1,200" in text


def test_json_omits_the_controller_state():
    assert (
        build_job_json(FAILED_JOB).items()
        >= {"name": "words", "phase": "Failed", "message": TRACEBACK}.items()
    )
    assert "ledger" not in build_job_json(FAILED_JOB)


@pytest.mark.parametrize("phase", ["Pending", "Running", "Suspended", "Succeeded", "Failed"])
def test_every_phase_converts_to_a_status_report(phase):
    progress = {"step": 2, "inputBytes": 9, "maps": {"done": 1, "total": 4, "fraction": 0.3}, "reduces": {}}
    report = build_status_report(build_job({"phase": phase, "progress": progress}))
    assert (report.step, report.input_bytes, report.maps) == (2, 9, PhaseProgress(1, 4, 0.3))


@pytest.mark.parametrize(
    ("message", "expected_summary"), [("", ""), ("No bucket.\nCreate it.", "No bucket.")]
)
def test_summary_of_a_message_without_traceback_is_its_first_line(message, expected_summary):
    assert summarize_error(message) == expected_summary


def test_suggested_command_includes_the_cluster_flags():
    command = ClusterOptions(namespace="team", context="my lab").format_command("wait", "words")
    assert command == "`podfold wait words -n team --context 'my lab'`"
