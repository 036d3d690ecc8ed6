"""A thread: its messages, the reply as it is written, its questions, and the box."""

import re

import pytest
from playwright.sync_api import expect

from console import shop
from console.browser.controls import button
from console.desk import MARKUP
from console.shop import put
from console.tenants import signed_in, unique
from support.servers import until

api = shop.api


def words(page):
    return page.locator(".message .words")


def send(api, thread, text, **more):
    return api.post(f"v1/threads/{thread}/messages", 202, text=text, app="shop", **more)["run_id"]


def write(page, text):
    page.get_by_role("textbox", name="Message").fill(text)
    page.keyboard.press("Enter")


@pytest.fixture
def thread():
    return unique("thread")


def test_a_thread_is_started_continued_and_found_again(page, visit, api):
    page.keyboard.type("gc")
    button(page, "New thread").click()
    page.get_by_role("textbox", name="Message").fill(MARKUP)
    page.get_by_label("Principal").fill('{"tenant": "initech"}')
    button(page, "Send").click()
    expect(words(page)).to_have_text([MARKUP, f"You said: {MARKUP}"])
    write(page, "ask me")
    expect(words(page).last).to_have_text("Which order?")
    expect(button(page, "Answer")).to_have_count(0)
    write(page, "the blue one")
    expect(words(page).last).to_have_text("You said: the blue one")
    expect(page.get_by_role("textbox", name="Message")).to_have_value("")
    expect(page.locator("#planted")).to_have_count(0)
    page.locator(".message a").last.click()
    expect(page.get_by_role("heading", name="ask me")).to_be_visible()
    visit("threads", text="INITECH shop ")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_role("link", name="ask me").click()
    expect(words(page)).to_have_count(6)


def test_a_late_reader_gets_the_reply_from_its_start_and_a_retry_takes_it_back(page, visit, api, thread):
    put(api, thread, script := ["One ", "two "])
    with api.events(f"v1/runs/{send(api, thread, f'dictate {thread}')}/stream") as chunks:
        next(each for _, each in chunks if each["kind"] == "text")
    visit("thread", id=thread)
    unfinished = page.locator(".unfinished .words")
    expect(unfinished).to_have_text("One two")
    put(api, thread, script := [*script, "three"])
    expect(unfinished).to_have_text("One two three")
    put(api, thread, script := [*script, "RETRY", "Anew"])
    expect(unfinished).to_have_text("Anew")
    put(api, thread, [*script, ", done.", "END"])
    expect(page.locator(".unfinished")).to_have_count(0)
    expect(words(page)).to_have_text([f"dictate {thread}", "Anew, done."])


def test_a_broken_stream_is_picked_up_with_no_word_twice_and_ends_with_the_view(page, visit, api, thread):
    put(api, thread, ["One ", "two "])
    send(api, thread, f"dictate {thread}")
    streams, ended = [], []

    def cut_the_first(route):
        streams.append(route.request)
        if len(streams) > 1:
            return route.fallback()
        route.fulfill(content_type="text/event-stream", body='data: {"kind": "text", "text": "One "}\n\n')

    page.route(re.compile("/stream$"), cut_the_first)
    page.on("requestfailed", ended.append)
    visit("thread", id=thread)
    expect(page.locator(".unfinished .words")).to_have_text("One two")
    visit("runs")
    until(lambda: page.evaluate("true") and streams[1] in ended)
    assert len(streams) == 2
    put(api, thread, ["One ", "two ", "END"])


def test_a_change_of_mind_withdraws_the_approval_which_stays_in_its_place(page, visit, api, thread):
    run = send(api, thread, "refund 17")
    visit("thread", id=thread)
    cards = page.locator(".asked")
    expect(cards).to_contain_text(["17"])
    write(page, "wait a moment")
    expect(words(page).last).to_have_text("It is with a colleague.")
    write(page, "refund 18")
    expect(cards).to_contain_text(["Withdrawn", "18"])
    button(cards.last, "Approve").click()
    expect(page.locator(".unfinished")).to_have_count(0)
    expect(cards.last).to_contain_text("Approved by")
    expect(page.locator(".conversation > :is(.message, .asked)")).to_contain_text(
        ["refund 17", "Withdrawn", "wait a moment", "colleague", "refund 18", "Approved by", "Refunded 18."]
    )
    expect(words(page)).to_have_count(5)
    assert api.until(run, "succeeded")["answer"] == "Refunded 18."


