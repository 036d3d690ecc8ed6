"""A dialog drops what was typed into it only when it is told to."""

import pytest
from playwright.sync_api import expect

from console.browser.controls import button
from console.harness import step


@pytest.mark.parametrize(("opener", "label"), [("Fork…", "Inputs to replace"), ("Cancel…", "Reason")])
def test_an_edited_dialog_asks_before_it_closes(page, visit, api, opener, label):
    api.asked(run := api.start(step("pay", "send")))
    visit("run", id=run)
    button(page, opener).click()
    page.keyboard.press("Escape")
    expect(page.locator("dialog")).to_have_count(0)

    button(page, opener).click()
    field = page.get_by_label(label)
    field.fill("{}")
    page.mouse.click(3, 3)
    for _ in range(2):
        page.keyboard.press("Escape")
        expect(button(page, "Keep editing")).to_be_focused()
        page.keyboard.press("Escape")
        expect(button(page, "Keep editing")).to_have_count(0)
    button(page, "Close").click()
    button(page, "Keep editing").click()
    expect(field).to_have_value("{}")
    page.keyboard.press("Escape")
    button(page, "Discard").click()
    expect(page.locator("dialog")).to_have_count(0)
