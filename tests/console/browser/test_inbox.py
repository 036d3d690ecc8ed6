"""A press settles the question that its reader chose, and the page says what came of it."""

import re

import pytest
from playwright.sync_api import expect

from console.browser.controls import button
from console.harness import at, step


def pay(api, usd):
    api.asked(run := api.start(step("pay", "send", {"value": usd})))
    return run


@pytest.fixture(params=["inbox", "dialog"])
def read(request, page, visit):
    """Shows a run's first question, in each of the two places that have a card."""

    def read(run):
        if request.param == "inbox":
            visit("inbox")
        else:
            visit("run", id=run)
            button(page, "Review…").click()
        expect(button(page, "Approve")).to_be_visible()

    return read


def test_a_card_that_another_answers_stays_and_says_so(page, api, read):
    small, large = step("a", "send", {"value": 5}), step("b", "send", {"value": 5000}, after=["a"])
    first = api.asked(run := api.start(small, large))
    read(run)
    api.post(f"{first}/approve", by="ada", reason="small enough")
    expect(page.locator(".closing")).to_have_text("Approved by adasmall enough")
    expect(page.locator("main")).to_contain_text(re.compile(r"5000|step b"))
    expect(page.locator(".call .named")).to_have_text("value5")
    expect(button(page, "Approve")).to_have_count(0)
    page.keyboard.press("a")
    page.keyboard.press("Enter")
    assert [question["step"] for question in api.until(run, "waiting")["questions"]] == ["b"]


def test_a_card_stays_though_the_inbox_is_empty_for_a_while(page, visit, api):
    small = pay(api, 5)
    visit("inbox")
    expect(button(page, "Approve")).to_be_visible()
    api.post(f"{at(small)}/cancel")
    expect(page.locator("article")).to_contain_text("Nothing is waiting")
    pay(api, 5000)
    onward = page.get_by_role("link", name="Next question")
    expect(onward).to_be_visible()
    expect(page.locator(".closing strong")).to_have_text("Withdrawn")
    expect(page.locator(".call .named")).to_have_text("value5")
    onward.click()
    expect(page.locator(".call .named")).to_have_text("value5000")
    expect(page.locator(".entry")).to_have_count(1)


def test_a_reason_that_is_being_typed_does_not_turn_into_shortcuts(page, visit, api):
    first, _ = pay(api, 5), pay(api, 5000)
    visit("inbox")
    page.get_by_label("Reason").fill("it is ")
    api.post(f"{at(first)}/questions/q1/approve", by="ada")
    expect(page.locator(".closing strong")).to_have_text("Approved by ada")
    page.keyboard.type("just a test")
    expect(page.get_by_label("Reason")).to_have_value("it is just a test")
    expect(page.locator(".call .named")).to_have_text("value5")


def test_a_second_press_cannot_land_on_the_next_question(page, visit, api):
    _, first, last = pay(api, 1), pay(api, 5), pay(api, 5000)
    visit("inbox", run=first, question="q1")
    box = button(page, "Approve").bounding_box()
    page.mouse.click(box["x"] + 5, box["y"] + 5)
    expect(page.locator(".closing strong")).to_have_text("Approved by console")
    page.mouse.click(box["x"] + 5, box["y"] + 5)
    page.keyboard.press("j")
    expect(page.locator(".call .named")).to_have_text("value5000")
    assert api.get(at(last))["status"] == "waiting"


@pytest.mark.parametrize("elsewhere", ['"value":3', "World"])
def test_a_late_reply_to_an_approval_does_not_navigate(page, visit, api, hold, elsewhere):
    for usd in (1, 2, 3):
        pay(api, usd)
    visit("inbox")
    reply = hold("/approve$")
    button(page, "Approve").click()
    reply.wait()
    page.get_by_role("link", name=elsewhere).click()
    expect(page.locator("main")).to_contain_text(re.compile("value3|All facts"))
    address = page.url
    reply.release()
    expect(page.locator("#toast")).to_contain_text("Approved q1")
    assert page.evaluate("location.href") == address


