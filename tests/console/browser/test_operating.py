"""What an operator looks after: triggers, policy, usage and pauses."""

import re

from playwright.sync_api import expect

from console import shop
from console.browser.controls import button
from console.desk import MARKUP
from console.harness import at, step
from console.shop import listed, put, set_policy, stray_trigger
from console.tenants import signed_in, unique
from support.servers import until

api = shop.api


def trigger(page, key):
    return page.get_by_role("article", name=key)


def test_a_trigger_is_paused_and_resumed_and_tells_what_it_skipped(page, api):
    page.keyboard.type("gt")
    expect(trigger(page, "shop:digest")).to_contain_text(
        re.compile(r"0 8 29 2 \* in Europe/Berlin.*Next2/29/")
    )
    restock = trigger(page, "shop:restock")
    button(restock, "Pause…").click()
    button(page, "Pause").click()
    expect(restock).to_contain_text("Paused byconsole")
    put(api, "stock/bolts", 1)
    button(restock, "Resume…").click()
    page.get_by_label("Discard that instead").check()
    button(page, "Resume").click()
    expect(restock).to_contain_text("What came while it was paused was discarded.")
    put(api, "stock/nuts", 2)
    restock.get_by_role("link").click()
    expect(page.locator("main")).to_contain_text("stock/nuts")


def test_firing_again_after_a_lost_reply_starts_no_second_run(page, visit, api, hold):
    visit("triggers")
    button(trigger(page, "shop:intake"), "Fire…").click()
    page.get_by_label("Data").fill('{"doc": 7}')
    held = hold("/fire$")
    button(page, "Fire").click()
    held.lose()
    expect(page.get_by_role("dialog")).to_contain_text("The run may have started")
    button(page, "Close").click()
    button(page, "Discard").click()
    button(trigger(page, "shop:intake"), "Fire…").click()
    expect(page.get_by_role("dialog")).to_contain_text("The last firing from this page got no reply")
    button(page, "Fire").click()
    expect(page.locator("#lasting")).to_contain_text("has started")
    [run] = api.get("v1/runs", text="shop:intake")["runs"]
    assert api.until(run["run_id"], "succeeded")["answer"]["data"] == {"doc": 7}


def test_a_broken_trigger_says_why_and_is_removed(page, visit, api):
    key = stray_trigger(api, cron="at teatime")
    visit("triggers")
    expect(trigger(page, key)).to_contain_text("It cannot fire")
    expect(trigger(page, key).get_by_role("button")).to_have_text(["Remove…"])
    button(trigger(page, key), "Remove…").click()
    button(page, "Remove").click()
    expect(trigger(page, key)).to_have_count(0)
    button(trigger(page, "shop:digest"), "Remove…").click()
    button(page, "Remove").click()
    expect(page.get_by_role("dialog")).to_contain_text("A running service declares the trigger")
    assert listed(api, "digest")["status"] == "active"


def test_the_policy_shows_who_changed_what(page, api):
    rule = {"tool": "refund", "concurrency": 4}
    first = set_policy(api, None, {"rules": [rule]}, "ada")
    set_policy(api, None, {"rules": [rule | {"concurrency": 8}]}, MARKUP)
    set_policy(api, "billing", {"retention": 60}, "cy", "up --policy billing.yaml")
    page.keyboard.type("gp")
    shown = page.get_by_role("article")
    expect(shown).to_contain_text(f"currentBy{MARKUP}")
    expect(shown.locator("del, ins")).to_have_text([re.compile(r"^-.*: 4"), re.compile(r"^\+.*: 8")])
    page.get_by_role("link", name=f"Version {first} by ada").click()
    expect(shown).to_contain_text(re.compile("replaced.*concurrency: 4", re.S))
    page.get_by_role("link", name="App billing").click()
    expect(shown).to_contain_text(re.compile("up --policy billing.yaml.*retention: 60", re.S))


