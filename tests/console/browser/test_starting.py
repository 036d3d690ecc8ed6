"""New run and Fork start one run, which is the one that their form shows."""

import json
import re
import secrets

import pytest
from playwright.sync_api import expect

from console.browser.controls import button, field
from console.harness import at, step

PLAN = json.dumps({"steps": [step("a", "echo", {"value": "${input.n}"})], "answer": "${a}"})


def runs(api, goal):
    return [run["run_id"] for run in api.get("v1/runs", text=goal)["runs"]]


def opened(page):
    expect(page.locator("dialog")).to_have_count(0)
    expect(page).to_have_url(re.compile(r"#/run\?id=\w+$"))
    return page.url.rpartition("=")[2]


@pytest.fixture
def goal():
    return f"goal {secrets.token_hex(6)}"


def fill_new_run(page, goal):
    expect(page.locator(".brand .tag")).to_be_visible()
    button(page, "New run").click()
    for name, text in (("Goal", goal), ("Plan", PLAN), ("Input", '{"n": 1}')):
        field(page, name).fill(text)


class Starting:
    """An open dialog that is ready to start a run, and the runs that it has started."""

    def __init__(self, kind, page, visit, api, goal):
        self._page, self._api, self._goal, self._source = page, api, goal, None
        self.opener, self.send = ("Fork…", "Start the fork") if kind == "fork" else ("New run", "Start")
        self.path = r"/fork$" if kind == "fork" else r"/v1/runs$"
        if kind == "fork":
            self._source = api.start(plan=PLAN, input={"n": 1}, goal=goal)
            api.until(self._source, "succeeded")
            visit("run", id=self._source)
            button(page, self.opener).click()
        else:
            fill_new_run(page, goal)

    def press(self):
        button(self._page, self.send).click()

    def started(self):
        return [run for run in runs(self._api, self._goal) if run != self._source]


@pytest.fixture(params=["run", "fork"])
def starting(request, page, visit, api, goal):
    return Starting(request.param, page, visit, api, goal)


def lose_a_reply(page, hold, starting):
    reply = hold(starting.path)
    starting.press()
    reply.lose()
    expect(page.get_by_role("alert")).to_contain_text("may have started")


@pytest.mark.parametrize("reopened", [False, True])
def test_pressing_again_after_a_lost_reply_starts_no_second_run(page, hold, starting, reopened):
    lose_a_reply(page, hold, starting)
    if reopened:
        page.keyboard.press("Escape")
        button(page, starting.opener).click()
    starting.press()
    assert [opened(page)] == starting.started()


def test_an_edit_after_a_lost_reply_starts_a_second_run_only_on_purpose(page, api, hold, starting):
    lose_a_reply(page, hold, starting)
    field(page, "Input").fill('{"n": 2}')
    starting.press()
    expect(page.get_by_role("alert")).to_contain_text("did start run")
    [first] = starting.started()
    expect(page.get_by_role("alert")).to_contain_text(first)
    starting.press()
    assert api.until(opened(page), "succeeded")["answer"] == 2


def test_a_late_reply_gives_a_link_and_does_not_navigate(page, hold, starting):
    reply = hold(starting.path)
    starting.press()
    reply.wait()
    page.keyboard.press("Escape")
    page.get_by_role("link", name="World").first.click()
    reply.release()
    expect(page.locator("#lasting a")).to_have_text(starting.started())
    assert page.evaluate("location.hash") == "#/world"


def test_new_run_keeps_a_draft_and_is_empty_after_a_start(page, api, goal):
    fill_new_run(page, "a stray draft")
    page.keyboard.press("Escape")
    button(page, "New run").click()
    expect(field(page, "Goal")).to_have_value("a stray draft")
    button(page, "Discard it").click()
    expect(page.locator("dialog")).to_have_count(1)
    expect(field(page, "Plan")).to_have_value("")
    page.keyboard.press("Escape")

    fill_new_run(page, goal)
    page.get_by_text("Principal, limits, tools, keys and id").click()
    field(page, "Run id").fill(named := secrets.token_hex(4))
    button(page, "Start").click()
    assert opened(page) == named
    button(page, "New run").click()
    expect(page.locator("dialog")).to_contain_text("planner takes over")
    assert {each.input_value() for each in page.locator("dialog :is(textarea, input)").all()} == {""}


@pytest.mark.parametrize("world", [{"read": ["t/*"]}, {}], ids=["some keys", "no key"])
def test_a_run_is_reused_on_purpose_with_its_bounds(page, visit, api, goal, world):
    given = {"input": {"n": 2**63 + 1}, "principal": {"tenant": "t"}, "limits": {"usd": 2}, "tools": ["echo"]}
    given["world"] = world
    api.until(source := api.start(plan=PLAN, goal=goal, **given), "succeeded")
    visit("run", id=source)
    button(page, "New run like this…").click()
    expect(page.locator("dialog")).to_contain_text(f"Copied from run {source}")
    button(page, "Start").click()
    copy = opened(page)
    assert copy != source
    assert api.until(copy, "succeeded")["answer"] == 2**63 + 1
    kept = api.get(f"{at(copy, 'page')}/submission")
    assert {name: kept[name] for name in (*given, "goal")} == {**given, "goal": goal}


def test_the_stars_of_a_secret_are_not_passed_on_to_a_copy(page, visit, api):
    api.asked(source := api.start(step("in", "login", {"password": "hunter2-the-password"})))
    visit("run", id=source)
    button(page, "New run like this…").click()
    expect(field(page, "Plan")).to_have_value(re.compile(r'password: "\*\*\*"'))
    button(page, "Start").click()
    expect(page.get_by_role("alert")).to_contain_text("has a secret")


@pytest.mark.parametrize(("item", "repeated"), [(500, []), (7, ["each[7]"])])
def test_a_fork_at_an_item_keeps_the_other_finished_items(page, visit, api, item, repeated):
    args = {"number": "${item}", "jams_at": 20}
    each = step("each", "stamp", args, for_each=list(range(501)), concurrency=1)
    api.until(source := api.start(each), "failed")
    visit("run", id=source, step=f"each[{item}]")
    button(page, "Fork…").click()
    expect(page.get_by_label("Run again")).to_have_value(f"each[{item}]")
    expect(page.locator(".preview")).to_contain_text("Reuses")
    expect(page.locator(".preview .problem .id")).to_have_text(repeated)
    button(page, "Start the fork").click()
    steps = api.until(opened(page), "waiting" if repeated else "failed")["steps"]
    assert {key for key, it in steps.items() if it["reused"]} >= {"each[0]", "each[6]"}
    assert steps["each[7]"]["reused"] == (not repeated)


def test_the_plan_in_a_fork_is_that_of_the_chosen_version(page, visit, api, goal):
    api.until(source := api.start(goal=goal), "waiting")
    visit("run", id=source)
    button(page, "Fork…").click()
    page.get_by_text("Edit the plan or the limits").click()
    expect(field(page, "Plan")).to_have_value(re.compile("tool: shaky"))
    page.get_by_label("From which version").select_option("1")
    expect(field(page, "Plan")).to_have_value(re.compile("tool: fail"))
