"""Back, Forward and a reload return to the reader's place. A link leads to the top."""

import pytest
from playwright.sync_api import expect

from console.harness import step
from console.tenants import unique


@pytest.fixture(scope="module")
def word(api):
    """It is in the goals of two long pages of runs."""
    word = unique("place")
    for run in [api.start(step("a", "echo"), goal=f"{word} number {index}") for index in range(90)]:
        api.until(run, "succeeded")
    return word


def scrolled(page):
    return page.locator("main").evaluate("it => it.scrollTop")


def test_each_page_opens_at_its_top_and_back_returns_to_the_bottom(page, visit, word):
    visit("runs", text=word)
    older, rows = page.get_by_role("link", name="Older"), page.locator("[data-row]")
    expect(page.get_by_text("All runs that match")).to_be_visible()
    older.click()
    expect(rows).to_have_count(40)
    assert scrolled(page) == 0
    page.go_back()
    expect(rows).to_have_count(50)
    expect(older).to_be_in_viewport()
    older.click()
    page.get_by_role("link", name="Newer").click()
    expect(rows).to_have_count(50)
    assert scrolled(page) == 0


def test_back_and_a_reload_return_to_the_row_that_was_opened(page, visit, word):
    visit("runs", text=word)
    expect(page.get_by_text("All runs that match")).to_be_visible()
    rows = page.locator("[data-row]")
    rows.nth(40).scroll_into_view_if_needed()
    goal, before = rows.nth(40).inner_text(), scrolled(page)
    rows.nth(40).click()
    expect(page.get_by_role("heading", name=goal)).to_be_visible()
    for returning in page.go_back, page.reload:
        returning()
        expect(page.locator("tr.selected [data-row]")).to_have_text(goal)
        assert scrolled(page) == before > 0
    page.keyboard.press("j")
    expect(rows.nth(41)).to_be_focused()


@pytest.mark.parametrize(("view", "link"), [("runs", "Failed"), ("world", "Disputed")])
def test_the_filter_has_the_text_of_the_address(page, visit, view, link):
    visit(view)
    page.get_by_role("link", name=link, exact=True).click()
    field = page.get_by_role("searchbox").first
    expect(page.get_by_role("link", name=link, exact=True)).to_have_attribute("aria-current", "true")
    field.fill("matches-nothing")
    expect(field).to_have_attribute("value", "matches-nothing")
    page.go_back()
    expect(field).to_have_value("")
    page.go_forward()
    expect(field).to_have_value("matches-nothing")
    page.reload()
    expect(field).to_have_value("matches-nothing")


def test_a_late_list_does_not_undo_what_was_typed_since(page, hold):
    reply, field = hold(r"text=first$"), page.get_by_role("searchbox").first
    field.fill("first")
    reply.wait()
    # With no event, as between a key and the moment when the address follows it.
    field.evaluate("it => it.value = 'first and more'")
    reply.release()
    expect(field).to_have_attribute("value", "first")
    expect(field).to_have_value("first and more")
