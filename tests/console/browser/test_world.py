"""The World view says only what is so, of a fact and of an empty list."""

import time

import pytest
from playwright.sync_api import expect

from console.harness import step
from console.tenants import on_bus, unique
from planbus.client.client import Client
from support.servers import until


@pytest.fixture
def key():
    return f"{unique('w')}/key"


def put(api, values, **options):
    async def work(bus):
        world = Client(bus, "a test").world
        return [await world.put(key, value, **options) for key, value in values.items()]

    return on_bus(api.place, work)


def part(page, title):
    return page.locator(".part", has=page.get_by_role("heading", name=title))


def dispute(api, key, *more):
    counted = step("counted", "note", {"key": key, "value": 12}, why="the shelf was counted")
    args = {"key": key, "value": 7, "author": "guesser"}
    guessed = step("guessed", "note", args, why="a guess was made", after=["counted"])
    api.until(api.start(counted, guessed, *more), "succeeded")


def test_a_disputed_value_is_credited_to_the_step_that_gave_it(page, visit, api, key):
    dispute(api, key)
    visit("world", prefix=key, key=key)
    why = part(page, "Why it is so")
    expect(why.get_by_role("link")).to_have_text(["counted"])
    expect(why).to_contain_text("shown above")
    expect(why).not_to_contain_text("guess")
    expect(page.locator(".belief").first).to_contain_text("the shelf was counted")
    expect(page.locator(".belief").last).to_contain_text("a guess was made")
    expect(page.locator("table.facts")).not_to_contain_text("guesser")
    expect(page.locator(".history .entry").first).to_contain_text("guesser said 7")


def test_a_disputed_fact_that_a_step_relied_on_has_its_sides(page, visit, api, key):
    dispute(api, key)
    used = step("used", "note", {"key": f"{key}2", "value": 1}, assumes={key: {"const": 12}})
    api.until(api.start(used), "succeeded")
    visit("world", key=f"{key}2")
    for text in "12 was said by step counted", "the shelf was counted", "The value is from step counted":
        expect(part(page, "Why it is so")).to_contain_text(text)


def test_an_empty_list_speaks_only_of_what_was_looked_through(page, visit, api, key):
    dispute(api, key)
    api.until(run := api.start(step("a", "echo")), "succeeded")
    for query, said in [
        ({"disputed": "true", "prefix": "nothing/"}, 'No disputed key starts with "nothing/"'),
        ({"prefix": "nothing/"}, 'No key starts with "nothing/"'),
        ({"run": run}, "There are no facts of this run"),
        ({"run": run, "disputed": "true"}, "No key of this run is disputed"),
        ({"prefix": key, "offset": 50}, "The list ends before this page"),
        ({"prefix": "x" * 5000}, "These facts cannot be listed"),
    ]:
        visit("world", **query)
        expect(page.locator(".empty strong")).to_have_text(said)
        expect(page.get_by_role("searchbox")).to_have_value(query.get("prefix", ""))


def test_an_expired_fact_is_marked(page, visit, api, key):
    [fact] = put(api, {key: 1}, ttl=0.1)
    until(lambda: time.time() > fact.expires_at)
    visit("world", key=key)
    expect(page.locator(".panel > header .tag")).to_have_text("expired")
    expect(page.locator(".panel .problem")).to_contain_text("no longer holds")
    put(api, {key: 2}, ttl=3600)
    expect(page.locator(".panel .block")).to_have_text("2")
    expect(page.locator(".panel > header .tag")).to_have_count(0)


def test_text_that_reads_as_another_value_keeps_its_quotes(page, visit, api, key):
    cases = [("42", '"42"'), (42, "42"), ("null", '"null"'), ("[1]", '"[1]"'), ("some words", "some words")]
    put(api, {f"{key}{index}": value for index, (value, _) in enumerate(cases)})
    for index, (_, shown) in enumerate(cases):
        visit("world", key=f"{key}{index}")
        expect(page.locator(".panel h2")).to_have_text(f"{key}{index}")
        expect(page.locator(".panel .block")).to_have_text(shown)


def test_on_a_phone_a_fact_opens_in_sight_and_closes_to_its_row(page, visit, api, key):
    names = [f"{key}/a-name-that-is-too-long-for-one-line/{index:02}" for index in range(60)]
    put(api, dict.fromkeys(names, 1))
    page.set_viewport_size({"width": 390, "height": 800})
    visit("world", prefix=key)
    row = page.get_by_role("link", name=names[40])
    expect(row).to_be_attached()
    assert page.locator(".facts td").evaluate_all("all => all.every(it => it.scrollWidth <= it.clientWidth)")
    row.click()
    expect(page.locator(".panel h2")).to_be_in_viewport()
    page.get_by_label("Close the fact").click()
    expect(row).to_be_in_viewport()
    page.get_by_role("link", name="Next").click()
    expect(page.get_by_role("link", name=names[50])).to_be_in_viewport()
