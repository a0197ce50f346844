from html.parser import HTMLParser

import pytest

from podfold.cli.report_commands import write_report
from podfold.common.errors import RefusedError
from podfold.common.limits import MIB
from podfold.report.page import MAX_LOG_CHARS, MAX_LOGS
from podfold.schema.history import HISTORY_FILE
from tests.report.history_builders import (
    build_attempt,
    build_history,
    build_saturated_step,
    build_step,
    write_history,
    write_history_with_text,
)


class ParsedReport(HTMLParser):
    """Writes the report of `directory` to `tmp_path`, and collects its elements and text."""

    def __init__(self, directory, tmp_path):
        super().__init__()
        self.path = tmp_path / "report.html"
        self.elements, self.text = [], ""
        assert write_report(directory, output=self.path) == 0
        self.feed(self.path.read_text())

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    @property
    def structure(self):
        return [(tag, sorted(attributes)) for tag, attributes in self.elements]


@pytest.mark.parametrize(
    "text",
    ["<script>alert(1)</script>", '"><img src=x onerror=a>', "</title></svg></pre>&amp;", "{{ 7 * 7 }}`"],
)
def test_user_text_is_never_interpreted_as_markup(text, tmp_path):
    baseline_page = ParsedReport(write_history_with_text("sentinel", tmp_path / "sentinel"), tmp_path)
    page = ParsedReport(write_history_with_text(text, tmp_path / "markup"), tmp_path)
    assert page.structure == baseline_page.structure
    assert page.text.count(text) == baseline_page.text.count("sentinel") > 15


def test_control_characters_are_escaped(tmp_path):
    page = ParsedReport(write_history_with_text("a\x1b[2J\u202eb", tmp_path / "out"), tmp_path)
    assert r"a\x1b[2J\u202eb" in page.text
    assert {"\x1b", "\u202e"}.isdisjoint(page.path.read_text())


def test_page_references_no_external_resources(tmp_path):
    page = ParsedReport(write_history_with_text("text", tmp_path / "out"), tmp_path)
    targets = {attributes.get(name) for _, attributes in page.elements for name in ("href", "src")} - {None}
    anchors = {f"#{attributes['id']}" for _, attributes in page.elements if "id" in attributes}
    assert targets - anchors == {"data:,"}


@pytest.mark.parametrize(
    ("history", "expected_text"),
    [
        (build_history(state="failed", message="No such bucket."), "No such bucket."),
        (build_history(build_step(), state="suspended"), "has not finished"),
        (
            build_history(build_step(build_attempt(seconds=None, state="running")), state="running"),
            "has not finished",
        ),
        (
            build_history(build_step(build_attempt(seconds=0), build_attempt("reduce", seconds=0))),
            "1 partition",
        ),
    ],
)
def test_report_renders_in_every_run_state(history, expected_text, tmp_path):
    assert expected_text in ParsedReport(write_history(history, tmp_path / "out"), tmp_path).text


def test_ten_thousand_tasks_are_all_drawn_in_under_3_mib(tmp_path):
    history = build_history(build_saturated_step(10_000, worker_count=5))
    page = ParsedReport(write_history(history, tmp_path / "out"), tmp_path)
    states = [attributes["class"].split()[1:2] for tag, attributes in page.elements if tag == "rect"]
    assert states.count(["done"]) == 10_000
    assert page.path.stat().st_size < 3 * MIB


def test_logs_are_limited_and_failed_attempts_have_priority(tmp_path):
    successful_attempts = [build_attempt(index=index, has_log=True) for index in range(MAX_LOGS + 9)]
    failed_attempt = build_attempt(index=999, state="failed", has_log=True)
    logs = {attempt.attempt: "routine" for attempt in successful_attempts} | {
        failed_attempt.attempt: f"first{' ' * MAX_LOG_CHARS}last line"
    }
    page = ParsedReport(
        write_history(
            build_history(build_step(*successful_attempts, failed_attempt)), tmp_path / "out", logs
        ),
        tmp_path,
    )
    assert "last line" in page.text
    assert "first  " not in page.text
    assert page.text.count("routine") == MAX_LOGS - 1
    assert "10 more logs" in page.text


def test_attempt_name_cannot_traverse_out_of_the_directory(tmp_path):
    (tmp_path / "private.log").write_text("not for the report")
    directory = write_history(
        build_history(build_step(build_attempt(attempt="../../private", has_log=True))), tmp_path / "out"
    )
    assert "not for the report" not in ParsedReport(directory, tmp_path).text


def test_directory_without_history_is_refused(tmp_path):
    with pytest.raises(RefusedError, match="Expected the output directory"):
        write_report(str(tmp_path), output=tmp_path / "report.html")
    assert not (tmp_path / "report.html").exists()


def test_corrupt_history_is_refused(tmp_path):
    directory = write_history(build_history(), tmp_path / "out")
    (tmp_path / "out" / HISTORY_FILE).write_text('{"run": 1}')
    with pytest.raises(RefusedError, match="is not a valid history file"):
        write_report(directory, output=tmp_path / "report.html")


def test_write_error_names_the_file(tmp_path):
    with pytest.raises(RefusedError, match=r"Cannot write .*missing/report\.html"):
        write_report(
            write_history(build_history(), tmp_path / "out"), output=tmp_path / "missing/report.html"
        )
