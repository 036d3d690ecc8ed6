import json
from pathlib import Path

from playwright.sync_api import expect

from console.harness import step


def test_a_thousand_items_are_one_node(page, visit, api):
    each = step("each", "echo", {"value": "${item}"}, for_each="${all}")
    run = api.start(step("all", "echo", {"value": list(range(1000))}), each)
    visit("run", id=run)
    page.get_by_role("link", name="each, succeeded, 1,000/1,000").click()
    expect(page.locator(".node")).to_have_count(2)
    page.get_by_role("link", name="Next").click()
    page.get_by_role("link", name="each[25], succeeded").click()
    expect(page.locator(".panel .named")).to_have_text("value25")
    for query, said in (
        ({"items": "failed"}, "No item is in the state “failed”"),
        ({"from": 1000}, "The list ends"),
    ):
        visit("run", id=run, step="each", **query)
        expect(page.locator(".panel")).to_contain_text(said)


def test_a_wide_plan_is_drawn_sideways_and_arrows_follow_it(page, visit, api):
    middle = [step(f"m{i}", "echo", after=["a"]) for i in range(9)]
    api.until(run := api.start(step("a", "echo"), *middle, step("z", "echo", after=["a", "m4"])), "succeeded")
    visit("run", id=run, step="z")
    first, last = (page.get_by_role("link", name=f"{name}, succeeded") for name in "az")
    assert first.bounding_box()["x"] < last.bounding_box()["x"]
    # The line from a to z follows from two others.
    expect(page.locator(".edges path")).to_have_count(10)
    last.focus()
    for shown in ("m4", "a"):
        page.keyboard.press("ArrowLeft")
        expect(page.locator(".panel h2")).to_have_text(shown)


def test_a_long_plan_is_a_list_and_a_large_value_a_download(page, visit, api):
    steps = [step(f"s{i}", "echo", {"value": "x" * 150_000 * (i == 249)}) for i in range(250)]
    api.until(run := api.start(*steps), "succeeded")
    visit("run", id=run)
    expect(page.locator(".pager")).to_contain_text("of 250")
    page.get_by_role("searchbox").fill("s249")
    page.get_by_role("link", name="s249").click()
    with page.expect_download() as download:
        page.get_by_role("button", name="Download all").last.click()
    assert json.loads(Path(download.value.path()).read_text()) == "x" * 150_000


def test_the_page_says_when_it_is_cut_off_and_then_catches_up(page, api):
    page.context.set_offline(True)
    expect(page.locator("#notices")).to_contain_text("does not answer")
    api.start(step("a", "echo"), goal="Begun meanwhile")
    page.context.set_offline(False)
    expect(page.locator("table.runs")).to_contain_text("Begun meanwhile")
    expect(page.locator("#notices")).to_be_empty()