def test_a_card_is_dead_once_the_address_has_changed(page, visit, api, hold):
    skipped, _ = pay(api, 1), pay(api, 2)
    visit("inbox")
    expect(button(page, "Approve")).to_be_visible()
    loading, posts = hold("/questions"), []
    page.on("request", lambda request: request.method == "POST" and posts.append(request.url))
    for key in ("j", "a", "Enter"):
        page.keyboard.press(key)
    loading.release()
    expect(page.locator(".call .named")).to_have_text("value2")
    # Within one task, before the browser has told the page of the change.
    page.evaluate("() => { location.hash = '#/world'; document.querySelector('[value=approve]').click() }")
    expect(page.get_by_role("heading", name="World")).to_be_visible()
    assert (posts, api.get(at(skipped))["status"]) == ([], "waiting")


def test_the_buttons_and_keys_of_any_view_are_dead_once_it_is_left(page, visit, api, hold):
    left, other = pay(api, 1), pay(api, 2)
    visit("run", id=left)
    page.get_by_role("link", name="pay, waiting").focus()
    loading = hold(f"/page/runs/{other}$")
    visit("run", id=other)
    for key in ("ArrowDown", "c", "f", "r"):
        page.keyboard.press(key)
    expect(page.locator("dialog")).to_have_count(0)
    loading.release()
    expect(page.locator(".heading")).to_contain_text(other)
    assert page.url.endswith(f"#/run?id={other}")


def test_a_filter_that_was_left_does_not_change_the_next_address(page, api, hold):
    page.clock.install()
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 60)
    loading = hold("/world/facts")
    page.get_by_role("searchbox").first.fill("late")
    page.get_by_role("link", name="World").click()
    page.clock.run_for(1000)
    loading.release()
    expect(page.get_by_role("heading", name="World")).to_be_visible()
    assert page.url.endswith("#/world")


def test_the_loser_of_a_race_sees_the_response_that_won(page, api, hold, read):
    read(run := pay(api, 5))
    news = hold(r"/questions(\?.*|/q1)$")
    api.post(f"{at(run)}/questions/q1/deny", by="ada", reason="a duplicate")
    button(page, "Approve").click()
    expect(page.get_by_role("alert")).to_contain_text("already denied by ada")
    news.release()
    expect(page.locator(".closing")).to_have_text("Denied by adaa duplicate")
    expect(page.get_by_role("alert")).to_contain_text("already denied by ada")
    expect(page.locator("#toast")).to_be_empty()


def test_a_refusal_that_comes_after_its_reader_has_left_lasts(page, visit, api, hold):
    page.clock.install()
    run = pay(api, 5)
    visit("inbox")
    expect(button(page, "Approve")).to_be_visible()
    hold(r"/questions(\?.*|/q1)$")
    reply = hold("/approve$")
    api.post(f"{at(run)}/questions/q1/deny", by="ada")
    button(page, "Approve").click()
    page.get_by_role("link", name="World").click()
    expect(page.get_by_role("heading", name="World")).to_be_visible()
    reply.release()
    told = page.locator("#lasting")
    expect(told).to_contain_text(re.compile(f"q1 of run {run}.*already denied by ada"))
    page.clock.fast_forward("10:00")
    expect(told).to_contain_text("already denied by ada")
    button(page, "Dismiss").click()
    expect(told).to_be_empty()


def test_an_expired_approval_stays_and_says_so(page, visit, api):
    run = api.start(step("a", "hurry", {"value": 5}))
    visit("inbox", run=run, question="q1")
    expect(page.locator(".closing strong")).to_have_text("Expired")
    expect(page.locator(".call .named")).to_have_text("value5")


