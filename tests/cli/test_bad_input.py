"""Invalid input produces one error message and no partial output."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.cli_helpers import (
    WORD_COUNT,
    read_counters,
    read_output_lines,
    read_parts,
    run_cli,
    run_job_file,
    strip_progress_lines,
    write_file,
)


@pytest.fixture(autouse=True)
def create_input_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_file("in/a.txt", "1\n2\nthree\n4\n")


def test_usage_errors_exit_with_2():
    assert "--partitons" in run_cli("run", "job.py", "--partitons", "2", status=2).stderr
    assert "glob in quotes" in run_cli("run", "job.py", "-i", "a.txt", "b.txt", status=2).stderr
    assert "-p k: expected NAME=VALUE" in run_cli("run", "job.py", "-p", "k", status=2).stderr
    assert 'Did you mean "run"' in run_cli("rnu", status=2).stderr


def test_error_names_the_missing_input():
    message = run_job_file(WORD_COUNT, "-i", "nonexistent", status=2)
    assert "nonexistent" in message
    assert strip_progress_lines(message).count("\n") == 1
    assert not read_parts()


def test_non_empty_output_directory_is_not_modified():
    write_file("out/notes.txt", "unrelated")
    assert "--overwrite" in run_job_file(WORD_COUNT, status=2)
    assert [path.name for path in Path("out").iterdir()] == ["notes.txt"]


def test_invalid_credentials_error_omits_the_secret():
    class AccessDeniedHandler(BaseHTTPRequestHandler):
        def send_access_denied(self):
            body = b"<Error><Code>InvalidAccessKeyId</Code><Message>No such key.</Message></Error>"
            self.send_response(403)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_HEAD = send_access_denied  # noqa: N815

    with ThreadingHTTPServer(("127.0.0.1", 0), AccessDeniedHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        variables = [f"AWS_ENDPOINT_URL=http://127.0.0.1:{server.server_port}", "AWS_ACCESS_KEY_ID=who"]
        flags = [f"--env={variable}" for variable in (*variables, "AWS_SECRET_ACCESS_KEY=hunter2")]
        try:
            message = run_job_file(WORD_COUNT, "-i", "s3://books/", *flags, status=2)
        finally:
            server.shutdown()
    assert "s3://books" in message
    assert "credentials" in message
    assert "hunter2" not in message


def test_syntax_error_shows_the_source_line():
    message = run_job_file("def mapper(offset, line)\n    yield line, 1\n", status=2)
    assert 'File "mine.py", line 1\n    def mapper(offset, line)\n' in message
    assert not read_parts()


def test_exception_shows_user_frames_input_file_and_record():
    message = run_job_file("def mapper(offset, line):\n    yield int(line), 1\n", status=1)
    assert message.count("File ") == 1
    assert 'File "mine.py", line 2, in mapper\n    yield int(line), 1' in message
    assert "in/a.txt" in message
    assert "'three'" in message
    assert [path.name for path in Path("out").iterdir()] == ["_logs"]


def test_bad_records_are_skipped_atomically_counted_and_shown():
    job = "def mapper(offset, line):\n    yield 'seen', line\n    yield 'twice', 2 * int(line)\n"
    assert "three" in run_job_file(job, "--max-bad-records", "1")
    assert read_output_lines() == ["seen\t1", "seen\t2", "seen\t4", "twice\t2", "twice\t4", "twice\t8"]
    assert read_counters()["podfold.bad_records"] == 1


def test_credential_in_a_bad_record_error_is_redacted():
    job = "import os\ndef mapper(offset, line):\n    raise ValueError(os.environ['API_TOKEN'])\n"
    summary = run_job_file(job, "--max-bad-records", "9", "--env", "API_TOKEN=example-token")
    for text in (summary, next(Path().glob("*/_logs/history.json")).read_text()):
        assert ("<API_TOKEN>" in text, "example-token" in text) == (True, False)


def test_max_bad_records_applies_across_tasks():
    job = "def mapper(offset, line):\n    raise ValueError(line)\n"
    assert "--max-bad-records" in run_job_file(job, "--max-bad-records", "3", "--split-size", "2", status=1)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def mapper(offset, line):\n    return 'ab', 'cd'", "yield"),
        (WORD_COUNT + "def combiner(word, counts):\n    yield word + '!', sum(counts)", "key"),
        (WORD_COUNT.replace("yield word, 1", "yield [word], 1"), "list"),
        ("def mapper(offset, line):\n    breakpoint()", "podfold.testing.run"),
    ],
    ids=["returned-pair", "changed-key", "list-as-key", "breakpoint"],
)
def test_job_errors_detected_at_run_time(source, message):
    write_file("in/b.txt", "1 1 1\n")
    assert message in run_job_file(source, status=1)
    assert not read_parts()


def test_csv_row_used_as_a_line_suggests_the_text_format():
    write_file("in/b.csv", "name,city\nAnn,Paris\n")
    assert "--input-format text" in run_job_file(WORD_COUNT, status=1)


def test_report_of_a_missing_directory_mentions_the_job_lookup(monkeypatch):
    monkeypatch.setenv("KUBECONFIG", "absent")
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    assert "typo is not a local directory" in run_cli("report", "typo", status=2).stderr


def test_control_characters_in_an_error_are_escaped():
    message = run_job_file("raise ValueError('\\x1b[2J')", status=2)
    assert "\x1b" not in message
    assert "ValueError: \\x1b[2J" in message
