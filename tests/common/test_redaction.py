import json
import reprlib
import shlex
from pathlib import Path
from urllib.parse import quote, urlencode

import pytest

from podfold.common.redaction import MAX_LINE_CHARS, RedactingLineBuffer, redact_secrets, register_secrets
from tests.cli_helpers import read_output_lines, run_cli, run_job_file, write_file

TOKEN = "Zq7xK2mVb9TfR4wLp8NcY3hJd6Gs"
ESCAPED_SECRET = "Zq7x'K2m\\Vb9\"TfR é/4w+Lp8\nNcY3\thJd6Gs"


def register_params(params):
    register_secrets(params)


@pytest.fixture(autouse=True)
def reset_params():
    yield
    register_params({})


def assert_no_fragment(text, secret=TOKEN):
    fragments = {secret[offset : offset + 4] for offset in range(len(secret) - 3)}
    assert not [fragment for fragment in fragments if fragment in text], text


@pytest.mark.parametrize(
    "name",
    [
        *(
            "API_TOKEN",
            "token",
            "accessToken",
            "GITHUB_TOKEN_2",
            "token_prod",
            "api_key",
            "apiKey",
            "api-key",
        ),
        *("APIKEY", "x.api.key", "secret", "client_secret", "SECRET_KEY_BASE", "password", "PGPASSWORD"),
        *(
            "db_passwd",
            "DB_PASS",
            "pwd",
            "PWD",
            "MYSQL_PWD",
            "passphrase",
            "credentials",
            "auth",
            "AUTH_HEADER",
        ),
        *("jwt", "SESSION_COOKIE"),
        *("Authorization", "privateKey", "AWS_ACCESS_KEY_ID", "STRIPE_KEY", "STORAGE_CONNECTION_STRING"),
    ],
)
def test_value_of_secret_name_is_redacted(name):
    register_params({name: "correcthorse"})
    assert redact_secrets("got correcthorse.") == f"got <{name}>."


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("sort_key", "timestamp"),
        ("SORT_KEY", "timestamp"),
        ("key", "customer_id"),
        ("user_key", "customer_id"),
        ("max_tokens", "10000000"),
        ("tokenizer", "bert-base-uncased"),
        ("eos_token", "<|endoftext|>"),
        ("token", "word"),
        ("first_pass", "tokenize"),
        ("author", "Shakespeare"),
        ("auth", "false"),
        ("password_file", "/run/secrets/database"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/etc/google/account.json"),
        ("PWD", "/home/someone/project"),
        ("OLDPWD", "/home/someone/project"),
        ("HOME_PAGE", "https://example.com:8443/people/@me?sort_key=timestamp"),
    ],
)
def test_ordinary_value_is_unchanged(name, value):
    register_params({name: value})
    assert redact_secrets(f"got {value}") == f"got {value}"


@pytest.mark.parametrize(
    ("value", "secret"),
    [
        ("postgres://me:hunter2@home@db:5432/x", "hunter2@home"),
        ("postgres://me:hunter%402@db/x", "hunter@2"),
        (f"https://{TOKEN}@example.com/1", TOKEN),
        (f"https://example.com/?token={TOKEN}&page=1", TOKEN),
        ("host=db password='two words' user=me", "two words"),
        ("Server=db;Pwd=hunter2;", "hunter2"),
        (json.dumps({"user": "me", "login": {"apiKey": TOKEN}}), TOKEN),
        (f"Authorization: Bearer {TOKEN}", TOKEN),
    ],
)
def test_secret_inside_value_is_redacted(monkeypatch, value, secret):
    monkeypatch.delenv("PYTEST_CURRENT_TEST")  # It contains the value.
    register_params({"dsn": value})
    assert redact_secrets(f"me, {secret}, db") == "me, <dsn>, db"


@pytest.mark.parametrize("name", ["password", "API_TOKEN"])
def test_short_secret_is_redacted_only_as_a_word(name):
    register_params({name: "cats"})
    assert redact_secrets("got=cats, bobcats") == f"got=<{name}>, bobcats"


@pytest.mark.parametrize(
    "encode",
    [
        str,
        repr,
        ascii,
        json.dumps,
        quote,
        shlex.quote,
        lambda secret: repr(secret.encode()),
        lambda secret: urlencode({"t": secret}),
        lambda secret: repr(ValueError(json.dumps({"t": secret}))),
    ],
)
@pytest.mark.parametrize("secret", [ESCAPED_SECRET, "Zq7x'K2mVb9"])
def test_escaped_secret_is_redacted(encode, secret):
    register_params({"token": secret})
    assert_no_fragment(redact_secrets(encode(secret)))
    assert redact_secrets(encode(secret)).count("<token>") == 1


