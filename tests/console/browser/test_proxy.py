"""The console behind a reverse proxy that serves it under a path prefix."""

import copy
import http.client
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from console.harness import TOKEN, step
from console.tenants import unique

PREFIX = "/ops/planbus"


class Proxy(BaseHTTPRequestHandler):
    """It strips the prefix and, like several real ones, does not redirect the address that lacks a slash."""

    def forward(self):
        if not self.path.startswith(PREFIX):
            return self.send_error(404)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with (
            closing(http.client.HTTPConnection(self.server.upstream, timeout=60)) as upstream,
            suppress(OSError),
        ):
            upstream.request(self.command, self.path.removeprefix(PREFIX) or "/", body, dict(self.headers))
            response = upstream.getresponse()
            self.send_response_only(response.status)
            for name, value in response.getheaders():
                if name.lower() != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            while chunk := response.read1():
                self.wfile.write(chunk)

    do_GET = do_POST = forward

    def log_message(self, *_):
        pass


class ProxyServer(ThreadingHTTPServer):
    request_queue_size = 64


@pytest.fixture(scope="module")
def api(api):
    """Pages go through the proxy, and may ask for nothing outside its prefix."""
    with ProxyServer(("127.0.0.1", 0), Proxy) as proxy:
        proxy.upstream = urlsplit(api.link).netloc
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        (behind := copy.copy(api)).link = f"http://127.0.0.1:{proxy.server_port}{PREFIX}/"
        yield behind
        proxy.shutdown()


@pytest.mark.parametrize("ending", ["/a/../b", "%2F50%"])
def test_a_run_is_opened_and_approved_whatever_its_id(page, api, ending):
    api.asked(run := api.start(step("pay", "send"), goal=(goal := unique("goal")), run_id=goal + ending))
    page.get_by_role("link", name=goal, exact=True).click()
    expect(page.locator("header.heading")).to_contain_text(run)
    page.reload()
    page.get_by_role("button", name="Review").click()
    page.get_by_role("button", name="Approve", exact=True).click()
    expect(page.locator("header.heading .status")).to_have_text("succeeded")


def test_changes_arrive_without_polling(stranger, api):
    # Only the short timers are left, by which the page acts on a notification.
    stranger.add_init_script(
        """const real = setTimeout;
        window.setTimeout = (work, ms) => real(work, ms > 9000 ? 1e9 : ms);"""
    )
    goal = unique("goal")
    with stranger.expect_response("**/page/changes"):
        stranger.goto(f"{api.link}#token={TOKEN}")
    stranger.get_by_role("searchbox").first.fill(goal)
    expect(stranger.locator(".empty")).to_contain_text("No run matches")
    api.start(step("a", "echo"), goal=goal)
    expect(stranger.locator("[data-row]")).to_have_text([goal])


def test_the_address_works_without_its_last_slash(browser, api):
    page = browser.new_page()
    page.goto(f"{api.link.removesuffix('/')}#token={TOKEN}", wait_until="commit")
    expect(page.get_by_role("heading", name="Runs")).to_be_visible()
    assert page.url == f"{api.link}#/runs"
    page.close()
