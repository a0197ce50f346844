"""The report and the dashboard, in a real browser."""

import http.client
import os
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from podfold.cli.report_commands import write_report
from tests.cli_helpers import WORD_COUNT
from tests.cluster.command_line import CliRunner
from tests.cluster.jobs import upload_text_files
from tests.cluster.waiting import WAIT_TIMEOUT_SECONDS
from tests.report.history_builders import (
    build_history,
    build_saturated_step,
    write_history,
    write_history_with_text,
)

MARKUP = "<img src=x onerror=alert(1)></pre><script>alert(2)</script>"

# Without these flags, Chromium sends background requests to Google's servers.
OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    assert executable, "Install Chromium, or set CHROMIUM to its path."
    expect.set_options(timeout=WAIT_TIMEOUT_SECONDS * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=OFFLINE_FLAGS)


@pytest.fixture
def page(browser):
    """A page that records its request URLs, and its console messages (such as CSP violations) and dialogs."""
    with browser.new_context() as context:
        page = context.new_page()
        page.set_default_timeout(WAIT_TIMEOUT_SECONDS * 1000)
        page.requested_urls, page.browser_messages = [], []
        page.on("request", lambda request: page.requested_urls.append(request.url))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda message: page.browser_messages.append(message))
        yield page


@pytest.fixture
def dashboard(jobs, tmp_path):
    with CliRunner(jobs, tmp_path).start("dashboard") as process:
        process.url = process.stdout.readline().strip()
        assert process.url, process.stderr.read()
        yield process


def open_report(page, directory, tmp_path):
    write_report(directory, output=tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())


@pytest.mark.parametrize(
    ("scheme", "card_color"), [("light", "rgb(255, 255, 255)"), ("dark", "rgb(24, 28, 35)")]
)
def test_a_report_shows_markup_as_text_and_loads_nothing(scheme, card_color, page, tmp_path):
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": 400, "height": 800})
    open_report(page, write_history_with_text(MARKUP, tmp_path / "out"), tmp_path)

    expect(page.locator("#cause pre")).to_have_text(MARKUP)
    expect(page.locator("#recommendations")).to_contain_text(f"One key is 95% of the shuffle: {MARKUP}")
    expect(page.locator("#cause")).to_have_css("background-color", card_color)
    assert page.locator("img, script").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 400
    assert (page.requested_urls, page.browser_messages) == ([page.url], [])


def test_clicking_a_failed_attempt_opens_its_log(page, tmp_path):
    open_report(page, write_history_with_text("text", tmp_path / "out"), tmp_path)
    log = page.locator("#logs pre").first
    expect(log).to_be_hidden()
    page.locator(".timeline rect.failed").click()
    expect(log).to_be_visible()


def test_ten_thousand_tasks_fit_one_screen_with_every_failure_marked(page, tmp_path):
    step = build_saturated_step(10_000, worker_count=8)
    open_report(page, write_history(build_history(step), tmp_path / "out"), tmp_path)
    failure_count = sum(attempt.state == "failed" for attempt in step.attempts)
    assert page.locator(".timeline rect").count() == 10_000 + failure_count
    assert page.locator(".timeline .mark.failed").count() == failure_count > 0
    assert page.locator(".timeline").bounding_box()["height"] < page.viewport_size["height"]


def test_the_dashboard_lists_jobs_live_and_opens_their_reports(page, dashboard, jobs, bucket):
    page.goto(dashboard.url)
    expect(page.locator("#jobs")).to_contain_text("There are no jobs")

    upload_text_files(bucket)
    jobs.create(WORD_COUNT, name="counted")
    jobs.create(f"raise ValueError({MARKUP!r})", name="refused", output={"path": bucket.build_url("other/")})
    expect(page.locator("tr", has_text="counted")).to_contain_text("Succeeded")
    expect(page.locator("tr", has_text="refused")).to_contain_text(MARKUP)

    page.get_by_role("link", name="counted").click()
    expect(page.locator(".keys")).to_contain_text("'word")
    page.get_by_role("link", name="All jobs").click()
    page.get_by_role("link", name="refused").click()
    expect(page.locator("#cause")).to_contain_text(MARKUP)
    assert page.browser_messages == []

    page.goto(dashboard.url)
    dashboard.terminate()
    expect(page.get_by_role("status")).to_contain_text("has stopped")


def test_the_dashboard_rejects_other_origins_hosts_and_paths(page, dashboard, tmp_path):
    address = urlsplit(dashboard.url)

    def get_http_status(path, **headers):
        connection = http.client.HTTPConnection(address.netloc)
        connection.request("GET", path, headers=headers)
        with connection.getresponse() as response:
            return response.status

    assert get_http_status(address.path) == 200
    assert get_http_status("/") == get_http_status(address.path, Host="site.example") == 403

    (tmp_path / "index.html").write_text(f'<a href="{dashboard.url}">jobs</a>')
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{site.server_port}/")
        site.shutdown()
    assert page.evaluate("url => fetch(url).then(() => 'read', () => 'blocked')", dashboard.url) == "blocked"
    page.get_by_role("link").click()
    expect(page.locator("body")).to_contain_text("Open the complete URL")