def test_secret_is_redacted_wherever_reprlib_truncates_it():
    register_params({"token": TOKEN})
    for padding in range(30):
        assert_no_fragment(redact_secrets(reprlib.repr("-" * padding + TOKEN + "-" * (30 - padding))))


def test_stream_is_redacted_across_writes_and_lines():
    register_params({"token": ESCAPED_SECRET})
    buffer = RedactingLineBuffer()
    text = "".join(buffer.write(bytes([byte])) for byte in ESCAPED_SECRET.encode()) + buffer.flush()
    assert text == "<token>\n<token>\n"


def test_long_line_is_not_split_inside_a_secret():
    register_params({"token": TOKEN})
    data = f"{TOKEN} ".encode() * (MAX_LINE_CHARS // 10)
    buffer = RedactingLineBuffer()
    text = "".join(buffer.write(data[offset : offset + 1000]) for offset in range(0, len(data), 1000))
    assert set((text + buffer.flush()).split()) == {"<token>"}


LEAKING_JOB = """
import os, sys
from podfold import Step, task

TOKEN = task.params["API_TOKEN"]
print("top level", TOKEN, repr(os.environ["dbPassword"]))

def mapper(offset, line):
    print("mapper", task.params, file=sys.stderr)
    if line == "bad":
        raise ValueError("-" * 1700 + TOKEN * 20)
    yield TOKEN, 1
    yield "-" * 90 + TOKEN + "-" * 200, 1

def reducer(key, values):
    yield key, sum(values)

def steps():
    sys.stdout.write("steps " + TOKEN[:9])
    sys.stdout.write(TOKEN[9:])
    yield Step(mapper, reducer)
    if "fail" in task.params:
        raise RuntimeError(TOKEN)
"""


@pytest.fixture
def secret_flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_file("in", "good\nbad\n")
    return ["-p", f"API_TOKEN={TOKEN}", "--env", f"dbPassword={ESCAPED_SECRET}"]


def read_diagnostics():
    """Return the logs and the report of the run in `out`."""
    run_cli("report", "out", "-o", "report.html")
    return "".join(path.read_text("utf-8") for path in [*Path("out/_logs").iterdir(), Path("report.html")])


def test_successful_job_keeps_secret_only_in_its_output(secret_flags):
    terminal = run_job_file(LEAKING_JOB, *secret_flags, "--max-bad-records", "1")
    diagnostics = read_diagnostics()
    assert_no_fragment(terminal + diagnostics)
    for expected in ("top level <API_TOKEN> ", "<dbPassword>", "steps <API_TOKEN>", ": '<API_TOKEN>'}"):
        assert expected in diagnostics
    assert f"{TOKEN}\t1" in read_output_lines()


@pytest.mark.parametrize("flags", [[], ["--max-bad-records", "1", "-p", "fail=1"]], ids=["task", "steps"])
def test_raised_secret_is_redacted(secret_flags, flags):
    terminal = run_job_file(LEAKING_JOB, *secret_flags, *flags, status=1)
    assert "<API_TOKEN>" in terminal
    assert_no_fragment(terminal + read_diagnostics())


def test_secret_raised_on_import_is_redacted(secret_flags):
    terminal = run_job_file("from podfold import task\nraise KeyError(task.params)", *secret_flags, status=2)
    assert "KeyError: {'API_TOKEN': '<API_TOKEN>'}" in terminal


def test_secret_in_streaming_stderr_is_redacted(secret_flags):
    command = 'echo "$API_TOKEN $dbPassword" >&2; printf "%8186s%s\\n" "" "$API_TOKEN" >&2; exit 3'
    flags = ["-D", f"API_TOKEN={TOKEN}", *secret_flags[2:], "--max-attempts", "1"]
    result = run_cli("run", "--mapper", command, "-i", "in", "-o", "out", *flags, status=1)
    assert "<API_TOKEN> <dbPassword>" in result.stderr
    assert_no_fragment(result.stderr + read_diagnostics())


def test_failure_in_journal_is_redacted(secret_flags):
    # The job's code runs in the coordinator, so it can disable the clean-up that deletes the journal.
    patch = "from podfold.storage.local import LocalStore\nLocalStore.delete = lambda *_: None\n"
    run_job_file(patch + LEAKING_JOB, *secret_flags, "--max-bad-records", "1", "-p", "fail=1", status=1)
    journal = "".join(path.read_text("utf-8") for path in Path("out/_podfold/journal").rglob("*.json"))
    assert "RuntimeError: <API_TOKEN>" in journal
    assert_no_fragment(journal)
