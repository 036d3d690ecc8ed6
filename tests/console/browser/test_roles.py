"""The page works for each lesser role, and offers only what that role may do."""

from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from console.browser.controls import button
from console.harness import step
from console.tenants import revoke, signed_in, unique


@pytest.mark.parametrize("role", ["observer", "client", "approver"])
def test_a_tenants_user_sees_its_own_and_is_signed_out_with_its_token(stranger, api, role):
    page, tenant, refused = stranger, unique("acme"), []
    api.asked(api.start(step("pay", "send"), goal="another's goal"))
    user = signed_in(api, "ada", role, tenant=tenant)
    question = api.asked(run := api.start(step("pay", "send"), goal="our goal", principal={"tenant": tenant}))
    page.on("response", lambda it: it.status == 403 and refused.append(it.url))
    page.add_init_script("localStorage.setItem('planbus.name', 'a name from before')")
    page.goto(f"{api.link}#token={user.token}")
    expect(page.get_by_text("our goal")).to_be_visible()
    expect(page.get_by_text("another's goal")).to_have_count(0)
    expect(page.get_by_text(f"ada · {tenant}")).to_be_visible()
    expect(page.get_by_role("navigation", name="Main").get_by_role("link")).to_have_text(
        ["Runs", "Inbox1", "Chat", "World", "Usage"]
    )
    page.goto(f"{api.link}#/world")
    expect(page.get_by_role("heading", name="World")).to_be_visible()
    page.goto(f"{api.link}#/run?{urlencode({'id': run})}")
    expect(button(page, "Review…")).to_be_visible()
    for name in "New run", "Cancel…":
        expect(button(page, name)).to_have_count(int(role == "client"))
    button(page, "Review…").click()
    if role == "approver":
        button(page, "Approve").click()
        api.until(run, "succeeded")
        assert api.get(question.replace("v1/", "page/"))["closed"]["by"] == "ada"
    else:
        expect(page.get_by_text("It waits for an approver.")).to_be_visible()
        page.keyboard.press("Escape")
    if role == "client":
        button(page, "New run like this…").click()
        button(page, "Start").click()
        expect(button(page, "Fork…")).to_be_visible()
    revoke(api.place, user.token)
    expect(button(page, "Sign in")).to_be_visible()
    assert refused == []
