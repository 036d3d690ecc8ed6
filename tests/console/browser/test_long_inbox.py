"""An inbox of many questions: links into it, filters, many verdicts at once, and all of it on a phone."""

import re

import pytest
from playwright.sync_api import expect

from console.browser.controls import button
from console.harness import TOKEN, at, step
from console.tenants import signed_in, unique
from support.servers import until


def link(page, name):
    return page.get_by_role("link", name=name, exact=True)


def open_questions(api, **filters):
    return api.get("v1/questions", limit=500, **filters)["questions"]


@pytest.fixture
def fill(page, api):
    """Starts a run that asks to send each value, and waits until the inbox has them all."""
    runs = []

    def fill(values, **fields):
        before, values = len(open_questions(api)), list(values)
        runs.append(api.start(step("pay", "send", {"value": "${item}"}, for_each=values), **fields))
        until(lambda: len(open_questions(api)) == before + len(values))
        return runs[-1]

    yield fill
    for run in runs:
        api.http.post(f"{at(run)}/cancel", json={})


def value(page):
    return page.locator("article .call dd")


def test_a_link_leads_to_the_102nd_of_103_and_on_from_there(page, visit, fill):
    run = fill(range(1, 104))
    visit("inbox", run=run, question="q102")
    expect(value(page)).to_have_text("102")
    expect(page.locator(".entry[aria-current]")).to_be_in_viewport()
    for following in "103", "1":
        # Its middle is so near to the link that a quick click there counts as the second of a double click.
        button(page, "Approve").click(position={"x": 5, "y": 5})
        link(page, "Next question").click()
        expect(value(page)).to_have_text(following)


def test_moving_on_passes_over_a_question_that_has_just_been_closed(page, visit, api, hold, fill):
    run = fill([1, 2, 3])
    visit("inbox")
    button(page, "Approve").click()
    expect(link(page, "Next question")).to_have_attribute("href", re.compile("q2"))
    news = hold(r"/questions\?")
    api.post(f"{at(run)}/questions/q2/approve", by="ada")
    link(page, "Next question").click()
    news.release()
    expect(value(page)).to_have_text("3")
    expect(page).to_have_url(re.compile("question=q3$"))


def test_the_inbox_is_filtered_by_tenant_app_and_tool(page, visit, api, fill):
    fill([1], principal={"tenant": "acme"}), fill([2], principal={"tenant": "bolt"})
    api.asked(api.start(step("a", "wire", {"usd": 3}), principal={"tenant": "bolt"}))
    visit("inbox")
    expect(page.locator(".entry .tenant")).to_have_text(["acme", "bolt", "bolt"])
    expect(page.locator("article .fields")).to_contain_text("Tenantacme")
    for name, text, left in [
        ("Tenant", "bolt", ['{"value":2}', '{"usd":3}']),
        ("Tool", "wire", ['{"usd":3}']),
        ("App", "other", []),
        ("App", "desk ", ['{"usd":3}']),
    ]:
        page.get_by_role("combobox", name=name).fill(text)
        expect(page.locator(".entry p.id")).to_have_text(left)
        expect(page.get_by_text("No open question matches")).to_have_count(int(not left))
    button(page, "Deny").click()
    expect(page.locator(".onward")).to_have_text("No other question matches.")
    page.get_by_role("combobox", name="App").fill("no such*")
    expect(page.get_by_text("This filter cannot be used")).to_be_visible()


def test_a_filtered_inbox_speaks_only_of_what_it_has_looked_through(page, visit, api):
    many = step("pay", "send", {"value": "${item}"}, for_each=list(range(250)))
    runs = [api.start(many) for _ in range(4)]
    try:
        until(lambda: api.get("page/deployment")["questions"] == 1000)
        api.asked(api.start(step("a", "wire", {"usd": 3})))
        visit("inbox", tool="wire")
        expect(page.locator(".empty strong")).to_have_text("Nothing matches among these questions")
        link(page, "Later questions").click()
        expect(value(page)).to_have_text("3")
    finally:
        for each in runs:
            api.post(f"{at(each)}/cancel")
            api.until(each, "cancelled")


def test_a_filter_does_not_widen_what_a_tenant_sees(api, fill):
    ours, theirs = unique("acme"), unique("bolt")
    run, _ = fill([1], principal={"tenant": ours}), fill([2], principal={"tenant": theirs})
    user = signed_in(api, "ada", "approver", tenant=ours)
    assert [each["run_id"] for each in open_questions(user, tool="send", app="desk")] == [run]
    assert "only the tenant" in user.get("v1/questions", 403, tenant=theirs)


@pytest.mark.parametrize(("verb", "how"), [("Approve", "approved"), ("Deny", "denied")])
def test_a_verdict_on_many_covers_only_what_its_dialog_shows(page, visit, api, fill, verb, how):
    long = "x" * 300 + "the end"
    first, second, taken, left = (fill([each]) for each in (1, long, 3, 4))
    api.asked(api.start(step("a", "ask", {"text": "What?"})))
    visit("inbox")
    page.get_by_label("Choose all the approvals").check()
    page.get_by_label(f"Choose q1 of run {left}").uncheck()
    button(page, "Review chosen…").click()
    late = fill([5000])
    api.post(f"{at(taken)}/questions/q1/{'deny' if verb == 'Approve' else 'approve'}", by="ada")
    expect(page.locator(".picking")).to_contain_text("2 of 4 chosen")
    dialog = page.get_by_role("dialog")
    expect(dialog.locator(".call dd")).to_have_text(["1", f'"{long}"', "3"])
    dialog.get_by_label("Reason").fill("checked")
    button(page, f"{verb} 3").click()
    expect(dialog.get_by_role("status")).to_have_text(f"{how.title()} 2 of 3.")
    expect(dialog.locator(".problem")).to_contain_text(re.compile(f"{taken}.*by ada"))
    for run in first, second:
        closed = api.get(f"{at(run, 'page')}/questions/q1")["closed"]
        assert (closed["how"], closed["reason"]) == (how, "checked")
    assert [api.get(at(run))["status"] for run in (left, late)] == ["waiting", "waiting"]
    page.keyboard.press("Escape")
    expect(dialog).to_have_count(0)


