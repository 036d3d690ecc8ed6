"""A form sends what it shows, and only when it is told to."""

from typing import Literal

import pytest
from playwright.sync_api import expect
from pydantic import BaseModel, Field, SecretStr

from console.harness import step


class Account(BaseModel):
    iban: str
    instant: bool = False


class Transfer(BaseModel):
    debit: Account
    credit: Account


class Notice(BaseModel):
    channels: list[Literal["mail", "sms"]] = ["mail"]
    copies: list[str] = ["ann", "bob"]
    made: list[str] = Field(default_factory=lambda: ["hidden"])
    note: str | None = "thanks"
    prefix: str = "Re:"
    footer: str = "one\ntwo"
    limit: int | None = 5
    tries: int = 3
    urgent: bool | None = True
    payer: Account | None = Account(iban="DE1", instant=True)
    pin: SecretStr = SecretStr("1234")


@pytest.fixture
def ask(page, visit, api):
    """Shows the form of a schema. Gives a function that waits for the answer that the tool got."""

    def ask(schema):
        api.asked(run := api.start(step("a", "ask", {"text": "What?", "schema": schema}), answer="${a}"))
        visit("inbox", run=run, question="q1")
        expect(page.get_by_role("heading", name="What?")).to_be_visible()
        return lambda: api.until(run, "succeeded")["answer"]

    return ask


def send(page):
    page.get_by_role("button", name="Answer").click()


def test_an_untouched_form_shows_its_defaults_and_sends_them(page, ask):
    answer = ask(Notice.model_json_schema())
    items = page.get_by_role("group", name="Copies").get_by_role("textbox")
    assert [item.input_value() for item in items.all()] == ["ann", "bob"]
    expect(page.get_by_label("Iban")).to_have_value("DE1")
    expect(page.get_by_label("Pin")).to_have_value("")
    send(page)
    assert Notice(**answer()) == Notice(made=[])


def test_what_is_cleared_does_not_come_back_as_its_default(page, ask):
    answer = ask(Notice.model_json_schema())
    page.get_by_label("mail").uncheck()
    for _ in range(2):
        page.get_by_role("button", name="Remove").first.click()
    for name in ("Note", "Prefix", "Footer", "Limit", "Tries"):
        page.get_by_label(name).clear()
    page.get_by_role("group", name="Urgent").get_by_label("None").check()
    page.get_by_label("Give it").uncheck()
    # No value stands for an empty number, so the form asks for one.
    send(page)
    expect(page.get_by_label("Tries")).to_be_focused()
    page.get_by_label("Tries").fill("0")
    send(page)
    assert answer() == {
        "channels": [],
        "copies": [],
        "made": [],
        "prefix": "",
        "footer": "",
        "tries": 0,
        **dict.fromkeys(["note", "limit", "urgent", "payer"]),
    }


INLINED = {
    "type": "object",
    "required": ["debit", "credit"],
    "properties": dict.fromkeys(["debit", "credit"], Account.model_json_schema()),
}


@pytest.mark.parametrize("schema", [Transfer.model_json_schema(), INLINED], ids=["referred", "inlined"])
def test_fields_of_one_type_are_labelled_by_their_names(page, ask, schema):
    answer = ask(schema)
    for name in ("debit", "credit"):
        page.get_by_role("group", name=name).get_by_label("Iban").fill(f"to {name}")
    send(page)
    assert {name: each["iban"] for name, each in answer().items()} == {
        "debit": "to debit",
        "credit": "to credit",
    }


def test_enter_in_a_list_item_sends_nothing(page, ask):
    answer = ask({"type": "array", "items": {"type": "string"}})
    for text in ("one", "two"):
        page.get_by_role("button", name="Add an item").click()
        page.keyboard.type(text)
        page.keyboard.press("Enter")
    page.keyboard.press("Control+Enter")
    assert answer() == ["one", "two"]


def test_enter_sends_a_lone_field_but_not_one_of_several(page, ask):
    answer = ask({"type": "object", "properties": {name: {"type": "integer"} for name in ("low", "high")}})
    for name, value in (("low", "1"), ("high", "2")):
        page.get_by_label(name).fill(value)
        page.keyboard.press("Enter")
    send(page)
    assert answer() == {"low": 1, "high": 2}
    expect(page.locator(".closing code")).to_have_text('{"low": 1, "high": 2}')

    answer = ask({"type": "integer"})
    page.get_by_label("Your answer").fill("7")
    page.keyboard.press("Enter")
    assert answer() == 7


def test_an_optional_choice_can_be_taken_back(page, ask):
    choices = {"sure": {"type": "boolean"}, "size": {"enum": ["small", "large"]}, "n": {"enum": [*range(9)]}}
    answer = ask({"type": "object", "properties": choices})
    for name, option in ("sure", "Yes"), ("size", "large"):
        for label in option, "Not given":
            page.get_by_role("group", name=name).get_by_label(label).check()
    for label in "3", "":
        page.locator("article select").select_option(label=label)
    send(page)
    assert answer() == {}


def test_a_list_of_options_keeps_its_order(page, ask):
    answer = ask({"type": "array", "items": {"enum": ["mail", "sms", "fax"]}, "default": ["fax", "sms"]})
    page.get_by_label("mail").check()
    expect(page.get_by_text("In this order: fax, sms, mail")).to_be_visible()
    send(page)
    assert answer() == ["fax", "sms", "mail"]


def test_a_nested_text_keeps_its_line_breaks(page, ask):
    texts = {"typed": {"type": "string"}, "pasted": {"type": "string"}, "given": {"type": "string"}}
    answer = ask({"type": "object", "properties": texts, "default": {"given": "a\r\nb\n"}})
    page.get_by_label("typed").press_sequentially("one\ntwo")
    page.get_by_label("pasted").fill("one\n\ntwo\n")
    send(page)
    assert answer() == {"typed": "one\ntwo", "pasted": "one\n\ntwo\n", "given": "a\r\nb\n"}


def test_a_required_text_can_be_empty_on_purpose(page, ask):
    texts = {"note": {"type": "string"}, "code": {"type": "string", "minLength": 1}}
    answer = ask({"type": "object", "properties": texts, "required": [*texts]})
    send(page)
    page.get_by_label("Leave it empty").check()
    page.get_by_label("code").fill("x")
    send(page)
    assert answer() == {"note": "", "code": "x"}


def test_an_unsent_answer_outlasts_a_look_elsewhere_and_is_not_stored(page, ask, api):
    secret = {"type": "string", "format": "password"}
    answer = ask({"type": "object", "properties": {"note": {"type": "string"}, "pin": secret}})
    page.get_by_label("note").fill("half a thought")
    page.get_by_label("pin").fill("zq-1234")
    page.locator("article .fields a").click()
    page.get_by_role("button", name="Review…").click()
    expect(page.get_by_label("note")).to_have_value("half a thought")
    page.keyboard.press("Escape")
    page.get_by_role("link", name="Inbox").first.click()
    expect(page.locator("article").get_by_label("pin")).to_have_value("zq-1234")
    kept = page.evaluate("JSON.stringify([{...localStorage}, {...sessionStorage}, history.state, location])")
    assert "zq-1234" not in kept
    send(page)
    assert answer()["note"] == "half a thought"
