import pytest

from podfold.cli.cluster_commands import print_logs
from podfold.client.history_reader import is_task_match
from podfold.common.errors import RefusedError
from tests.report.history_builders import build_attempt, build_history, build_step, write_history


@pytest.mark.parametrize(
    ("task_filter", "expected"),
    [
        *(
            (task_filter, True)
            for task_filter in (None, "map", "map-3", "map-00003", "step2", "step2-map-00003-10")
        ),
        *(
            (task_filter, False)
            for task_filter in ("map-30", "map-0", "step", "step1-map-3", "reduce", "map-3-1")
        ),
    ],
)
def test_task_filter_matches_consecutive_name_components(task_filter, expected):
    assert is_task_match("step2-map-00003-10", task_filter) is expected


@pytest.fixture
def output_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed_attempt = build_attempt(index=0, state="failed", message="Out of memory.", has_log=True)
    successful_attempt = build_attempt(index=1, has_log=True)
    logs = {
        "coordinator": "planned\n",
        failed_attempt.attempt: "before\n",
        successful_attempt.attempt: "a\rb\x1b[2J\n\nc\n",
    }
    write_history(
        build_history(build_step(failed_attempt, successful_attempt, build_attempt(index=2))),
        tmp_path / "out",
        logs,
    )
    return "out/"


def test_directory_logs_are_escaped_and_failed_attempts_come_last(output_directory, capsys):
    assert print_logs(output_directory) == 0
    assert capsys.readouterr().out.splitlines() == [
        "[coordinator] planned",
        r"[step1-map-00001-1] a\rb\x1b[2J",
        "[step1-map-00001-1] ",
        "[step1-map-00001-1] c",
        "[step1-map-00000-1] before",
        "[step1-map-00000-1] Out of memory.",
    ]


def test_task_without_a_log_prints_a_notice(output_directory, capsys):
    print_logs(output_directory, task="map-2")
    assert capsys.readouterr() == ("", "No logs match --task map-2.\n")


def test_follow_is_refused_for_a_directory(output_directory):
    with pytest.raises(RefusedError, match="Omit -f"):
        print_logs(output_directory, follow=True)


def test_name_that_resolves_to_a_directory_prints_a_notice(output_directory, capsys):
    print_logs("out")
    captured = capsys.readouterr()
    assert "planned" in captured.out
    assert "the directory ./out. For the cluster job of that name, add -n" in captured.err
