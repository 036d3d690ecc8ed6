import re
import shutil
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect, sync_playwright

from console.harness import TOKEN, at
from support.servers import until

expect.set_options(timeout=60_000)


@pytest.fixture(scope="session")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "These tests need chromium on PATH."
    quiet = [
        "--disable-gpu",
        "--disable-quic",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=quiet)


@pytest.fixture
def stranger(browser, api):
    """A page with no token. No test may see a script fail, break the policy or ask another server."""
    page, faults = browser.new_page(viewport={"width": 1360, "height": 820}, reduced_motion="reduce"), []
    page.set_default_timeout(60_000)
    page.on("pageerror", faults.append)
    page.on("request", lambda it: it.url.startswith(api.link) or faults.append(it.url))
    # The browser also gives advice, and reports each refusal of the API.
    page.on(
        "console", lambda it: it.type == "verbose" or "Failed to load" in it.text or faults.append(it.text)
    )
    yield page
    page.close()
    assert faults == []


@pytest.fixture
def page(stranger, api):
    for question in api.get("v1/questions")["questions"]:
        api.post(f"{at(question['run_id'])}/cancel")
    until(lambda: not api.get("v1/questions")["questions"])
    stranger.goto(f"{api.link}#token={TOKEN}")
    expect(stranger.get_by_role("heading", name="Runs")).to_be_visible()
    return stranger


@pytest.fixture
def visit(page, api):
    return lambda view, **query: page.goto(f"{api.link}#/{view}?{urlencode(query)}")


class Held:
    """Requests reach the server, and their replies wait until the test releases or loses them."""

    def __init__(self, page, pattern):
        self._page, self._replies, self._holding = page, [], True
        page.route(re.compile(pattern), self._hold)

    def _hold(self, route):
        if not self._holding:
            return route.fallback()
        response = route.fetch()
        # The test goes on during the fetch, and may have released the others by now.
        if self._holding:
            self._replies.append((route, response))
        else:
            route.fulfill(response=response)

    def wait(self):
        # Playwright calls handlers only while it is being called.
        until(lambda: self._page.evaluate("true") and self._replies, 60, "a request to hold")

    def _take(self):
        self.wait()
        self._holding = False
        return self._replies

    def release(self):
        for route, response in self._take():
            route.fulfill(response=response)

    def lose(self):
        for route, _ in self._take():
            route.abort()


@pytest.fixture
def hold(page):
    yield lambda pattern: Held(page, pattern)
    page.unroute_all(behavior="ignoreErrors")