def test_a_row_that_a_filter_hides_is_no_longer_chosen(page, visit, fill):
    fill([1], principal={"tenant": "acme"}), fill([2], principal={"tenant": "bolt"})
    visit("inbox")
    page.get_by_label("Choose all the approvals").check()
    page.get_by_role("combobox", name="Tenant").fill("bolt")
    expect(page.locator(".picking")).to_contain_text("1 of 1 chosen")
    button(page, "Review chosen…").click()
    expect(page.locator("dialog .call dd")).to_have_text(["2"])


@pytest.fixture
def phone(browser, api):
    page = browser.new_page(viewport={"width": 390, "height": 844}, has_touch=True, is_mobile=True)
    page.set_default_timeout(60_000)
    page.on("pageerror", (faults := []).append)
    page.goto(f"{api.link}#token={TOKEN}")
    expect(page.get_by_role("heading", name="Runs")).to_be_visible()
    yield page
    page.close()
    assert faults == []


def middle(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


# What a finger would press at each point, and how far the page is scrolled.
SCREEN = """points => [
  ...points.map(point => document.elementFromPoint(...point).textContent),
  document.querySelector("main").scrollTop,
]"""


@pytest.mark.timeout(600)
def test_an_approver_on_a_phone_works_through_120_questions(phone, api, fill):
    page, approved = phone, []
    # Cards of very different heights, some of them taller than the screen.
    values = [f"{number} " + "word " * (number % 7 * 60) for number in range(120)]
    runs = [fill(values[start : start + 39]) for start in (0, 39, 78)]
    page.on("request", lambda it: it.method == "POST" and approved.append(it.url))
    page.goto(f"{api.link}#/inbox")
    page.locator(".entry").first.tap()
    approve, deny = middle(button(page, "Approve")), middle(button(page, "Deny"))
    onward = middle(link(page, "Next question"))

    for number, text in enumerate(values):
        expect(value(page)).to_have_text(f'"{text}"')
        assert page.evaluate(SCREEN, [approve, deny]) == ["Approve", "Deny", 0]
        page.evaluate("document.querySelector('main').scrollTop = 150")
        before = page.evaluate(SCREEN, [approve, deny])
        if number == 5:
            runs.append(fill(values[117:]))
            expect(page).to_have_title(re.compile(r"^\(115\)"))
            assert page.evaluate(SCREEN, [approve, deny]) == before
        # A quick double tap, and then a tap as late as the reply.
        page.touchscreen.tap(*approve)
        page.touchscreen.tap(*approve)
        page.locator(".dock .tag", has_text="approved").wait_for()
        page.touchscreen.tap(*approve)
        assert page.evaluate(SCREEN, []) == before[-1:]
        assert len(set(approved)) == number + 1
        page.touchscreen.tap(*onward)

    expect(page.locator(".dock")).to_contain_text("Nothing is waiting")
    for run in runs:
        api.until(run, "succeeded")


def test_a_double_tap_on_a_row_does_not_approve_the_question_that_it_opens(phone, api, fill):
    page, posts = phone, []
    fill(range(20))
    page.on("request", lambda it: it.method == "POST" and posts.append(it.url))
    page.goto(f"{api.link}#/inbox")
    expect(page.locator(".entry")).to_have_count(20)
    # The taps are 0.6 s apart however long the question takes to load, so the browser counts each as a first.
    touch = page.context.new_cdp_session(page)
    now = page.evaluate("Date.now()") / 1000

    def tap(after):
        for kind, points in ("touchStart", [{"x": 100, "y": 810}]), ("touchEnd", []):
            event = {"type": kind, "touchPoints": points, "timestamp": now + after}
            touch.send("Input.dispatchTouchEvent", event)

    tap(0)
    expect(button(page, "Approve")).to_be_visible()
    assert page.evaluate(SCREEN, [[100, 810]])[0] == "Approve"
    tap(0.6)
    link(page, "All questions").tap()
    expect(page.locator(".entry").first).to_be_visible()
    assert posts == []


def is_cut_when_long(name):
    return name.evaluate("""each => {
      each.append("_the_quarterly_statement_to_every_customer");
      return each.scrollWidth > each.clientWidth || each.getBoundingClientRect().right > 390;
    }""")


def test_on_a_phone_no_message_covers_a_button_and_no_name_is_cut(phone, api, fill):
    page, run = phone, fill([1, 2])
    page.goto(f"{api.link}#/run?id={run}")
    assert not is_cut_when_long(page.locator(".alert strong").first)
    button(page, "Review…").first.tap()
    button(page, "Approve").tap()
    expect(page.locator("#toast")).to_contain_text("Approved q1")
    page.goto(f"{api.link}#/inbox")
    name = page.locator(".entry strong")
    expect(name).to_have_text("Approve send")
    assert not is_cut_when_long(name)
    name.tap()
    expect(button(page, "Deny")).to_be_visible()
    page.evaluate("import('./dialog.js').then(it => (it.toast('A toast'), it.notify('failed', 'A refusal')))")
    messages = page.locator("#messages").bounding_box()
    assert messages["y"] + messages["height"] <= page.locator(".dock").bounding_box()["y"]
    assert not is_cut_when_long(page.locator("article h1"))
