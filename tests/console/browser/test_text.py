from playwright.sync_api import expect

from console.desk import MARKUP
from console.harness import TOKEN, at, step

RUN_ID = "<b/id=planted>&x=#?"


def stays_text(page, selector, least=1, text=MARKUP):
    """The markup is in sight, that often, and none of it has become an element. JSON escapes its quotes."""
    place = page.locator(selector)
    expect(place).to_contain_text(text.partition('"')[0])
    assert place.inner_text().replace('\\"', '"').count(text) >= least
    assert page.evaluate("[window.hit, document.querySelector('#planted, img[src=x]')]") == [None, None]


def test_the_token_is_asked_for_and_leaves_the_address(stranger, api):
    stranger.goto(f"{api.link}#/agents")
    for token, then in (("wrong", "wrong, revoked or expired"), (TOKEN, "desk:send")):
        stranger.get_by_label("Token").fill(token)
        stranger.keyboard.press("Enter")
        expect(stranger.locator("main")).to_contain_text(then)
    stranger.goto(f"{api.link}#token={TOKEN}")
    expect(stranger).to_have_url(f"{api.link}#/runs")


def test_markup_in_every_field_of_a_run_stays_text(page, visit, api):
    named = {MARKUP: MARKUP}
    schema = {"title": MARKUP, "description": MARKUP, "properties": {MARKUP: {"enum": [MARKUP]}}}
    api.start(
        step("echo", "echo", {"value": named}, why=MARKUP),
        step("each", "fail", {"text": "${item}"}, for_each=[MARKUP], optional=True),
        step("ask", "ask", {"text": MARKUP, "schema": schema}, after=["echo", "each"]),
        step("send", "send", {"value": named}, after=["ask"], why=MARKUP),
        answer=MARKUP,
        goal=MARKUP,
        input=named,
        principal=named,
        run_id=RUN_ID,
    )
    stays_text(page, "table.runs")
    stays_text(page, "table.runs", text=RUN_ID)
    api.until(RUN_ID, "waiting")
    page.get_by_role("link", name=MARKUP).click()
    stays_text(page, "header.heading")
    stays_text(page, ".panel", 4)
    assert MARKUP[:60] in page.title()
    page.get_by_role("link", name="echo, succeeded").click()
    expect(page.locator(".panel h2")).to_have_text("echo")
    stays_text(page, ".panel", 5)
    page.get_by_role("link", name="each, succeeded").click()
    page.get_by_role("link", name="each[0], failed").click()
    stays_text(page, ".panel .problem")
    page.get_by_role("button", name="Review").click()
    stays_text(page, "dialog", 7)
    page.get_by_role("radio").first.check()
    page.get_by_role("button", name="Answer").click()
    expect(page.locator(".alerts")).to_contain_text("Approve send")
    visit("inbox")
    stays_text(page, ".call", 2)
    stays_text(page, ".entries", 2)
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("Your name").fill(MARKUP)
    page.get_by_role("button", name="Save").click()
    page.get_by_label("Reason").fill(MARKUP)
    page.get_by_role("button", name="Deny").click()
    stays_text(page, "#toast", text=RUN_ID)
    api.until(RUN_ID, "failed")
    for tab, selector in (("waterfall", ".waterfall"), ("explanation", ".story"), ("versions", ".block")):
        visit("run", id=RUN_ID, tab=tab)
        stays_text(page, selector)
    stays_text(page, ".alerts")


def test_markup_in_versions_the_world_tools_and_errors_stays_text(page, visit, api):
    api.until(run := api.start(goal=MARKUP), "waiting")
    visit("run", id=run, tab="versions")
    expect(page.locator(".line.added").first).to_have_text('+tool: "shaky"')
    stays_text(page, ".panel", 3)
    notes = [
        step(f"n{i}", "note", {"key": MARKUP, "value": [MARKUP, i], "author": f"{MARKUP}{i}"}, why=MARKUP)
        for i in range(2)
    ]
    api.until(api.start(*notes, goal=MARKUP), "succeeded")
    visit("world", disputed="true", prefix=MARKUP)
    page.get_by_role("link", name=MARKUP).click()
    expect(page.locator(".belief")).to_have_count(2)
    expect(page.locator(".history .entry")).to_have_count(2)
    stays_text(page, ".panel", 10)
    visit("run", id=(toiling := api.start(step("a", "toil", {"text": MARKUP}))))
    stays_text(page, ".node")
    api.post(f"{at(toiling)}/cancel")
    visit("agents", pool="desk:echo")
    expect(page.locator(".panel h2")).to_have_text("desk:echo")
    stays_text(page, ".panel", text='<img src=x onerror="window.hit=1"><b id=planted>')
    visit("run", id=RUN_ID + "x")
    stays_text(page, "main", text=RUN_ID + "x")


def test_an_approval_shows_its_arguments_exactly_and_no_secret(page, visit, api):
    value = {"id": 2**63 + 1, "to": "a\u202eb\u00a0c", "text": "one\ntwo", "tail": "x" * 200_000 + "!"}
    exact = api.asked(run := api.start(step("pay", "send", {"value": value})))
    visit("inbox")
    for text in (str(2**63 + 1), r'"a\u202eb\u00a0c"', r"one\n", 'xxx!"', "irreversible"):
        expect(page.locator(".call")).to_contain_text(text)
    api.asked(api.start(step("in", "login", {"password": "hunter2-the-password"})))
    expect(page.locator(".entries")).to_contain_text('{"password":"***"}')
    assert "hunter2" not in page.content()
    # Settled elsewhere, it gives its place to no other question.
    api.post(f"{exact}/approve")
    expect(page.locator("article")).to_contain_text("Approved by console")
    expect(page.get_by_role("button", name="Approve")).to_have_count(0)
    assert api.get(f"{at(run, 'page')}/step", step="pay")["arguments"]["cut"]


def test_the_browser_itself_refuses_to_parse_markup(browser, api):
    page = browser.new_page()
    page.goto(api.link)
    attempt = "markup => { try { document.body.innerHTML = markup } catch (error) { return error.message } }"
    assert "TrustedHTML" in page.evaluate(attempt, MARKUP)
    page.close()