def test_a_card_shows_the_defaults_that_the_tool_will_get(page, api, read):
    api.asked(run := api.start(step("a", "purge", {"scope": {"path": "/srv"}}), answer="${a}"))
    read(run)
    expect(page.locator(".call dt")).to_have_text(["scope", "wipe"])
    expect(page.locator(".call dd")).to_have_text(['{"path": "/srv", "recursive": true}', "true"])
    expect(page.locator(".call > p")).to_contain_text(re.compile('not shown, for (?=.*"also")(?=.*"key")'))
    button(page, "Approve").click()
    assert api.until(run, "succeeded")["answer"] == {"recursive": True, "wipe": True, "has_key": True}


def test_a_held_key_does_not_confirm_the_dialog_that_it_opened(page, visit, api):
    visit("run", id=(run := pay(api, 5)))
    posts = []
    page.on("request", lambda request: request.method == "POST" and posts.append(request.url))
    button(page, "Cancel…").focus()
    for _ in range(3):
        page.keyboard.down("Enter")
    page.keyboard.up("Enter")
    page.get_by_label("Reason").fill("meant")
    assert posts == []
    page.keyboard.press("Enter")
    assert "meant" in api.until(run, "cancelled")["error"]["message"]


def test_each_question_keeps_its_own_reason(page, visit, api):
    first, _ = pay(api, 1), pay(api, 2)
    visit("inbox")
    page.get_by_label("Reason").fill("a duplicate")
    page.get_by_role("link", name='"value":2').click()
    expect(page.get_by_label("Reason")).to_have_value("")
    page.get_by_role("link", name='"value":1').click()
    expect(page.get_by_label("Reason")).to_have_value("a duplicate")
    button(page, "Deny").click()
    assert "a duplicate" in api.until(first, "failed")["steps"]["pay"]["error"]["message"]


def test_a_card_says_who_signs(page, visit, api):
    pay(api, 1)
    visit("inbox")
    expect(page.locator(".signature strong")).to_have_text("console")
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("Your name").fill("Grace")
    button(page, "Save").click()
    expect(page.locator(".signature strong")).to_have_text("Grace")
    button(page, "Approve").click()
    expect(page.locator(".closing strong")).to_have_text("Approved by Grace")


@pytest.mark.parametrize("needed", [True, False])
def test_a_missing_result_that_the_run_needs_is_agreed_to_first(page, visit, api, needed):
    use = step("use", "echo", {"value": "${a}" if needed else None}, after=["a"])
    api.asked(run := api.start(step("a", "crash"), use))
    visit("inbox")
    page.get_by_label("It took effect").check()
    if needed:
        expect(page.locator("article .problem")).to_contain_text("It is read by step use.")
        button(page, "Answer").click()
        expect(page.get_by_role("alert")).to_contain_text("Give its result")
        assert api.get(at(run))["status"] == "waiting"
        page.get_by_label("Go on without a result").check()
    button(page, "Answer").click()
    api.until(run, "succeeded")


@pytest.mark.parametrize("place", ["parent", "child"])
def test_a_child_runs_question_is_listed_once_and_approved_at_either_run(page, visit, api, place):
    parent = api.start({"id": "hand", "app": "desk", "goal": "child: hello"}, answer="${hand}")
    [question] = api.until(parent, "waiting")["questions"]
    runs = {"parent": parent, "child": question["child"]["run_id"]}
    visit("inbox")
    expect(page.locator(".entry")).to_have_count(1)
    expect(page.locator("article .fields")).to_contain_text(f"child run {runs['child']}")
    page.get_by_role("link", name=runs[place], exact=True).click()
    button(page, "Review…").first.click()
    expect(page.locator("dialog .call dd")).to_have_text('"child: hello"')
    button(page, "Approve").click()
    assert api.until(parent, "succeeded")["answer"] == "child: hello"
    for run in runs.values():
        visit("inbox", run=run, question="q1")
        expect(page.locator("article .fields a").first).to_have_text(run)
        expect(page.locator(".closing strong")).to_have_text("Approved by console")
