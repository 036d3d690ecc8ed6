"""NATS stops under an open page, and starts again."""

import re

import pytest
from playwright.sync_api import expect

from console.harness import APP, served, step
from console.tenants import signed_in
from support.servers import Server


@pytest.fixture(scope="module")
def own_server(tmp_path_factory):
    yield (server := Server(tmp_path_factory.mktemp("outage")))
    server.kill()


@pytest.fixture(scope="module")
def api(own_server):
    with served(own_server, own_server.folder, "--app", APP) as api:
        yield api


def test_pages_say_so_keep_what_they_had_and_recover(page, browser, api, own_server):
    """One outage for both kinds of token, of which only the operator's can be checked without NATS."""
    api.until(api.start(step("a", "echo"), goal="Finished before"), "succeeded")
    api.asked(run := api.start(step("pay", "send"), goal="Asked before"))
    inbox = browser.new_page()
    inbox.goto(f"{api.link}#token={signed_in(api, 'ada', 'approver').token}")
    inbox.get_by_role("link", name=re.compile("^Inbox")).click()
    inbox.get_by_label("Reason").fill("checked by phone")
    rows, search = page.locator("[data-row]"), page.get_by_role("searchbox").first
    expect(rows).to_have_count(2)

    own_server.kill()
    with page.expect_response(lambda it: it.url.endswith("text=asked") and it.status == 503):
        search.fill("asked")
    expect(page.locator("#notices")).to_contain_text("lost its connection to NATS")
    expect(inbox.locator("#notices")).to_contain_text("Trying again")
    expect(rows).to_have_text(["Asked before", "Finished before"])
    expect(search).to_have_value("asked")
    expect(inbox.get_by_label("Reason")).to_have_value("checked by phone")

    own_server.start()
    for each in page, inbox:
        expect(each.locator("#notices")).to_be_empty()
    expect(rows).to_have_text(["Asked before"])
    expect(inbox.get_by_label("Reason")).to_have_value("checked by phone")
    inbox.get_by_role("button", name="Approve", exact=True).click()
    api.until(run, "succeeded")
    expect(page.locator("td.state")).to_have_text("succeeded")
    # The page would also find it by polling, so the stream that it shares is checked by itself.
    with api.events("page/changes") as changes:
        later = api.start(step("a", "echo"), goal="Asked after")
        assert any(later in changed["runs"] for _, changed in changes)
    expect(rows).to_have_text(["Asked after", "Asked before"])
    inbox.close()
