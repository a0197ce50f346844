import pytest

from podfold.common import redaction
from podfold.worker.diagnostics import LOG_HEAD_CHARS, LOG_TAIL_CHARS, TaskLog


def write_log(*chunks, echo=False):
    log = TaskLog("map-1", echo=echo)
    for chunk in chunks:
        log.write(chunk)
    return log.finish()


@pytest.mark.parametrize(
    ("chunks", "expected"),
    [
        ([], ""),
        ([b"a\n\nb"], "a\n\nb\n"),
        ([b"\n"], "\n"),
        ([b"na\xc3", b"\xafve\n"], "naïve\n"),
        ([b"\xff\n"], "\\xff\n"),
    ],
)
def test_log_decodes_chunks_into_lines(chunks, expected):
    assert write_log(*chunks) == expected


def test_long_log_retains_its_head_and_tail():
    text = write_log(*(b"line %d\n" % number for number in range(100_000)))
    assert text.startswith("line 0\n")
    assert text.endswith("line 99999\n")
    assert "characters omitted" in text
    assert len(text) < LOG_HEAD_CHARS + LOG_TAIL_CHARS + 100


def test_unterminated_line_is_truncated():
    assert len(write_log(*[b"x" * 10_000] * 1000)) < LOG_HEAD_CHARS + LOG_TAIL_CHARS + 100


def test_lines_are_echoed_once_complete(capsys):
    log = TaskLog("map-1", echo=True)
    log.write(b"one\ntwo\nthr")
    assert capsys.readouterr().out == "[map-1] one\n[map-1] two\n"
    log.finish()
    assert capsys.readouterr().out == "[map-1] thr\n"


def test_credential_is_redacted_even_across_writes(monkeypatch, request, capsys):
    monkeypatch.setenv("PODFOLD_INPUT_AWS_SECRET_ACCESS_KEY", "wJalrXUtnFEMI")
    monkeypatch.setenv("SORT_KEY", "name")
    redaction._get_secret_names.cache_clear()
    request.addfinalizer(redaction._get_secret_names.cache_clear)
    assert (
        write_log(b"name=wJalr", b"XUtnFEMI\n", echo=True) == "name=<PODFOLD_INPUT_AWS_SECRET_ACCESS_KEY>\n"
    )
    assert "wJalr" not in capsys.readouterr().out