def test_usage_shows_each_budget_and_a_tenant_only_its_own(page, api):
    set_policy(api, None, {"budgets": [{"per": "tenant", "window": "month", "usd": 10}]}, "ada")
    for tenant, usd in ("acme", 2.5), ("globex", 10):
        run = api.start(step("a", "spend", {"usd": usd}), app="shop", principal={"tenant": tenant})
        api.until(run, "succeeded")
    until(lambda: len(api.get("v1/usage")["spending"]) == 2)
    page.keyboard.type("gu")
    budgets, total = page.locator(".budgets li"), page.locator(".total .number").first
    expect(budgets).to_contain_text(["globexspent$10.00 of $10.00 per monthResets in", "acme25%$2.50 of"])
    expect(total).to_have_text("$12.50")
    page.get_by_role("link", name="By app").click()
    expect(page.locator("tbody tr").first).to_have_text("shop$12.502,000")
    page.get_by_role("searchbox", name="Tenant").fill("acme")
    expect(total).to_have_text("$2.50")
    page.get_by_label("From").fill("2200-01-01T00:00")
    expect(page.get_by_text("Nothing was spent")).to_be_visible()
    page.get_by_label("Until").fill("2100-01-01T00:00")
    expect(page.get_by_text("`since` is not before `until`")).to_be_visible()
    page.get_by_role("link", name="24 hours").click()
    expect(total).to_have_text("$2.50")
    page.goto(f"{api.link}#token={signed_in(api, 'ada', 'observer', tenant='acme').token}")
    expect(page.get_by_text("ada · acme")).to_be_visible()
    page.get_by_role("link", name="Usage").click()
    expect(budgets).to_contain_text(["acme25%"])
    expect(page.locator("body")).not_to_contain_text("globex")


def test_a_pause_holds_calls_and_is_noticed_on_every_page(page, visit, api):
    visit("agents", pool="shop:echo")
    button(page, "Pause…").click()
    page.get_by_label("Reason").fill(MARKUP)
    button(page, "Pause").click()
    expect(page.get_by_role("list", name="Pauses")).to_contain_text(f"By console, just now: “{MARKUP}”")
    run = api.start(step("a", "echo", {"value": 1}), app="shop")
    expect(page.get_by_role("row", name="shop:echo").locator(".number").first).to_have_text("1")
    visit("world")
    expect(page.get_by_role("heading", name="World")).to_be_visible()
    expect(page.locator("#notices")).to_contain_text("Paused: shop:echo. Its calls wait. By console")
    assert api.get(at(run))["status"] != "succeeded"
    page.get_by_role("link", name="See the pauses").click()
    button(page, "Resume…").click()
    button(page, "Resume").click()
    api.until(run, "succeeded")
    expect(page.locator("#notices")).to_be_empty()


def test_others_see_a_paused_app_and_cannot_steer(page, visit, api):
    visit("agents", pool="shop:echo")
    button(page, "Pause its app…").click()
    page.get_by_label("Reason").fill("globex floods it")
    button(page, "Pause").click()
    expect(page.locator("#notices")).to_contain_text("all of app shop")
    try:
        page.goto(f"{api.link}#token={signed_in(api, 'olga', 'client').token}")
        expect(page.locator("#bar")).to_contain_text("olga")
        visit("agents", pool="shop:echo")
        expect(page.get_by_role("list", name="Pauses")).to_contain_text("globex floods it")
        expect(page.get_by_role("button", name=re.compile("Pause|Resume"))).to_have_count(0)
        visit("triggers")
        expect(trigger(page, "shop:digest")).to_be_visible()
        expect(page.locator("main button")).to_have_count(0)
        page.goto(f"{api.link}#token={signed_in(api, 'ada', 'admin', tenant=unique('acme')).token}")
        expect(page.locator("#notices")).to_contain_text("all of app shop. Its calls wait. By an operator")
        expect(page.locator("body")).not_to_contain_text("globex")
    finally:
        api.request("delete", "v1/pauses", 204, params={"name": "shop:*"})
