"""The list of runs: its filters, its rows, and what New run adds to them."""

import json
import re
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs

import pytest
from playwright.sync_api import expect

from console.harness import TOKEN, at, step
from console.tenants import Tenant, signed_in, unique

ECHO = step("a", "echo")


@pytest.fixture
def word():
    return unique("word")


def rows(page):
    return page.locator("[data-row]")


def query(page):
    return {name: value for name, [value] in parse_qs(page.url.partition("?")[2]).items()}


def test_search_takes_words_in_any_order_and_looks_in_inputs(page, api, word):
    api.start(ECHO, goal=f"Refund order 17 for {word}")
    ship = api.start(ECHO, goal=f"Ship to {word}", input={"order": 18, "city": "Zürich"})
    trace = api.until(ship, "succeeded")["trace_id"]
    for text, found in [
        (f"{word} order 17 ", ["Refund"]),
        (f"zürich  {word}", ["Ship"]),
        (f"{word} {trace[:12]}", []),
        (trace, ["Ship"]),
        (f"17 {word} REFUND", ["Refund"]),
        (f"{word} order 18", ["Ship"]),
    ]:
        page.get_by_role("searchbox").first.fill(text)
        expect(rows(page)).to_have_text([re.compile(f"^{each}") for each in found])
    expect(page.locator("td.goal small")).to_contain_text("order: 18")


def test_tenant_and_time_filter_the_list_and_are_in_the_address(browser, api, word):
    page = browser.new_page(timezone_id="Asia/Tokyo")
    page.goto(f"{api.link}#token={TOKEN}")
    for tenant in word, f"{word}-other":
        api.until(api.start(ECHO, goal=f"{word} of {tenant}.", principal={"tenant": tenant}), "succeeded")
    page.get_by_role("searchbox").first.fill(word)
    expect(page.locator("td.tenant")).to_have_text([f"{word}-other", word])
    page.get_by_label("Tenant").fill(word)
    expect(rows(page)).to_have_text([f"{word} of {word}."])
    soon = datetime.now(UTC) + timedelta(minutes=5)
    local = f"{soon + timedelta(hours=9):%Y-%m-%dT%H:%M}"
    page.get_by_label("Started since").fill(local)
    expect(page.locator(".empty")).to_contain_text("No run matches")
    assert query(page) == {"text": word, "tenant": word, "since": f"{soon:%Y-%m-%dT%H:%MZ}"}
    page.get_by_label("until").fill(local)
    expect(page.locator(".empty")).to_contain_text("is not before")
    page.get_by_label("Started since").fill("")
    expect(rows(page)).to_have_count(1)
    page.reload()
    expect(page.get_by_label("until")).to_have_value(local)
    page.get_by_label("until").fill("2020-01-01T00:00")
    expect(page.locator(".empty")).to_contain_text("No run matches")
    page.get_by_role("link", name="Last hour").click()
    expect(rows(page)).to_have_count(1)
    assert query(page) == {"text": word, "tenant": word, "since": "1h"}
    page.close()


def test_a_row_says_what_started_its_run_also_on_a_phone(page, visit, api, word):
    goal, tenant = (
        f"{word} with a goal that is far too long for one line of a phone",
        {"tenant": f"{word}-ltd"},
    )
    api.until(source := api.start(step("a", "fail", {"text": "no"}), goal=goal, principal=tenant), "failed")
    api.until(api.post(f"{at(source)}/fork")["run_id"], "failed")
    api.until(api.post(f"{at(source)}/retry")["retried_as"], "failed")
    api.asked(api.post(f"v1/threads/{word}/messages", app="desk", text=f"child: {word}")["run_id"])
    # Anyone can give a run the input and the id of a firing.
    api.start(ECHO, goal=word, input={"trigger": {"name": "digest"}}, run_id=f"desk:digest@hand-{word}")
    visit("runs", text=word)
    origins = [f"thread {word}", f"retry of {source}", f"fork of {source}"]
    expect(page.locator(".origin")).to_have_text(origins)
    page.set_viewport_size({"width": 390, "height": 800})
    expect(page.locator("td.tenant").last).to_be_visible()
    cut = "all => all.filter(it => it.scrollWidth > it.clientWidth).map(it => it.innerText)"
    assert page.locator("main, .runs :is(td, .origin)").evaluate_all(cut) == []


def open_new_run(page):
    expect(page.locator(".brand .tag")).to_be_visible()
    page.get_by_role("button", name="New run", exact=True).click()
    return page.locator("dialog")


def test_picking_the_same_plan_file_again_reads_it_again(page, tmp_path):
    form, file = open_new_run(page), tmp_path / "plan.yaml"
    for text in "answer: 1", "answer: 2":
        file.write_text(text)
        with page.expect_file_chooser() as chooser:
            form.get_by_role("button", name="Read the plan from a file").click()
        chooser.value.set_files(file)
        expect(form.get_by_role("textbox", name=re.compile("^Plan"))).to_have_value(text)
        # A browser reports no change if the field still has the file.
        expect(form.locator("[type=file]")).to_have_value("")


def test_new_run_names_a_tenant(page, api, word):
    form = open_new_run(page)
    form.get_by_text("Principal, limits").click()
    given = {"Plan": json.dumps({"steps": [ECHO], "answer": 1}), "Tenant": word, "Run id": word}
    for name, text in (given | {"Principal": '{"tenant": "other"}'}).items():
        form.get_by_role("textbox", name=re.compile(f"^{name}")).fill(text)
    form.get_by_role("button", name="Start").click()
    expect(form.get_by_role("alert")).to_contain_text("another tenant")
    form.get_by_role("textbox", name="Principal").fill('{"user": "ada"}')
    form.get_by_role("button", name="Start").click()
    expect(form).to_have_count(0)
    api.until(word, "succeeded")
    assert api.get(f"{at(word, 'page')}/submission")["principal"] == {"tenant": word, "user": "ada"}


def test_new_run_leaves_out_what_the_token_may_not_give(stranger, api, word):
    stranger.goto(f"{api.link}#token={signed_in(api, 'ada', 'client', tenant=word, goals_only=True).token}")
    form = open_new_run(stranger)
    expect(form.get_by_role("textbox", name=re.compile("^Goal"))).to_be_visible()
    expect(form.get_by_role("textbox", name=re.compile("^(Plan|Tenant)"))).to_have_count(0)


def test_a_tenants_user_sees_only_their_own_runs_and_facts(stranger, api):
    page, ours, theirs = stranger, Tenant(api), Tenant(api)
    page.goto(f"{api.link}#token={ours.api.token}")
    expect(rows(page)).to_have_text([re.compile(ours.marker)] * 3)
    expect(page.get_by_label("Tenant")).to_have_count(0)
    page.goto(f"{api.link}#/world")
    expect(rows(page)).to_have_text([ours.key])
    for address, said in [
        (f"runs?text={theirs.marker}", "No run matches"),
        (f"world?prefix={theirs.name}", "No key that you may read"),
        (f"runs?tenant={theirs.name}", "reaches only the tenant"),
        (f"world?key={theirs.key}", "may not read the key"),
        (f"world?run={theirs.run}", "There is no run"),
    ]:
        page.goto(f"{api.link}#/{address}")
        expect(page.locator(".empty")).to_contain_text(said)
    page.goto(f"{api.link}#/runs?status=waiting")
    page.get_by_role("button", name="Cancel…").click()
    expect(page.locator("dialog li a")).to_have_text([ours.run, ours.talk])