def test_anothers_next_approval_does_not_scroll_under_the_readers_finger(page, visit, api, thread):
    page.set_viewport_size({"width": 390, "height": 700})
    for number in range(4):
        api.until(send(api, thread, f"hello {number}"), "succeeded")
    send(api, thread, "refund 5")
    visit("thread", id=thread)
    expect(button(page, "Approve")).to_be_in_viewport()
    send(api, thread, "refund 5000")
    expect(page.locator(".asked")).to_contain_text(["Withdrawn", "5000"])
    expect(button(page.locator(".asked").last, "Approve")).not_to_be_in_viewport()
    page.get_by_role("button", name="Go to the end").click()
    expect(button(page.locator(".asked").last, "Approve")).to_be_in_viewport()
    expect(button(page, "Send")).to_be_in_viewport(ratio=1)


def test_a_tools_question_is_answered_in_place(page, visit, api, thread):
    send(api, thread, "confirm")
    visit("thread", id=thread)
    page.locator(".asked").get_by_role("textbox").fill("Elm Street")
    button(page, "Answer").click()
    expect(words(page).last).to_have_text("Sent to Elm Street.")


def test_a_message_whose_reply_was_lost_is_not_sent_twice(page, visit, api, hold, thread):
    api.until(send(api, thread, "Hi"), "succeeded")
    visit("thread", id=thread)
    held = hold("/messages$")
    write(page, "once")
    held.lose()
    expect(page.get_by_text("The message may have arrived.")).to_be_visible()
    expect(words(page).last).to_have_text("You said: once")
    page.locator(".message a").last.click()
    expect(page.get_by_role("heading", name="once")).to_be_visible()
    page.go_back()
    box = page.get_by_role("textbox", name="Message")
    expect(box).to_have_value("once")
    button(page, "Send").click()
    expect(box).to_have_value("")
    assert [each["content"] for each in api.get(f"page/threads/{thread}")["messages"]].count("once") == 1
    write(page, "once")
    expect(words(page)).to_have_count(6)


def test_a_tenants_user_sees_its_own_threads_and_writes_only_to_those_it_began(stranger, api, thread):
    page, tenant = stranger, unique("acme")
    ada, bob = (signed_in(api, name, "client", tenant=tenant) for name in ("ada", "bob"))
    send(api, thread, "another's words"), send(bob, "bobs", "from bob")
    page.goto(f"{api.link}#token={ada.token}")
    page.get_by_role("link", name="Chat").click()
    expect(page.locator("[data-row]")).to_have_text(["from bob"])
    page.get_by_role("link", name="from bob").click()
    expect(page.get_by_text("Only the user who began this thread")).to_be_visible()
    expect(button(page, "Send")).to_have_count(0)
    page.goto(f"{api.link}#/thread?id={thread}")
    expect(page.get_by_text("There is no thread")).to_be_visible()
    page.get_by_role("link", name="Chat").click()
    button(page, "New thread").click()
    page.get_by_role("textbox", name="Message").fill("mine")
    button(page, "Send").click()
    expect(words(page).last).to_have_text("You said: mine")
    write(page, "again")
    expect(words(page).last).to_have_text("You said: again")


def test_a_new_thread_whose_reply_was_lost_is_started_again_only_on_purpose(page, visit, api, hold):
    tenant = unique("tenant")
    visit("threads")
    button(page, "New thread").click()
    page.get_by_role("textbox", name="Message").fill("Hi")
    page.get_by_label("Principal").fill(f'{{"tenant": "{tenant}"}}')
    held = hold("/messages$")
    button(page, "Send").click()
    held.lose()
    expect(page.get_by_text("The message may have arrived.")).to_be_visible()
    page.get_by_label("Principal").fill(f'{{"tenant": "{tenant}", "user": "ada"}}')
    button(page, "Send").click()
    expect(page.get_by_text("An earlier try, with other values, did start thread")).to_be_visible()
    assert len(api.get("page/threads", text=tenant)["threads"]) == 1
    button(page, "Send").click()
    expect(page.get_by_placeholder(f"Write as ada · {tenant}")).to_be_visible()
