"""A bulk action names its runs first, acts on no other, and reports on each."""

import pytest
from playwright.sync_api import expect

from console.browser.controls import button
from console.harness import at, step
from console.tenants import signed_in, unique

FAIL = step("a", "fail", {"text": "no"})


@pytest.fixture
def word():
    return unique("bulk")


def group(page, title):
    return page.locator("dialog details", has=page.locator("summary", has_text=title)).locator("li")


def waiting(api, goal):
    api.asked(run := api.start(step("pay", "send"), goal=goal))
    return run


def test_cancel_acts_on_no_run_that_it_did_not_name(page, visit, api, word):
    named, ending, other = waiting(api, word), waiting(api, word), waiting(api, "another goal")
    visit("runs", text=word)
    button(page, "Cancel…").click()
    expect(group(page, "Would cancel")).to_have_text([f"{named} {word}", f"{ending} {word}"])
    late = waiting(api, word)
    api.post(f"{api.asked(ending)}/approve")
    api.until(ending, "succeeded")
    page.get_by_label("Reason").fill("a wrong batch")
    button(page, "Cancel 2 runs").click()
    expect(page.locator("dialog")).to_contain_text("1 done, 1 skipped, 0 failed")
    expect(group(page, "Skipped")).to_contain_text([ending])
    assert "a wrong batch" in api.until(named, "cancelled")["error"]["message"]
    assert [(it["status"], it["stopping"]) for it in map(api.get, map(at, (late, other)))] == [
        ("waiting", False)
    ] * 2


def test_retry_links_to_the_new_runs_and_then_has_nothing_to_do(page, visit, api, word):
    api.until(run := api.start(FAIL, principal={"tenant": word}), "failed")
    visit("runs", tenant=word)
    button(page, "Retry…").click()
    expect(page.locator("dialog .fields dd")).to_have_text(["failed", word])
    expect(group(page, "Would retry")).to_have_text([run])
    assert api.get(at(run))["retried_as"] is None
    button(page, "Retry 1 run").click()
    expect(group(page, "Done")).to_contain_text(["Retried as"])
    api.until(retry := api.get(at(run))["retried_as"], "failed")
    expect(group(page, "Done").get_by_role("link")).to_have_text([run, retry])
    page.keyboard.press("Escape")
    button(page, "Retry…").click()
    expect(page.locator("dialog")).to_contain_text("There is no run to retry")
    expect(group(page, "Would skip")).to_contain_text(["retried already", "itself a retry"])


def test_delete_is_safe_to_send_again_after_a_lost_reply(page, visit, api, hold, word):
    api.until(ended := api.start(FAIL, goal=word), "failed")
    live = waiting(api, word)
    visit("runs", text=word)
    button(page, "Delete…").click()
    expect(group(page, "Would delete")).to_contain_text([ended])
    expect(group(page, "Would skip")).to_contain_text(["Cancel it first"])
    # It has ended by the time of the request, but the person was told that it stays.
    api.post(f"{at(live)}/cancel")
    api.until(live, "cancelled")
    reply = hold("bulk/delete$")
    button(page, "Delete 1 run").click()
    reply.lose()
    expect(page.get_by_role("alert")).to_contain_text("may have been acted on")
    expect(page.locator("td.run")).to_have_text([live])
    button(page, "Delete 1 run").click()
    expect(page.locator("dialog")).to_contain_text("0 done, 1 skipped, 0 failed")


def test_a_report_that_comes_after_the_dialog_has_closed_is_kept(page, visit, api, hold, word):
    waiting(api, word)
    visit("runs", text=word)
    button(page, "Cancel…").click()
    expect(button(page, "Cancel 1 run")).to_be_visible()
    reply = hold("bulk/cancel$")
    button(page, "Cancel 1 run").click()
    reply.wait()
    page.keyboard.press("Escape")
    reply.release()
    expect(page.locator("#lasting")).to_contain_text("1 done, 0 skipped, 0 failed")


@pytest.mark.parametrize(
    ("role", "offered"),
    [("observer", []), ("client", ["Cancel…"]), ("admin", ["Cancel…", "Retry…", "Delete…"])],
)
def test_the_actions_need_a_filter_and_a_role(stranger, api, word, role, offered):
    api.until(api.start(FAIL, principal={"tenant": word}), "failed")
    stranger.goto(f"{api.link}#token={signed_in(api, 'ada', role, tenant=word).token}")
    expect(stranger.locator("[data-row]")).to_have_count(1)
    expect(stranger.locator(".bulk")).to_have_count(0)
    stranger.get_by_role("link", name="Last hour").click()
    expect(stranger.get_by_role("link", name="Last hour")).to_have_attribute("aria-current", "true")
    expect(stranger.locator(".bulk button")).to_have_text(offered)
