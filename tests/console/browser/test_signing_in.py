"""Signing in and out, who is signed in, and the top bar."""

import re

import pytest
from playwright.sync_api import expect

from console.browser.controls import button
from console.harness import TOKEN, step
from console.tenants import revoke, signed_in, unique


def user(page):
    return page.get_by_role("button", name="Settings")


def test_an_old_link_does_not_replace_a_good_token(page, api):
    for is_new_tab in False, True:
        if is_new_tab:
            page.goto("about:blank")
        page.goto(f"{api.link}#token=from-an-earlier-start")
        expect(page.locator("#lasting")).to_contain_text("The link's token was refused")
        expect(page.get_by_role("heading", name="Runs")).to_be_visible()
        expect(page).to_have_url(f"{api.link}#/runs")
    page.reload()
    expect(page.get_by_role("heading", name="Runs")).to_be_visible()


def test_the_token_field_takes_a_pasted_link(stranger, api):
    stranger.goto(f"{api.link}#token=from-an-earlier-start")
    expect(stranger.get_by_text("The link's token was refused")).to_be_visible()
    stranger.get_by_label("Token").fill(f" {api.link}#token={TOKEN} ")
    stranger.keyboard.press("Enter")
    expect(stranger.get_by_role("heading", name="Runs")).to_be_visible()


@pytest.mark.parametrize("how", ["signs out", "is revoked", "opens a link"])
def test_nothing_of_one_user_stays_for_the_next(stranger, api, how):
    page, marker = stranger, unique("marker")
    ada, bob = (signed_in(api, name, "client", tenant=unique(name)) for name in ("ada", "bob"))
    ada.start(step("a", "echo"), goal=marker)
    page.goto(f"{api.link}#token={ada.token}")
    page.get_by_role("link", name=marker).click()
    page.get_by_role("link", name="Runs").click()
    button(page, "New run").click()
    page.get_by_role("textbox", name="Goal").first.fill(marker)
    page.get_by_role("dialog").evaluate("it => it.close()")
    page.evaluate("marker => sessionStorage.setItem('a draft', marker)", marker)
    if how == "opens a link":
        page.goto(f"{api.link}#token={bob.token}")
    else:
        if how == "signs out":
            user(page).click()
            button(page, "Sign out").click()
        else:
            revoke(api.place, ada.token)
            expect(page.get_by_text("Your token was revoked or has expired.")).to_be_visible()
        expect(button(page, "Sign in")).to_be_visible()
        assert ada.token not in page.evaluate("JSON.stringify(localStorage)")
        page.get_by_label("Token").fill(bob.token)
        page.keyboard.press("Enter")
    expect(user(page)).to_contain_text("bob")
    button(page, "New run").click()
    expect(page.get_by_role("dialog").get_by_role("textbox", name="Goal").first).to_have_value("")
    left = page.content() + page.evaluate("JSON.stringify([localStorage, sessionStorage])")
    assert marker not in left and "#/run?" not in left and ada.token not in left


def test_another_tab_follows_a_change_of_user(browser, api):
    with browser.new_context() as context:
        first, second = context.new_page(), context.new_page()
        first.goto(f"{api.link}#token={signed_in(api, 'ada', 'client').token}")
        expect(user(first)).to_contain_text("ada")
        second.goto(f"{api.link}#token={signed_in(api, 'bob', 'client').token}")
        expect(user(first)).to_contain_text("bob")
        user(second).click()
        button(second, "Sign out").click()
        expect(button(first, "Sign in")).to_be_visible()


@pytest.mark.parametrize("width", [390, 860, 1400])
def test_the_bar_holds_the_user_and_every_place(page, api, width):
    page.set_viewport_size({"width": width, "height": 800})
    for name in "Usage", "Triggers", "Policy", "Agents", "Chat":
        if width == 390 and name in ("Triggers", "Policy", "Agents"):
            button(page, "More").click()
        link = page.get_by_role("navigation", name="Main").get_by_role("link", name=name)
        expect(link).to_be_in_viewport(ratio=1)
        link.click()
        expect(page.get_by_role("heading", name=name, exact=True)).to_be_visible()
        assert page.evaluate(
            "[...document.querySelectorAll('html, #bar, main')].every(it => it.scrollWidth <= innerWidth)"
        )
    name = "ada.lovelace@a-long-name.example.com"
    token = signed_in(api, name, "client", "approver", tenant="acme", apps=("desk",), seconds=9000).token
    page.goto(f"{api.link}#token={token}")
    expect(user(page)).to_contain_text(name)
    expect(user(page)).to_be_in_viewport(ratio=1)
    user(page).click()
    expect(page.get_by_role("dialog").locator("dd")).to_contain_text(
        [name, "client, approver", "acme", "desk", re.compile(r"\(in 2h\)")]
    )
