import pytest

from podfold.cli import progress
from podfold.common.formatting import escape_control_characters, format_seconds, format_size
from podfold.schema.operator_protocol import JobStatusReport, PhaseProgress


def build_running_report(fraction, **fields):
    maps = PhaseProgress(int(fraction * 10), 10, fraction)
    return JobStatusReport(1, "running", step=1, steps=2, maps=maps, input_bytes=100 * 2**20, **fields)


def test_pipe_gets_periodic_lines_with_throughput_and_remaining_time(capsys, monkeypatch):
    now_seconds = 0
    monkeypatch.setattr(progress, "monotonic", lambda: now_seconds)
    with progress.ProgressDisplay() as display:
        for now_seconds in range(8):
            display.update(build_running_report(now_seconds / 10))
    assert capsys.readouterr().err == "Step 1 of 2; map 5/10 (50%), 10.0 MiB/s, 5.0 s left\n"


def test_terminal_gets_bars_and_an_escaped_message(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    with progress.ProgressDisplay() as display:
        display.update(build_running_report(0.5, message="[red]\x1b]0;title\a"))
    stderr = capsys.readouterr().err
    assert "━" in stderr
    assert "5/10" in stderr
    assert r"[red]\x1b]0;title\x07" in stderr


def test_summary_has_duration_records_bytes_counters_and_output_directory(capsys):
    counters = {"podfold.input_records": 1200, "podfold.input_bytes": 2048, "podfold.output_records": 1}
    counters |= {"podfold.output_bytes": 9, "podfold.bad_records": 1, "mass": 0.5}
    progress.print_summary(
        JobStatusReport(1, "succeeded", counters=counters, bad_records=("a.txt",)), "/out", 1.5
    )
    assert capsys.readouterr().err.splitlines() == [
        "Done in 1.5 s: /out",
        "  Read         1,200 records, 2.0 KiB",
        "  Wrote        1 record, 9 B",
        "  mass         0.5",
        "  Bad records  1 skipped",
        "    a.txt",
    ]


@pytest.mark.parametrize(
    ("function", "value", "text"),
    [
        (escape_control_characters, "é\t\n\r\x1b\x9b\u202e\udcff", "é\t\n\\r\\x1b\\x9b\\u202e\\udcff"),
        (format_size, 1023, "1023 B"),
        (format_size, 3 * 2**40, "3.0 TiB"),
        (format_seconds, 245, "4m 05s"),
        (format_seconds, 7260, "2h 01m"),
    ],
)
def test_formatting_functions(function, value, text):
    assert function(value) == text
