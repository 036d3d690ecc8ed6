"""The Fork dialog, and the page of a fork."""

import re

import pytest
from playwright.sync_api import expect

from console.browser.controls import button, field
from console.harness import at, step


def edit(page, holding):
    """Opens the dialog's plan, and gives its text once it has that."""
    button(page, "Fork…").click()
    page.get_by_text("Edit the plan or the limits").click()
    expect(field(page, "Plan")).to_have_value(re.compile(holding))
    return field(page, "Plan").input_value()


@pytest.fixture
def source(api):
    steps = step("a", "echo", {"value": 1}), step("b", "echo", {"value": ["${a}", "${input.n}"]})
    api.until(run := api.start(*steps, answer="${b}", input={"n": 2}, goal="Count up"), "succeeded")
    return run


def test_a_fork_says_that_it_is_one_and_has_its_whole_plan(page, visit, api, source):
    visit("run", id=api.post(f"{at(source)}/fork", 202, before="b")["run_id"], tab="versions")
    expect(page.locator(".title .tag")).to_have_text("Fork")
    expect(page).to_have_title(re.compile("Fork: Count up"))
    expect(page.locator(".block pre")).to_contain_text(re.compile("id: a.*id: b", re.DOTALL))
    edit(page, r"id: a[\s\S]*id: b")


def test_the_preview_validates_an_edit(page, visit, source):
    visit("run", id=source)
    plan = edit(page, "id: b")
    field(page, "Plan").fill(plan.replace("echo", "ecko").replace("${a}", "${z}"))
    expect(page.locator(".preview")).to_contain_text(re.compile('would be rejected.*Did you mean "echo"'))
    field(page, "Plan").fill(plan.replace("${input.n}", "${a}"))
    expect(page.locator(".preview dd")).to_have_text(["no side effect", "a", "b"])


def test_a_rejected_edit_is_recovered_from_its_run(page, visit, source):
    visit("run", id=source, step="b")
    plan = edit(page, "id: b").replace("${input.n}", "${input.m}")
    field(page, "Plan").fill(plan)
    field(page, "Inputs").fill('{"n": 3}')
    field(page, "Limits").fill('{"usd": 4}')
    button(page, "Start the fork").click()
    button(page, "Correct the plan…").click()
    expect(page.locator("dialog h2")).to_contain_text(source)
    expect(page.get_by_label("Run again")).to_have_value("b")
    expect(field(page, "Limits")).to_have_value(re.compile('"usd":4'))
    expect(field(page, "Plan")).to_have_value(re.compile(r"input\.m"))
    field(page, "Plan").fill(field(page, "Plan").input_value().replace("${input.m}", "n is ${input.n}"))
    # The app has a secret argument, so a rejected run hides its inputs.
    button(page, "Start the fork").click()
    expect(page.locator(".refusal")).to_contain_text("may have a secret")
    field(page, "Inputs").fill('{"n": 3}')
    button(page, "Start the fork").click()
    expect(page.locator("section", has_text="Answer").locator("pre")).to_have_text('[1, "n is 3"]')


def test_each_version_has_its_own_steps_and_keeps_its_own_edit(page, visit, api):
    steps = step("try", "fail", {"text": "no"}), step("dropped", "echo", after=["try"])
    api.asked(run := api.start(*steps, goal="mend it"))
    visit("run", id=run)
    mine = f"# mine\n{edit(page, 'tool: shaky')}"
    offered = page.get_by_label("Run again").locator("option")
    expect(offered).to_have_text([re.compile(f"^{each}") for each in ("Only", "try,", "pass_on,")])
    field(page, "Plan").fill(mine)
    page.get_by_label("From which version").select_option("1")
    expect(field(page, "Plan")).to_have_value(re.compile("tool: fail"))
    expect(offered).to_have_text([re.compile(f"^{each}") for each in ("Only", "try,", "dropped,")])
    page.get_by_label("From which version").select_option("")
    expect(field(page, "Plan")).to_have_value(mine)
    page.keyboard.press("Escape")
    button(page, "Keep editing").click()
    expect(field(page, "Plan")).to_have_value(mine)


def test_a_step_that_failed_and_was_dropped_is_not_offered(page, visit, api):
    steps = step("try", "fail", {"text": "no"}), step("gone", "echo", after=["try"], delay=60)
    api.asked(run := api.start(*steps, step("slow", "echo", delay=60), goal="mend it"))
    visit("run", id=run, step="slow")
    button(page, "Fork…").click()
    expect(page.get_by_label("Run again").locator("option")).to_have_count(3)
    expect(page.get_by_label("Run again")).to_have_value("")
    expect(page.locator(".preview")).to_contain_text("Reuses")


@pytest.mark.parametrize("size", [(1280, 800), (390, 760)])
def test_what_is_repeated_is_in_sight_of_the_button(page, visit, api, size):
    page.set_viewport_size(dict(zip(("width", "height"), size, strict=True)))
    each = step("each", "stamp", {"number": "${item}", "jams_at": -1}, for_each=list(range(30)))
    api.until(run := api.start(each), "succeeded")
    visit("run", id=run, step="each")
    edit(page, "tool: stamp")
    for shown in (page.get_by_text("It repeats 30 side effects"), button(page, "Start the fork")):
        expect(shown).to_be_in_viewport(ratio=1)
