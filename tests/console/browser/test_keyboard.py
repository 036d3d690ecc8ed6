"""Nothing here clicks or fills."""

import re

from playwright.sync_api import expect

from console.harness import at, step

PLAN = """{steps: [{id: first, tool: echo, args: {value: "${input.n}"}}, {id: pay, tool: send,
args: {value: "${first}"}}], answer: "${pay}"}"""


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def tab_to(page, locator):
    for _ in range(30):
        if locator.evaluate("element => element === document.activeElement"):
            return
        press(page, "Tab")
    raise AssertionError(f"Tab does not reach {locator}")


def move_on(page):
    """Once the answer is taken, its field gives up the focus."""
    expect(page.locator(".closing")).to_contain_text("Answered by console")
    expect(page.locator("main")).to_be_focused()
    press(page, "j")


def test_a_run_is_started_read_approved_forked_and_cancelled(page, api):
    expect(page.locator(".brand .tag")).to_be_visible()
    press(page, "n")
    page.keyboard.type("By keyboard")
    tab_to(page, page.get_by_role("textbox", name="Plan (optional)"))
    page.keyboard.insert_text(PLAN)
    tab_to(page, page.locator("dialog").get_by_label("Input"))
    page.keyboard.type('{"n": 12345678901234567891')
    press(page, "Control+Enter")
    expect(page.get_by_role("alert")).to_contain_text("The input is not valid JSON")
    press(page, "}", "Control+Enter")
    expect(page.get_by_role("link", name="pay, waiting")).to_be_visible()
    run = re.search(r"id=(\w+)", page.url)[1]

    tab_to(page, page.get_by_role("link", name="pay, waiting"))
    for key, shown in (("Enter", "pay"), ("ArrowUp", "first"), ("ArrowDown", "pay")):
        press(page, key)
        expect(page.locator(".panel h2")).to_have_text(shown)
    press(page, "Escape")
    expect(page.locator(".panel")).to_contain_text("Budget")
    for key, selector in (("2", ".waterfall"), ("3", ".story"), ("4", ".block.tall"), ("1", ".graph")):
        press(page, key)
        expect(page.locator(selector)).to_be_visible()

    press(page, "r", "Enter", "a")
    expect(page.get_by_role("button", name="Approve", exact=True)).to_be_focused()
    assert api.get(at(run))["status"] == "waiting"
    press(page, "Enter")
    expect(page.get_by_role("link", name="pay, succeeded")).to_be_visible()
    assert api.until(run, "succeeded")["answer"] == 12345678901234567891

    press(page, "f", "End")
    expect(page.locator("dialog")).to_contain_text("It repeats 1 side effect")
    press(page, "Control+Enter")
    expect(page.get_by_role("link", name="first, succeeded, reused")).to_be_visible()
    press(page, "c", "Enter")
    expect(page.locator(".heading .status")).to_have_text("cancelled")

    press(page, "g", "r")
    expect(page.locator("table.runs")).to_be_visible()
    press(page, "/")
    page.keyboard.type("by keyb")
    expect(page.locator("tbody tr")).to_have_count(2)
    press(page, "Enter", "j", "Enter")
    expect(page).to_have_url(re.compile(f"id={run}"))
    for key, heading in (("w", "World"), ("a", "Agents")):
        press(page, "g", key)
        expect(page.get_by_role("heading", name=heading)).to_be_visible()
    press(page, "j")
    expect(page.locator(".panel h2")).to_contain_text("desk:")
    press(page, "?")
    expect(page.get_by_role("dialog", name="Keys")).to_be_visible()


def test_questions_are_answered_in_forms_drawn_from_their_schemas(page, api):
    schema = {
        "$defs": {"Size": {"enum": ["small", "large"]}},
        "type": "object",
        "required": ["count", "size", "urgent", "stops"],
        "properties": {
            "count": {"type": "integer", "minimum": 1},
            "size": {"$ref": "#/$defs/Size"},
            "urgent": {"type": "boolean", "default": False},
            "stops": {"type": "array", "items": {"type": "string", "pattern": "^[A-Z]"}},
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        },
    }
    api.asked(asks := api.start(step("a", "ask", {"text": "What?", "schema": schema}), answer="${a}"))
    api.asked(crashes := api.start(step("a", "crash"), answer="${a}"))
    press(page, "g", "i")
    expect(page.get_by_role("heading", name="What?")).to_be_visible()
    press(page, "a", "3", "Tab", "ArrowDown")
    # What is typed, and where, outlasts the arrival of another question.
    api.asked(pays := api.start(step("pay", "send")))
    expect(page).to_have_title(re.compile(r"^\(3\) Inbox"))
    expect(page.locator(".entries .entry")).to_have_count(3)
    press(page, "Tab", "Tab", "Enter", "x", "Control+Enter")
    expect(page.get_by_role("alert")).to_contain_text("does not fit")
    press(page, "Home", "Y", "Control+Enter")
    assert api.until(asks, "succeeded")["answer"] == {
        "count": 3,
        "size": "large",
        "urgent": False,
        "stops": ["Yx"],
    }

    move_on(page)
    expect(page.get_by_role("heading", name="Did crash take effect?")).to_be_visible()
    press(page, "a", "Space", "Tab", "7", "Control+Enter")
    assert api.until(crashes, "succeeded")["answer"] == 7

    move_on(page)
    expect(page.get_by_role("heading", name="Approve send")).to_be_visible()
    tab_to(page, page.get_by_label("Reason"))
    press(page, "n", "o", "Enter", "Control+Enter", "Escape", "d", "Enter")
    assert api.until(pays, "failed")["steps"]["pay"]["error"]["code"] == "denied"
    expect(page.locator("main")).to_contain_text("Nothing is waiting")
